"""What walkers explore: a space, an energy, and a way to move."""

from torchgeowalk.target.mixture import Mixture
from torchgeowalk.target.motion import Geodesics, Motion, Preconditioned, fit_preconditioner, spread_over
from torchgeowalk.target.reference import FittedReference, Reference
from torchgeowalk.target.target import HOT, State, Target

__all__ = [
    "HOT",
    "FittedReference",
    "Geodesics",
    "Mixture",
    "Motion",
    "Preconditioned",
    "Reference",
    "State",
    "Target",
    "fit_preconditioner",
    "spread_over",
]
