"""Sample, measure and minimise over regions of curved spaces."""

from torchgeowalk import testing
from torchgeowalk import kernels
from torchgeowalk import optim
from torchgeowalk import schedules
from torchgeowalk import plot, theory
from torchgeowalk.regions import Ball, Polytope, Region, Sublevel
from torchgeowalk.sampling import Estimate, Samples, sample
from torchgeowalk.volume import Gibbs, log_normalizer, log_volume

from torchgeowalk.checks import ConvergenceWarning
from torchgeowalk.annealing import Minimum, anneal
from torchgeowalk.functions import pointwise
from torchgeowalk.manifolds import (
    SPD,
    Chart,
    ComplexProjective,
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
