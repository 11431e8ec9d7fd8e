import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.group import MatrixGroup
from torchgeowalk.manifolds.momentum import Momentum, RotationMomentum

_CURVATURES = {2: (0.0, 0.0), 3: (0.25, 0.25)}  # of SO(n), where it is constant


def _logarithm_3d(change: Tensor) -> Tensor:
    """Of the rotation ``I + change``, in closed form."""
    skew, cos = 0.5 * (change - change.mT), 1 + 0.5 * change.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    sin = linalg.rotation_angle(skew)
    # Towards a half turn the skew part vanishes, but the symmetric part still holds (1 - cos) axis axisᵀ.
    obtuse = cos < 0
    outer = torch.where(obtuse, change - skew + (1 - cos) * linalg.eye(change), 1)
    row = outer.take_along_dim(outer.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None], -2)
    turn = torch.linalg.cross(linalg.eye(change).expand_as(change), row / linalg.norm(row))
    angle = torch.atan2(0.5 * (turn * skew).sum((-1, -2), keepdim=True), cos)
    return torch.where(
        obtuse, angle * turn, skew * linalg.arc_ratio(0.5 * (1 - cos), torch.atan2(sin, cos.abs()) / sin)
    )


class _RealGroup(MatrixGroup):
    def __init__(self, n: int) -> None:
        n = checks.count("n", n, 2)
        super().__init__(n, n * (n - 1) // 2)
        scale = 2 * self.weight
        low, high = _CURVATURES.get(n, (0.0, 0.5))
        self.curvature = (low / scale, high / scale)
        self.injectivity_radius = math.pi * math.sqrt(scale)
        self.log_volume = sum(linalg.log_sphere_area(k) for k in range(2, n + 1)) + self.dim / 2 * math.log(scale)
        if n <= 3:
            self.reach = math.inf

    def eigen(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return spectral.rotation_eigen(u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if self.n > 3:
            return super().logmap(x, y)
        change = torch.nn.functional.pad(x.mT @ (y - x), (0, 3 - self.n) * 2)
        return x @ _logarithm_3d(change)[..., : self.n, : self.n]

    def momentum(self) -> Momentum:
        return RotationMomentum(self, self.weight)


class SpecialOrthogonal(_RealGroup):
    """Rotations ``(n, n)`` with the metric tr(AᵀB)/2, so that distance on SO(3) is the angle of rotation.

    Tangent vectors at ``x`` are ``x @ a`` for skew matrices ``a``. At a half turn, ``logmap`` picks one of the
    shortest.

    Args:
        n: The number of rows, at least 2.

    Example:
        >>> SpecialOrthogonal(3).dist(torch.eye(3), torch.tensor([-1.0, -1, 1]).diag())
        tensor(3.1416)

    References:
        Stewart (1980), The efficient generation of random orthogonal matrices with an application to condition
        estimators, SIAM J. Numer. Anal. 17(3).
    """

    def __init__(self, n: int) -> None:
        super().__init__(n)
        self.antipodal = self.n % 2 == 0

    def projx(self, x: Tensor) -> Tensor:
        return spectral.polar(x, special=True)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        if self.n > 3:
            return super().dist(x, y, keepdim=keepdim)
        change = linalg.matmul(x.mT, y - x)
        sin = 0.5 * linalg.rotation_angle(change - change.mT)[..., 0, 0]
        return self._kept(torch.atan2(sin, 1 + 0.5 * (x * (y - x)).sum((-1, -2))), keepdim)

    def uniform(self, z: Tensor) -> Tensor:
        return scale_last_column(*linalg.haar(self.unflatten(z)))


class Orthogonal(_RealGroup):
    """What ``Stiefel(n, n)`` builds: both components of O(n), by default with the Frobenius metric."""

    antipodal = True

    def __init__(self, n: int, weight: float = 1.0) -> None:
        self.weight = weight
        super().__init__(n)
        self.log_volume = (self.log_volume or 0.0) + math.log(2)

    def __repr__(self) -> str:
        return f"Stiefel({self.n}, {self.n})"

    def features(self, x: Tensor) -> Tensor:
        """The component comes first: no entry shows it, and walkers may be stuck in one."""
        return torch.cat([linalg.unitary_det(x.detach()).unsqueeze(-1), self.flatten(x)], -1)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        joined = self._kept(_joined(x, y), keepdim)
        return torch.where(joined, super().dist(x, y, keepdim=keepdim), math.inf)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """NaN from one component to the other."""
        return torch.where(self.per_point(_joined(x, y)), super().logmap(x, y), math.nan)


def _joined(x: Tensor, y: Tensor) -> Tensor:
    return linalg.unitary_det((x.mT @ y).detach()) > 0


def scale_last_column(x: Tensor, factor: Tensor) -> Tensor:
    """Multiply the last column, and so the determinant, by ``factor``."""
    return torch.cat([x[..., :-1], x[..., -1:] * factor[..., None, None]], -1)
