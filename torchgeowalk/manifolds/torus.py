import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.parametrization import Parametrization


def wrap(x: Tensor, period: Tensor | float = 2 * math.pi) -> Tensor:
    """Into [-period / 2, period / 2). Values that are there already keep every bit."""
    x = x - period * (x / period).round()
    return torch.where(x >= period / 2, x - period, torch.where(x < -period / 2, x + period, x))


class Torus(Manifold):
    """Angles ``(n,)`` in [-π, π), with the flat metric.

    Points that are given outside that range are wrapped into it.

    Args:
        n: The number of angles.

    Example:
        >>> Torus(1).dist(torch.tensor([3.0]), torch.tensor([-3.0]))
        tensor(0.2832)

    References:
        Mardia and Jupp (2000), Directional Statistics, Wiley.
    """

    antipodal = has_distance = True
    curvature = (0.0, 0.0)
    injectivity_radius = longest_step = math.pi

    def __init__(self, n: int) -> None:
        super().__init__()
        self.dim = self.factors = checks.count("n", n)
        self.shape = (self.dim,)
        self.log_volume = self.dim * math.log(2 * math.pi)

    def projx(self, x: Tensor) -> Tensor:
        return wrap(x)

    def coordinate_periods(self) -> dict[int, float]:
        return dict.fromkeys(range(self.dim), 2 * math.pi)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def accept(self, name: str, x: Tensor) -> Tensor:
        return super().accept(name, wrap(x))

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return wrap(x + v), v

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return wrap(y - x)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(linalg.norm(wrap(y - x)).squeeze(-1), keepdim)

    def uniform(self, z: Tensor) -> Tensor:
        return wrap(math.pi * torch.erf(z / math.sqrt(2)))

    def features(self, x: Tensor) -> Tensor:
        return torch.cat([x.cos(), x.sin()], -1)

    def parametrization(self) -> Parametrization:
        return _AngleParametrization(self, self.dim, self.dim)


class _AngleParametrization(Parametrization):
    def move(self, q: Tensor, c: Tensor) -> Tensor:
        return wrap(q + c)

    def offset(self, start: Tensor, q: Tensor) -> Tensor:
        return wrap(q - start)

    def log_jacobian(self, c: Tensor) -> Tensor:
        return (c.abs() <= math.pi).all(-1).to(c.dtype).log()

    def center(self, q: Tensor) -> Tensor:
        return torch.atan2(q.sin().mean(-2, keepdim=True), q.cos().mean(-2, keepdim=True))
