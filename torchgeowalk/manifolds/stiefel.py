import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.frame_parametrization import FrameParametrization
from torchgeowalk.manifolds.momentum import FrameMomentum, Momentum
from torchgeowalk.manifolds.orthogonal import Orthogonal
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.manifolds.sphere import angle, heading

_SERIES_MARGIN = 0.1  # added to the bound of short steps: their block is not normal, which costs the series an order


def _frame_change(x: Tensor, v: Tensor, bound: float, turns: bool, columns: int) -> Tensor:
    """The first columns of the ``D`` with ``[y, w] = [x, v] (I + D)``, after Edelman, Arias and Smith (1998).

    It is ``(2p, 2p)``, so memory is O(np). ``turns`` says whether ``xᵀv`` can be nonzero.
    """
    square = v.mT @ v
    turn = x.mT @ v if turns else torch.zeros_like(square)
    block = torch.cat([torch.cat([turn, -square], -1), torch.cat([linalg.eye(x).expand_as(turn), turn], -1)], -2)
    change = linalg.expm1(block, (math.sqrt(2) * bound if turns else bound) + _SERIES_MARGIN)[..., :columns]
    if not turns:
        return change
    back = linalg.skew_expm1(0.5 * (turn.mT - turn), bound / math.sqrt(2))
    whole = change + linalg.eye(block)[:, :columns]
    return change + linalg.matmul(whole.reshape(*back.shape[:-2], -1, x.shape[-1]), back).reshape(change.shape)


def _combine(x: Tensor, v: Tensor, change: Tensor) -> Tensor:
    top, bottom = change.chunk(2, -2)
    return linalg.matmul(x, top) + linalg.matmul(v, bottom)


def frame_geodesic(x: Tensor, v: Tensor, bound: float, turns: bool) -> tuple[Tensor, Tensor]:
    moved, turned = _combine(x, v, _frame_change(x, v, bound, turns, 2 * x.shape[-1])).chunk(2, -1)
    return linalg.reorthonormalize(x + moved), v + turned


def frame_walk(manifold: Manifold, x: Tensor, c: Tensor, turns: bool) -> Tensor:
    """``walk``, without the work of finding the velocity."""
    v = manifold.gaussian(x, c)
    v = manifold.time_in_reach(x, v) * v
    return linalg.reorthonormalize(x + _combine(x, v, _frame_change(x, v, manifold.reach, turns, x.shape[-1])))


def frame_step(manifold: Manifold, x: Tensor, c: Tensor) -> Tensor:
    """A tangent vector short enough that ``x`` plus it is well conditioned."""
    return manifold.gaussian(x, linalg.shorten(c, 4.0))


class Stiefel(geoopt.EuclideanStiefel, Manifold):
    """Frames ``(n, p)`` with orthonormal columns and the Frobenius metric.

    ``Stiefel(n, n)`` is all of O(n), with both components. A step takes O(np) memory. ``dist`` and ``logmap`` exist
    only for ``p = 1`` and ``p = n``.

    Args:
        n: The length of a column.
        p: The number of columns, at most ``n``.

    Example:
        >>> x = Stiefel(5, 2).random(seed=0)
        >>> torch.allclose(x.mT @ x, torch.eye(2), atol=1e-6)
        True

    References:
        Edelman, Arias and Smith (1998), The geometry of algorithms with orthogonality constraints, SIAM J. Matrix Anal.
        Appl. 20(2).
    """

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

    def projx(self, x: Tensor) -> Tensor:
        return spectral.polar(x)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        y, w = frame_geodesic(x, v, bound, turns=True)
        return y, self.proju(y, w)

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        return frame_walk(self, x, c, turns=True), 0.0

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        v = frame_step(self, x, c)
        return self.retr(x, v) if linalg.on_host(x) else linalg.orthonormalize(x + v)  # the same Q, in one batch

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """geoopt's, which edits its QR factor in place, and so has no gradient: for one, the same map written anew."""
        return linalg.qr(x + u)[0] if x.requires_grad or u.requires_grad else super().retr(x, u)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._kept(angle(x[..., 0], y[..., 0]), keepdim) if self.has_distance else Manifold.dist(self, x, y)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if not self.has_distance:
            raise NotImplementedError(f"{self} has no closed-form logarithm.")
        return heading(x[..., 0], y[..., 0]).unsqueeze(-1)

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor | None:
        return super().interpolate(x, y, t) if self.has_distance else self.projx(x + self.per_point(t) * (y - x))

    def uniform(self, z: Tensor) -> Tensor:
        return linalg.haar(self.unflatten(z))[0]

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.eye(*self.shape, dtype=dtype, device=device)

    def momentum(self) -> Momentum:
        return FrameMomentum(self)

    def parametrization(self) -> Parametrization:
        return FrameParametrization(self, *self.shape)


Stiefel.register(Orthogonal)
