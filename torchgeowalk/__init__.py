"""Sample, measure and minimise over regions of curved spaces."""

from torchgeowalk import distributions, kernels, optim, plot, schedules, testing, theory
from torchgeowalk.checks import ConvergenceWarning
from torchgeowalk.functions import pointwise
from torchgeowalk.manifolds import (
    SPD,
    Chart,
    ComplexProjective,
    Constrained,
    Euclidean,
    Grassmann,
    Hyperbolic,
    LevelSet,
    Manifold,
    Power,
    Product,
    SpecialOrthogonal,
    SpecialUnitary,
    Sphere,
    Stiefel,
    Torus,
    Unitary,
    from_geoopt,
)
from torchgeowalk.minimize import Max, Minimum, anneal
from torchgeowalk.regions import Ball, Polytope, Region, Sublevel
from torchgeowalk.sampling import Estimate, Samples, sample
from torchgeowalk.volume import Gibbs, log_normalizer, log_volume

__version__ = "0.2.0"
__all__ = [
    "SPD",
    "Ball",
    "Chart",
    "ComplexProjective",
    "Constrained",
    "ConvergenceWarning",
    "Estimate",
    "Euclidean",
    "Gibbs",
    "Grassmann",
    "Hyperbolic",
    "LevelSet",
    "Manifold",
    "Max",
    "Minimum",
    "Polytope",
    "Power",
    "Product",
    "Region",
    "Samples",
    "SpecialOrthogonal",
    "SpecialUnitary",
    "Sphere",
    "Stiefel",
    "Sublevel",
    "Torus",
    "Unitary",
    "anneal",
    "distributions",
    "from_geoopt",
    "kernels",
    "log_normalizer",
    "log_volume",
    "optim",
    "plot",
    "pointwise",
    "sample",
    "schedules",
    "testing",
    "theory",
]
