"""Gradients of results in the tensors that the user's functions and regions close over.

None passes through a chain. Each is attached afterwards as a term whose value is zero, so memory does not depend on
the number of steps.
"""
