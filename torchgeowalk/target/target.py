"""A space and an energy, and the state of walkers on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.functions import Function, call, value_and_gradient
from torchgeowalk.manifolds import Manifold, linalg
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.numerics import TINY
from torchgeowalk.regions import Region
from torchgeowalk.target.evaluation import FAILURES, around_failures, in_chunks
from torchgeowalk.target.footprint import Footprint
from torchgeowalk.target.motion import Geodesics, Motion, spread_over
from torchgeowalk.target.reference import FittedReference, Reference, Unnormalised

BULKY = 4  # times the size of a point, beyond which a temporary is worth keeping in the cache


class State(NamedTuple):
    """Every field leads with ``(problems, islands, walkers)``. Fields that a target does not need are ``None``."""

    position: Tensor
    #: The objective or -log_prob: ``inf`` outside the region, where the objective is NaN, and where there is no mass.
    #: ``-inf`` marks a log_prob of NaN or +inf. Every filter accepts that and none leaves it, so the walker is the
    #: evidence between stages. A forgiving target gives ``inf`` instead.
    energy: Tensor
    #: The point under a position in a parametrization, and the parametrization's own energy.
    lowered: Tensor | None = None
    base: Tensor | None = None
    reference: Tensor | None = None
    #: The gradient of the potential, as ``Motion.force`` gives it.
    force: Tensor | None = None

    @property
    def point(self) -> Tensor:
        return self.position if self.lowered is None else self.lowered

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return State(*[None if field is None else function(field) for field in self])  # type: ignore[arg-type]

    def where(self, mask: Tensor, other: "State") -> "State":
        """This state for the walkers in ``mask``, and ``other`` for the rest."""
        pairs: Any = zip(self, other, strict=True)
        return State(*[None if a is None else torch.where(spread_over(mask, a), a, b) for a, b in pairs])  # type: ignore[arg-type]


@dataclass(frozen=True)
class Target:
    """The law ``exp(-beta * energy - (1 - beta) * reference)`` on a region, against the Riemannian volume."""

    manifold: Manifold
    region: Region | None
    function: Function | None
    #: Whether ``function`` is a log density. Otherwise it is an objective.
    sampling: bool
    batch: int | None
    motion: Motion
    #: The inverse temperature, ``(problems, 1, 1)`` or ``(problems, islands, 1)``.
    beta: Tensor
    #: How far the region's constraints are relaxed. While they are, ``function`` is ``None``.
    level: Tensor | float = 0.0
    reference: Reference | FittedReference | Unnormalised | None = None
    footprint: Footprint = Footprint()
    #: Whether a point at which ``log_prob`` is NaN, is +inf or raises has no mass. Exceptions are traced to groups of
    #: ``finest`` points: a sampler needs 1, and a search can do with more.
    forgiving: bool = False
    finest: int = 1

    @property
    def name(self) -> str:
        return "log_prob" if self.sampling else "objective"

    @property
    def problems(self) -> int:
        return len(self.beta)

    @property
    def parametrization(self) -> Parametrization | None:
        """The one in use, or else the manifold's."""
        return self.manifold.parametrization() if isinstance(self.motion, Geodesics) else self.motion.parametrization

    def but(self, **changes: Any) -> "Target":
        return replace(self, **changes)

    def plain(self) -> "Target":
        """The same law, with positions that are points."""
        reference = self.reference if isinstance(self.reference, Reference) else None
        return self.but(motion=Geodesics(self.manifold), reference=reference)

    def values(self, x: Tensor) -> Tensor:
        """The user's function at points ``(problems, ..., *shape)``, all of which must be inside the region."""
        assert self.function is not None
        values = call(self.name, self.function, x, self.manifold.ndim, self.batch)
        if values.is_complex():
            raise TypeError(f"{self.name} must return real numbers, got {values.dtype}. Take .real or .abs().")
        # A function that works in double precision keeps it: its constant may dwarf its variation.
        return values if values.dtype == torch.float64 else values.to(self.beta.dtype)

    def inside(self, x: Tensor, clear: bool = False) -> Tensor:
        """With ``clear``, whether a density may be called there."""
        inside = self.manifold.flatten(x).sum(-1).abs() < math.inf
        if clear and self.region is not None and self.sampling and self.function is not None:
            return inside & self.region.clears(x)
        return inside if self.region is None else inside & self.region.contains(x, self.level)

    def evaluate(self, q: Tensor, fallback: Tensor | None = None, gradient: bool = False) -> State:
        """The state at positions ``q``.

        Where a position is outside the region, the function is given ``fallback``, a point inside, in its place.
        Without ``fallback``, the caller vouches for every position.
        """
        motion, lifted = self.motion, not isinstance(self.motion, Geodesics)
        x, base, pull = motion.linearize(q) if gradient else (*motion.lower(q), None)
        risky = gradient or lifted or self.region is not None or not self.manifold.compact
        inside = self._admitted(x, base) if fallback is not None and risky else None

        def safe(x: Tensor) -> Tensor:
            return x if inside is None or fallback is None else torch.where(spread_over(inside, x), x, fallback)

        def reference_at(p: Tensor) -> Tensor:
            y, height = motion.lower(p) if gradient else (x, base)
            return self.reference.lifted_energy(safe(y), p, height)  # type: ignore[union-attr]

        point = safe(x)
        energy, slope = self._energy(point, gradient, fallback)
        energy = energy if inside is None else torch.where(inside, energy, math.inf)
        reference = force = None
        if pull is not None:
            slope = pull(slope * spread_over(self.beta * (-1 if self.sampling else 1), slope))
            if self.reference is not None:
                reference, more = value_and_gradient(reference_at, q)
                slope = slope + spread_over(1 - self.beta, more) * more
            # Any force that depends only on the position keeps the dynamics exact, so a bad gradient can be dropped.
            # Outside the region it is that of the stand-in, but no such state is ever accepted.
            force = motion.force(q, linalg.finite_part(slope))
        elif self.reference is not None:
            reference = reference_at(q)
        if not lifted:
            return State(q, energy, reference=reference, force=force)
        height = base if isinstance(base, Tensor) else torch.full_like(energy, base)
        return State(q, energy, point, height, reference, force)

    def _admitted(self, x: Tensor, base: Tensor | float) -> Tensor | None:
        """Which of the points that a motion lowered may be given to the function; ``None`` if all are known to."""
        if not isinstance(base, Tensor):
            inside = self.inside(x, clear=True)
        elif self.region is None and self.manifold.compact:
            inside = base.abs() < math.inf  # which vouches for the point, and saves a pass over it
        else:
            inside = self.inside(x, clear=True) & (base.abs() < math.inf)
        # On a CPU, asking costs nothing, and usually saves another pass.
        return None if inside.is_cpu and not torch.compiler.is_compiling() and inside.all() else inside

    def fails(self, x: Tensor) -> Tensor:
        """Where the function is NaN, is +inf or raises."""
        return ~(self._values_and_slopes(x, False, None)[0] < math.inf)

    def _values_and_slopes(self, x: Tensor, gradient: bool, fallback: Tensor | None) -> tuple[Tensor, Tensor | None]:
        def whole(x: Tensor) -> tuple[Tensor, Tensor | None]:
            return value_and_gradient(self.values, x) if gradient else (self.values(x), None)

        def guarded(x: Tensor) -> tuple[Tensor, Tensor | None]:
            try:
                return whole(x)
            except FAILURES:
                if not self.forgiving:
                    raise
                if fallback is not None:  # a function that now fails even where it worked has a fault of its own
                    whole(fallback[:, :1, :1])
                values, slopes = around_failures(whole, x, gradient, self.finest)
                if not values.isnan().any():  # and so has one whose exception no point repeats
                    raise
                return values, slopes

        if torch.compiler.is_compiling():
            return whole(x)
        # Temporaries as small as the points themselves gain nothing from chunks.
        bulky = self.footprint.largest > BULKY * self.manifold.size * self.beta.element_size()
        if not (bulky or self.forgiving):
            return whole(x)
        rows = x.flatten(1, 2)
        values, slopes = in_chunks(guarded, rows, self.footprint.width(x.device)) if bulky else guarded(rows)
        return values.view(x.shape[:3]), None if slopes is None else slopes.reshape(x.shape)

    def _energy(self, x: Tensor, gradient: bool, fallback: Tensor | None) -> tuple[Tensor, Any]:
        """As ``State`` holds it, and if asked for, the gradient of the user's function."""
        if self.function is None:
            return self.beta.new_zeros(x.shape[:3]), torch.zeros_like(x) if gradient else None
        values, slope = self._values_and_slopes(x, gradient, fallback)
        if self.forgiving:
            return torch.where(values < math.inf, -values, math.inf), slope
        values = torch.where(values == values, values, math.inf)  # NaN; unlike isnan, this compiles to vector code
        return -values if self.sampling else values, slope

    def potential(self, state: State) -> Tensor:
        """Minus the log density of the positions. ``beta`` is never quite 0, so infinite energies stay infinite."""
        total = self.beta * state.energy
        if state.reference is not None:
            total = total + (1 - self.beta) * state.reference
        return total if state.base is None else total + state.base

    def rise(self, state: State, proposal: State) -> Tensor:
        """The change in potential. Energies are subtracted first, so that a large constant costs no digits."""
        change = self.beta * (proposal.energy - state.energy)
        if state.reference is not None and proposal.reference is not None:
            change = change + (1 - self.beta) * (proposal.reference - state.reference)
        return change if state.base is None or proposal.base is None else change + (proposal.base - state.base)


#: Stands for ``beta = 0``.
HOT = TINY
