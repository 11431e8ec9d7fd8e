"""Draws from a density on a manifold or a region."""

from torchgeowalk.sampling.results import Estimate, Samples
from torchgeowalk.sampling.sample import sample

__all__ = ["Estimate", "Samples", "sample"]
