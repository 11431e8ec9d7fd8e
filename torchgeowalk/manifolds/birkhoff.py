import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold

_SWEEPS = 20  # of Sinkhorn's iteration; what they leave is shared out
_FLOOR = 1e-12  # geoopt's least entry
_RIDGE = 16  # times eps: keeps the tangent projection regular at a permutation


class Birkhoff(Manifold, geoopt.BirkhoffPolytope):
    """Doubly stochastic ``(n, n)`` with the metric and the retraction of ``geoopt.BirkhoffPolytope``. For minimising.

    Minima tend to lie at permutations, where geoopt's tangent projection is singular and its Sinkhorn iteration stops
    short of the polytope. Here the first is regularised, and the second ends by sharing out what is missing.
    Steps are of even size in the logarithms of the entries, not in the metric.
    """

    exact = False
    longest_step = 3.0
    cannot_sample = "the expmap of BirkhoffPolytope is only a retraction, so a walk on it would be biased"

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = checks.count("n", n, 2)
        self.shape, self.dim = (self.n, self.n), (self.n - 1) ** 2

    def __repr__(self) -> str:
        return f"from_geoopt(BirkhoffPolytope, {self.shape})"

    def projx(self, x: Tensor) -> Tensor:
        x = x.clamp_min(_FLOOR)
        for _ in range(_SWEEPS):
            x = x / x.sum(-2, keepdim=True)
            x = x / x.sum(-1, keepdim=True)
        x = x / x.sum(-2, keepdim=True).clamp_min(1)
        rows, columns = ((1 - x.sum(axis, keepdim=True)).clamp_min(0) for axis in (-1, -2))
        return x + rows * columns / torch.maximum(rows.sum(-2, True), columns.sum(-1, True)).clamp_min(_FLOOR)

    def _balance(self, x: Tensor, z: Tensor) -> Tensor:
        """``x * (z - a - bᵀ)`` for the columns ``a`` and ``b`` that make it tangent. This map is its own adjoint."""
        rows, columns = (x * z).sum(-1, keepdim=True), (x * z).sum(-2).unsqueeze(-1)
        system = (1 + _RIDGE * torch.finfo(x.dtype).eps) * linalg.eye(x) - x.mT @ x + 1 / self.n
        b = linalg.solve(system, columns - x.mT @ rows)
        return x * (z - (rows - x @ b) - b.mT)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._balance(x, u / x.clamp_min(_FLOOR))

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return super().inner(x, u / x.clamp_min(_FLOOR), u if v is None else v, keepdim=keepdim) / self.n

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.n * self._balance(x, u)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return self._balance(x.clamp_min(_FLOOR), self.unflatten(z))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self.flatten(self._balance(x.clamp_min(_FLOOR), gradient))

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        x = x.clamp_min(_FLOOR)
        return self.projx((x.log() + v / x).softmax(-1)), v

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        return x + self.per_point(t) * (y - x)

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.full(self.shape, 1 / self.n, dtype=dtype, device=device)
