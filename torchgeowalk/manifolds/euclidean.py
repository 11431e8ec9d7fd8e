import math

from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.momentum import Momentum
from torchgeowalk.manifolds.parametrization import Parametrization


class Euclidean(geoopt.Euclidean, Manifold):
    """Tensors of the given shape, with the flat metric.

    Args:
        shape: Of one point. With none, a point is a scalar.

    Example:
        >>> Euclidean(2, 3).dim
        6
    """

    flat = antipodal = has_distance = has_reference = True
    log_volume = injectivity_radius = math.inf
    curvature = (0.0, 0.0)
    random, origin = Manifold.random, Manifold.origin

    def __init__(self, *shape: int) -> None:
        shape = geoopt.utils.size2shape(*shape)
        super().__init__(len(shape))
        self.shape = tuple(checks.count("each entry of shape", n) for n in shape)
        self.dim = math.prod(self.shape)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return x + v, v

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        return self.unflatten(free)

    def momentum(self) -> Momentum:
        return Momentum(Euclidean())  # of each entry by itself

    def parametrization(self) -> Parametrization:
        return Parametrization(self, self.dim, self.dim)
