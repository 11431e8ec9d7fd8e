import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.group import GroupParametrization, MatrixGroup
from torchgeowalk.manifolds.orthogonal import scale_last_column
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.randomness import Randomness

_WIDEST_PHASE = 0.35  # π is nine of these deviations, so no draw of the phase wraps around


class Unitary(MatrixGroup):
    """Complex ``(n, n)`` with ``xᴴx = I`` and the metric Re tr(AᴴB)/2.

    Tangent vectors at ``x`` are ``x @ a`` for skew-Hermitian matrices ``a``.

    Args:
        n: The number of rows.

    Example:
        >>> Unitary(3).random(seed=0).dtype
        torch.complex64

    References:
        Mezzadri (2007), How to generate random matrices from the classical compact groups, Notices of the AMS 54(5).
    """

    is_complex = antipodal = True

    def __init__(self, n: int) -> None:
        n = checks.count("n", n)
        super().__init__(n, n * n)
        self.curvature = (0.0, 1.0 if n > 1 else 0.0)
        self.injectivity_radius = math.pi / math.sqrt(2)
        self.log_volume = sum(linalg.log_sphere_area(2 * k) for k in range(1, n + 1)) - n / 2 * math.log(2)

    @property
    def noise_size(self) -> int:
        return self.n * self.n

    def hat(self, c: Tensor) -> Tensor:
        z = torch.unflatten(c, -1, self.shape) * math.sqrt(0.5)
        return self.algebra(torch.complex(z - z.mT, z + z.mT))

    def vee(self, a: Tensor) -> Tensor:
        a = self.algebra(a)
        return math.sqrt(2) * (a.real + a.imag).flatten(-2)


class SpecialUnitary(Unitary):
    """Unitary ``(n, n)`` of determinant 1, with the metric Re tr(AᴴB)/2, so that SU(2) is the unit 3-sphere.

    Args:
        n: The number of rows, at least 2.

    Example:
        >>> SpecialUnitary(3).dim
        8

    References:
        Mezzadri (2007), How to generate random matrices from the classical compact groups, Notices of the AMS 54(5).
    """

    def __init__(self, n: int) -> None:
        super().__init__(checks.count("n", n, 2))
        self.dim -= 1
        self.antipodal = self.n % 2 == 0
        self.curvature = (1.0 if self.n == 2 else 0.0, 1.0)
        self.injectivity_radius = math.pi
        self.log_volume = (self.log_volume or 0.0) + math.log(math.sqrt(2 * self.n) / (2 * math.pi))

    def algebra(self, a: Tensor) -> Tensor:
        a = super().algebra(a)
        return a - a.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] * linalg.eye(a)

    def _unit_determinant(self, x: Tensor) -> Tensor:
        return x * torch.exp(-1j / self.n * linalg.unitary_det(x).angle())[..., None, None]

    def translate(self, x: Tensor, a: Tensor, bound: float) -> Tensor:
        return self._unit_determinant(super().translate(x, a, bound))

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        a = self.hat(c)  # shorter than c, which has a trace
        return self.translate(x, a * self.time_in_reach(x, a), self.reach), 0.0

    def projx(self, x: Tensor) -> Tensor:
        return self._unit_determinant(super().projx(x))

    def uniform(self, z: Tensor) -> Tensor:
        x, determinant = linalg.haar(self.unflatten(z))
        return scale_last_column(x, determinant.conj())

    def eigen(self, u: Tensor) -> tuple[Tensor, Tensor]:
        angles, vectors = spectral.unitary_eigen(u)
        return self._traceless(angles), vectors

    def _traceless(self, angles: Tensor) -> Tensor:
        """With whole turns taken off the largest eigenangles, or added to the smallest, so that they sum to zero."""
        turns = (angles.sum(-1, keepdim=True) / (2 * math.pi)).round()
        rank = (-turns * angles).argsort(-1).argsort(-1)
        return angles - 2 * math.pi * turns.sign() * (rank < turns.abs())

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        angles = self._traceless((1 + torch.linalg.eigvals(x.mH @ (y - x))).angle())
        return self._kept(math.sqrt(self.weight) * linalg.norm(angles).squeeze(-1), keepdim)

    def parametrization(self) -> Parametrization:
        return _PhaseParametrization(self)


class _PhaseParametrization(GroupParametrization):
    """U(n), because the Cayley map does not keep the determinant.

    Its phase is uniform or, over a narrow law, which would become a ring, Gaussian with the deviation ``variant``.
    """

    def __init__(self, special: SpecialUnitary, variant: float | None = None) -> None:
        super().__init__(Unitary(special.n))
        self.manifold, self.special, self.variant, self.preferred = special, special, variant, variant is not None
        self.constant = (self.group.log_volume or 0.0) - (special.log_volume or 0.0)

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        size = x.shape[:-2]
        phase = self.variant * random.normal(*size) if self.variant else 2 * math.pi * random.uniform(*size)
        return self.group.flatten(scale_last_column(x, torch.exp(1j * phase)))

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        x = self.group.unflatten(q)
        determinant, energy = linalg.unitary_det(x), self.constant
        if self.variant:
            energy += math.log(self.variant / math.sqrt(2 * math.pi)) + 0.5 * (determinant.angle() / self.variant) ** 2
        return scale_last_column(x, determinant.conj()), energy

    def best_variant(self, x: Tensor, single: bool) -> Any:
        spread = math.sqrt(float(self.group.flatten(x).var(0).sum()) / self.special.dim)
        return spread if single and 0 < spread < _WIDEST_PHASE else None

    def with_variant(self, variant: Any) -> Parametrization:
        return _PhaseParametrization(self.special, variant)
