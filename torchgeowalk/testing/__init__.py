"""Checks for a manifold, a region or a kernel of your own. The library's tests use the same ones.

Each returns nothing, or raises an ``AssertionError`` that names the property that failed.
"""

from torchgeowalk.testing.manifold import check_manifold

__all__ = ["check_manifold"]
