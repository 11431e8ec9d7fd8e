import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.covers import Cover, FrameCover
from torchgeowalk.manifolds.orthogonal import Orthogonal
from torchgeowalk.manifolds.sphere import angle, heading


def frame_geodesic(x: Tensor, v: Tensor, bound: float, turns: bool) -> tuple[Tensor, Tensor]:
    """After Edelman, Arias and Smith (1998), in O(np) memory. ``turns`` says whether ``xᵀv`` can be nonzero."""
    p = x.shape[-1]
    square = v.mT @ v
    turn = x.mT @ v if turns else torch.zeros_like(square)
    block = torch.cat([torch.cat([turn, -square], -1), torch.cat([linalg.eye(x).expand_as(turn), turn], -1)], -2)
    # The block is not normal, which costs the series one order: hence the margin for short steps.
    change = linalg.expm1(block, (2 * bound if turns else bound) + 0.1)
    pair = torch.cat([x, v], -1)
    y, w = (pair + pair @ change).split(p, -1)
    if turns:
        back = linalg.eye(x) + linalg.expm1(-turn, bound)
        y, w = y @ back, w @ back
    return linalg.reorthonormalize(y), w


class Stiefel(geoopt.EuclideanStiefel, Manifold):
    """Frames ``(n, p)`` with orthonormal columns and the Frobenius metric. ``Stiefel(n, n)`` is all of O(n)."""

    name = "Stiefel"
    antipodal = True
    injectivity_radius = math.pi
    expmap, random, origin, _check_shape = Manifold.expmap, Manifold.random, Manifold.origin, Manifold._check_shape

    def __new__(cls, n: Any = None, p: Any = None) -> Any:
        return Orthogonal(n) if n is not None and n == p else object.__new__(cls)

    def __init__(self, n: int, p: int) -> None:
        super().__init__()
        p = checks.count("p", p)
        n = checks.count("n, which cannot be less than p,", n, p)
        self.shape, self.dim = (n, p), n * p - p * (p + 1) // 2
        self.log_volume = sum(linalg.log_sphere_area(n - i) for i in range(p)) + p * (p - 1) / 4 * math.log(2)
        self.curvature = (-0.5, 1.0) if p > 1 else (float(n > 2), float(n > 2))
        self.has_distance = p == 1
        self.longest_step = math.pi / 2 * math.sqrt(p / self.dim)
        self.reach = math.pi * math.sqrt(p)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        y, w = frame_geodesic(x, v, bound, turns=True)
        return y, self.proju(y, w)

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        v = self.gaussian(x, c)
        return frame_geodesic(x, self.time_in_reach(x, v) * v, self.reach, turns=True)[0], 0.0

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(angle(x[..., 0], y[..., 0]), keepdim) if self.has_distance else super().dist(x, y)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.has_distance:
            raise NotImplementedError(f"{self} has no closed-form logarithm.")
        return heading(x[..., 0], y[..., 0]).unsqueeze(-1)

    def uniform(self, z: Tensor) -> Tensor:
        return linalg.qr(self.unflatten(z))[0]

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.eye(*self.shape, dtype=dtype, device=device)

    def cover(self) -> Cover:
        return FrameCover(self, *self.shape)


Stiefel.register(Orthogonal)
