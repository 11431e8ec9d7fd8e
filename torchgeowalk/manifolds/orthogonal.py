import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.group import MatrixGroup


class _RealGroup(MatrixGroup):
    def __init__(self, n: int) -> None:
        n = checks.count("n", n, 2)
        super().__init__(n, n * (n - 1) // 2)
        scale = 2 * self.weight
        low, high = {2: (0.0, 0.0), 3: (0.25, 0.25)}.get(n, (0.0, 0.5))
        self.curvature = (low / scale, high / scale)
        self.injectivity_radius = math.pi * math.sqrt(scale)
        self.log_volume = sum(linalg.log_sphere_area(k) for k in range(2, n + 1)) + self.dim / 2 * math.log(scale)
        if n <= 3:
            self.reach = math.inf


class SpecialOrthogonal(_RealGroup):
    """Rotations ``(n, n)`` with the metric tr(AᵀB)/2, so that distance on SO(3) is the angle of rotation."""

    def __init__(self, n: int) -> None:
        super().__init__(n)
        self.antipodal = self.n % 2 == 0

    def projx(self, x: Tensor) -> Tensor:
        left, _, right = torch.linalg.svd(x)
        return scale_last_column(left, torch.linalg.det(left @ right).sign()) @ right

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        if self.n > 3:
            return super().dist(x, y, keepdim=keepdim)
        change = linalg.matmul(x.mT, y - x)
        sin = linalg.norm((change - change.mT).flatten(-2)).squeeze(-1) / math.sqrt(8)
        return self._kept(torch.atan2(sin, 1 + 0.5 * (x * (y - x)).sum((-1, -2))), keepdim)

    def uniform(self, z: Tensor) -> Tensor:
        x = super().uniform(z)
        return scale_last_column(x, torch.linalg.det(x).sign())


class Orthogonal(_RealGroup):
    """What ``Stiefel(n, n)`` builds: both components of O(n), with the Frobenius metric."""

    weight = 1.0
    antipodal = True

    def __init__(self, n: int) -> None:
        super().__init__(n)
        self.log_volume = (self.log_volume or 0.0) + math.log(2)

    def __repr__(self) -> str:
        return f"Stiefel({self.n}, {self.n})"

    def features(self, x: Tensor) -> Tensor:
        """The component comes first: no entry shows it, and walkers may be stuck in one."""
        return torch.cat([torch.linalg.det(x).sign().unsqueeze(-1), self.flatten(x)], -1)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        joined = self._kept(torch.linalg.det(x.mT @ y) > 0, keepdim)
        return torch.where(joined, super().dist(x, y, keepdim=keepdim), math.inf)


def scale_last_column(x: Tensor, factor: Tensor) -> Tensor:
    """Multiply the last column, and so the determinant, by ``factor``."""
    return torch.cat([x[..., :-1], x[..., -1:] * factor[..., None, None]], -1)
