import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.frame_parametrization import FrameParametrization
from torchgeowalk.manifolds.parametrization import Parametrization

_CHI_OFFSET = 1.7  # n less this is about the median of a tangent Gaussian's squared length


def great_circle(x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    speed = linalg.norm(v)
    cos, sin = speed.cos(), speed.sin()
    y = x * cos + v * (sin / speed)
    return y / linalg.norm(y), v * cos - x * (sin * speed)


def angle(x: Tensor, y: Tensor) -> Tensor:
    """Between unit vectors. Unlike ``acos``, this keeps its precision near 0 and π."""
    return 2 * torch.atan2(linalg.norm(x - y), linalg.norm(x + y)).squeeze(-1)


def heading(x: Tensor, y: Tensor) -> Tensor:
    """The velocity of a shortest great circle from ``x`` to ``y``. At the antipode any direction is one."""
    cos = linalg.dot(x, y)
    chord = torch.where(cos < 0, y + x, y - x)  # the shorter keeps more digits
    across = chord - x * linalg.dot(x, chord)
    sin = linalg.norm(across)
    axis = torch.zeros_like(x).scatter(-1, x.abs().argmin(-1, keepdim=True), 1)
    across = torch.where((cos < 0) & (sin < torch.finfo(x.dtype).eps), axis - x * linalg.dot(x, axis), across)
    return across * linalg.arc_ratio(linalg.dot(y - x, y - x) / 4, torch.atan2(sin, cos) / linalg.norm(across))


class Sphere(geoopt.Sphere, Manifold):
    """Unit vectors ``(n,)`` with the induced metric, so that ``Sphere(3)`` is S².

    It steps by the ``expmap`` and ``retr`` of ``geoopt.Sphere``. Its ``dist`` and ``logmap`` are exact at 0 and at π.

    Args:
        n: The length of a point, at least 2.

    Example:
        >>> Sphere(3).dist(torch.tensor([1.0, 0, 0]), torch.tensor([0, 1.0, 0]))
        tensor(1.5708)

    References:
        Absil, Mahony and Sepulchre (2008), Optimization Algorithms on Matrix Manifolds, Princeton University Press.
    """

    antipodal = has_distance = True
    injectivity_radius = math.pi
    random, _check_shape = Manifold.random, Manifold._check_shape

    def __init__(self, n: int) -> None:
        super().__init__()
        n = checks.count("n, the length of a point,", n, 2)
        self.shape, self.dim = (n,), n - 1
        self.log_volume = linalg.log_sphere_area(n)
        self.curvature = (1.0, 1.0) if n > 2 else (0.0, 0.0)
        self.longest_step = math.pi / 2 / math.sqrt(max(n - _CHI_OFFSET, 0.5))

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return great_circle(x, v)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """geoopt's, guarded against the drift of the norm, and against its derivative at ``u = 0``, which is NaN."""
        if not u.requires_grad:
            return self.projx(super().expmap(x, u))
        still = linalg.dot(u, u) < linalg.TINY
        return self.projx(torch.where(still, x + u, super().expmap(x, torch.where(still, 1, u))))

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(angle(x, y), keepdim)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return heading(x, y)

    def uniform(self, z: Tensor) -> Tensor:
        return z / linalg.norm(z)

    def parametrization(self) -> Parametrization:
        return FrameParametrization(self, self.shape[0], 1)
