"""Subsets of manifolds."""

from torchgeowalk.regions.ball import Ball
from torchgeowalk.regions.base import Intersection, Region
from torchgeowalk.regions.polytope import Polytope
from torchgeowalk.regions.sublevel import Sublevel

__all__ = ["Ball", "Intersection", "Polytope", "Region", "Sublevel"]
