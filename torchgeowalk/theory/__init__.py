"""The guarantees of Goyal and Shetty (2019): what they promise, and whether they apply to a problem.

Theorems are numbered as in N. Goyal and A. Shetty, "Sampling and Optimization on Convex Sets in Riemannian Manifolds
of Non-Negative Curvature", Conference on Learning Theory, 2019.
"""

from torchgeowalk.theory.bounds import (
    Bound,
    annealing_calls,
    gap_bound,
    gibbs_mixing_time,
    mixing_time,
    mixing_time_from_conductance,
    safe_step,
    schedule_length,
)
from torchgeowalk.theory.conductance import local_conductance
from torchgeowalk.theory.equilibrium import Gap, equilibrium_gap
from torchgeowalk.theory.findings import Applicability, Counterexample, Finding
from torchgeowalk.theory.hypotheses import applicability
from torchgeowalk.theory.parameters import Geometry, curvature_norm, geometry

__all__ = [
    "Applicability",
    "Bound",
    "Counterexample",
    "Finding",
    "Gap",
    "Geometry",
    "annealing_calls",
    "applicability",
    "curvature_norm",
    "equilibrium_gap",
    "gap_bound",
    "geometry",
    "gibbs_mixing_time",
    "local_conductance",
    "mixing_time",
    "mixing_time_from_conductance",
    "safe_step",
    "schedule_length",
]
