"""What walkers explore: a space, an energy, and a way to move."""

from torchgeowalk.target.mixture import Mixture
from torchgeowalk.target.motion import Geodesics, Motion, Shaped, fit_shape, spread_over
from torchgeowalk.target.reference import FittedReference, Reference
from torchgeowalk.target.target import HOT, State, Target

__all__ = [
    "HOT",
    "FittedReference",
    "Geodesics",
    "Mixture",
    "Motion",
    "Reference",
    "Shaped",
    "State",
    "Target",
    "fit_shape",
    "spread_over",
]
