"""Named and constrained parameters: what the user sees of a run that moves on plain, unconstrained tensors."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import BadValue, Function, call
from torchgeowalk.manifolds import Constrained, Euclidean, Manifold, Power, Product
from torchgeowalk.regions import Region, Sublevel
from torchgeowalk.regions.base import Intersection
from torchgeowalk.runtime.precision import require_float64


def has_view(manifold: Manifold) -> bool:
    return bool(getattr(manifold, "names", None)) or _is_constrained(manifold)


def _is_constrained(manifold: Manifold) -> bool:
    return isinstance(manifold, Constrained) or any(map(_is_constrained, getattr(manifold, "parts", ())))


def _plain(manifold: Manifold) -> Manifold:
    if isinstance(manifold, Constrained):
        return manifold.unconstrained
    if isinstance(manifold, Power) and has_view(manifold):
        return Power(_plain(manifold.base), manifold.k)
    if isinstance(manifold, Product) and has_view(manifold):
        return Product(*map(_plain, manifold.parts))
    return manifold


def _constrain(manifold: Manifold, plain: Any, u: Tensor) -> tuple[Any, Tensor | None]:
    """Points as the user sees them, and the log of their Jacobian determinant if anything is constrained."""
    if isinstance(manifold, Constrained):
        return manifold.constrain(u)
    if isinstance(manifold, Power) and has_view(manifold):
        x, log_jacobians = _constrain(manifold.base, plain.base, u)
        return x, None if log_jacobians is None else log_jacobians.sum(-1)
    if isinstance(manifold, Product) and has_view(manifold):
        points, terms = zip(*map(_constrain, manifold.parts, plain.parts, plain.unpack(u)), strict=True)
        present = [term for term in terms if term is not None]
        x = dict(zip(manifold.names, points, strict=True)) if manifold.names else manifold.pack(*points)
        return x, sum(present[1:], present[0]) if present else None
    return u, None


def _is_rounded_away(manifold: Manifold, plain: Any, u: Tensor) -> Tensor:
    if isinstance(manifold, Constrained):
        return manifold.is_rounded_away(u)
    if isinstance(manifold, Power) and has_view(manifold):
        return _is_rounded_away(manifold.base, plain.base, u).any(-1)
    if isinstance(manifold, Product) and has_view(manifold):
        return torch.stack(list(map(_is_rounded_away, manifold.parts, plain.parts, plain.unpack(u)))).any(0)
    return torch.zeros(u.shape[: u.ndim - plain.ndim], dtype=torch.bool, device=u.device)


def _unconstrain(manifold: Manifold, plain: Any, name: str, x: Any) -> Tensor:
    if isinstance(manifold, Product) and manifold.names:
        if not isinstance(x, Mapping) or set(x) != set(manifold.names):
            given = f"the keys {list(x)}" if isinstance(x, Mapping) else f"a {type(x).__name__}"
            raise ValueError(f"{name} must be a dict with the keys {list(manifold.names)}, got {given}.")
        labels, points = [f"{name}[{key!r}]" for key in manifold.names], [x[key] for key in manifold.names]
        return plain.pack(*map(_unconstrain, manifold.parts, plain.parts, labels, points))
    x = checks.tensor(name, x).detach()
    manifold._assert_check_shape(x.shape, name)
    if isinstance(manifold, Constrained):
        return manifold.unconstrain(name, x)
    if isinstance(manifold, Power) and has_view(manifold):
        return _unconstrain(manifold.base, plain.base, name, x)
    if isinstance(manifold, Product) and has_view(manifold):
        labels = [name] * len(manifold.parts)
        return plain.pack(*map(_unconstrain, manifold.parts, plain.parts, labels, manifold.unpack(x)))
    return manifold.accept(name, x)


@dataclass(frozen=True)
class View:
    """Translates between the user's ``manifold`` and the ``plain`` one, which has no names and no constraints."""

    manifold: Manifold
    plain: Manifold

    @staticmethod
    def of(space: Any) -> "View | None":
        """``None`` if the user sees the points as a run holds them."""
        space = space.parts[0] if isinstance(space, Intersection) else space
        manifold = getattr(space, "ambient", space.manifold) if isinstance(space, Region) else space
        return View(manifold, _plain(manifold)) if isinstance(manifold, Manifold) and has_view(manifold) else None

    def space(self, given: Manifold | Region) -> Manifold | Region:
        """The user's manifold or region, for the run."""
        if not isinstance(given, Region):
            # One vector has the same layout as a product of flat factors, and each step costs less.
            return Euclidean(self.plain.size) if isinstance(self.plain, Product) and self.plain.flat else self.plain
        if isinstance(given, Intersection):
            return Intersection(*[self._region(part) for part in given.parts])
        return self._region(given)

    def _region(self, region: Region) -> Region:
        if type(region) is Region:
            return Region(self.plain, self.function(region.function))
        if type(region) is Sublevel:
            return Sublevel(self.plain, self.function(region.function), *region.given[1:])
        if _is_constrained(self.manifold) or not region.given:
            raise TypeError(f"A {type(region).__name__} cannot bound {self.manifold}. Use gw.Sublevel or gw.Region.")
        return region.on(self.plain)

    def show(self, u: Tensor) -> Any:
        return _constrain(self.manifold, self.plain, u)[0]

    def log_jacobian(self, u: Tensor) -> Tensor | None:
        return _constrain(self.manifold, self.plain, u)[1]

    def is_rounded_away(self, u: Tensor) -> Tensor:
        """Which points have a parameter that is nearer its constraint's boundary than the dtype can show."""
        return _is_rounded_away(self.manifold, self.plain, u)

    def hide(self, init: Any, dtype: torch.dtype | None = None) -> Tensor:
        """The user's starts, for the run. They have the dtype of their first tensor, else ``dtype`` or torch's."""
        given = init.values() if isinstance(init, Mapping) else [init]
        like = next(
            (tensor for tensor in map(checks.stated, given) if tensor is not None), torch.zeros((), dtype=dtype)
        )
        require_float64(f"A run on {self.manifold}", like.device)
        u = _unconstrain(self.manifold, self.plain, "init", init)
        return self.plain.cast(u, like.dtype.to_real(), like.device)

    def function(self, function: Function) -> Function:
        """The user's function, of plain points."""
        return lambda u: function(self.show(u))

    def density(self, log_prob: Function | None, batch: int | None) -> Function | None:
        """The user's log density, of plain points and against their volume."""
        if not _is_constrained(self.manifold):
            return log_prob and self.function(log_prob)

        def with_jacobian(u: Tensor) -> Tensor:
            x, log_jacobian = _constrain(self.manifold, self.plain, u)
            assert log_jacobian is not None
            if log_prob is None:
                return log_jacobian
            return call("log_prob", lambda _: log_prob(x), u, self.plain.ndim, batch) + log_jacobian

        return with_jacobian

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        """An error that shows a point also shows it as the user knows it."""
        try:
            yield
        except BadValue as error:
            assert error.point is not None
            x = self.show(error.point)
            named = x if isinstance(x, dict) else {"x": x}
            text = ", ".join(f"{name} = {checks.show(value)}" for name, value in named.items())
            error.args = (f"{error.args[0]} As log_prob sees it, that point is {text}.",)
            raise
