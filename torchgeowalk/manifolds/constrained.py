import math
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributions import StickBreakingTransform, biject_to, constraints
from torch.nn.functional import logsigmoid, pad

from torchgeowalk import checks
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.euclidean import Euclidean

_TYPING_ERROR = 1e-3  # of each entry, against the largest: enough for a point typed to three or four decimals
_LOST = 0.5  # an error in an unconstrained coordinate, which near a boundary is the log of the distance to it


def _log_shares(u: Tensor) -> Tensor:
    """The logs of torch's stick-breaking, whose sum is also its log Jacobian. torch's own loses shares below eps."""
    u = u - torch.arange(u.shape[-1], 0, -1, dtype=u.dtype, device=u.device).log()
    return pad(logsigmoid(u), (0, 1)) + pad(logsigmoid(-u).cumsum(-1), (1, 0))


class Constrained(Manifold):
    """Tensors that meet a constraint of ``torch.distributions``, such as positive scales or a simplex of weights.

    Densities are against the measure that ``torch.distributions`` uses, so a ``log_prob`` from there needs no Jacobian.
    Runs move in the unconstrained coordinates of ``biject_to(constraint)``; functions and results see only the
    constrained values. It is a space for ``sample``, ``anneal``, ``log_normalizer`` and ``log_volume``, alone or as a
    factor, and has no geodesics of its own.

    Args:
        constraint: Any that ``torch.distributions.biject_to`` knows.
        shape: Of one point. Leading axes hold independent copies, as in ``(3, 10)`` for three simplices.

    Example:
        >>> Constrained(constraints.simplex, 10).dim
        9

    References:
        Carpenter and others (2017), Stan: a probabilistic programming language, J. Stat. Softw. 76(1).
    """

    has_reference = True

    def __init__(self, constraint: constraints.Constraint, *shape: int) -> None:
        super().__init__()
        if not isinstance(constraint, constraints.Constraint):
            raise TypeError(
                f"constraint must be one such as torch.distributions.constraints.positive, got {constraint!r}."
            )
        self.constraint = constraint
        self.shape = tuple(checks.count("each entry of shape", n) for n in geoopt.utils.size2shape(*shape))
        try:
            self.transform = biject_to(constraint)
        except NotImplementedError:
            raise ValueError(
                f"torch.distributions.biject_to does not know constraint={constraint}. Use one that it knows, such as "
                f"positive, interval, simplex or corr_cholesky; for a covariance matrix, use gw.SPD."
            ) from None
        try:
            self.unconstrained = Euclidean(*self.transform.inverse_shape(self.shape))
        except ValueError as error:
            raise ValueError(f"shape {self.shape} does not suit {constraint}: {error}") from None
        self.dim = self.unconstrained.dim

    def __repr__(self) -> str:
        return f"Constrained({', '.join(map(str, [self.constraint, *self.shape]))})"

    def constrain(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The points at unconstrained coordinates, and the log of the Jacobian determinant for each."""
        # In single precision, a simplex would often miss the sum that torch.distributions checks for.
        wide = u.double() if self.transform.codomain.event_dim else u
        if self._is_simplex:
            terms = _log_shares(wide)
            x = terms.exp().to(u.dtype)
        else:
            x = self.transform(wide)
            x, terms = x.to(u.dtype), self.transform.log_abs_det_jacobian(wide, x)
        if self._is_simplex or hasattr(self.constraint, "lower_bound"):
            x = x + torch.finfo(u.dtype).tiny  # an underflow would give 0, where a sparse law's density is infinite
        leading = u.shape[: u.ndim - self.unconstrained.ndim]
        return x, terms.reshape(*leading, math.prod(terms.shape[len(leading) :])).sum(-1).to(u.dtype)

    def is_rounded_away(self, u: Tensor) -> Tensor:
        """Which points lie nearer the boundary than their dtype can show, so that a function sees other ones."""
        x = self.constrain(u)[0]
        if self._is_simplex:
            return self.flatten(x).amin(-1) < 2 * torch.finfo(x.dtype).tiny
        errors = self.unconstrained.flatten(self.transform.inv(x.double()) - u).abs()
        return ~(errors < _LOST).all(-1)

    @property
    def _is_simplex(self) -> bool:
        return isinstance(self.transform, StickBreakingTransform)

    def unconstrain(self, name: str, x: Tensor) -> Tensor:
        """The coordinates of the user's points, which must be strictly inside."""
        self._assert_check_shape(x.shape, name)
        u = self.transform.inv(x.double())
        flat, back = self.flatten(x), self.flatten(self.transform(u))
        good = (back - flat).abs().amax(-1) <= _TYPING_ERROR * flat.abs().amax(-1).clamp_min(1)
        good &= self.unconstrained.flatten(u).isfinite().all(-1)
        if not good.all():
            index = (~good).nonzero()[0].tolist()
            raise ValueError(
                f"{name}{index or ''} = {checks.show(x[tuple(index)])} is not inside {self}. Give a point that meets "
                f"the constraint and is off its boundary."
            )
        return u.to(x.dtype)

    @property
    def free_size(self) -> int:
        return self.dim

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        return self.constrain(self.unconstrained.unflatten(free))[0]

    def _has_no_geometry(self, *arguments: object) -> NoReturn:
        raise TypeError(
            f"{self} works with gw.sample, gw.anneal, gw.log_normalizer and gw.log_volume. Elsewhere, use gw.Euclidean "
            f"and apply torch.distributions.biject_to(constraint) yourself."
        )

    projx = proju = geodesic = _has_no_geometry  # type: ignore[assignment]
