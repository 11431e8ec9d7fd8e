"""The score of draws: how their log weights change with the parameters of the density and the region."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.gradients.attach import ESCAPED, dependence, first_order, live, refusal, zeroed
from torchgeowalk.gradients.boundary import Flux, NoDerivative, fluxes
from torchgeowalk.gradients.jumps import has_moving_jump
from torchgeowalk.gradients.lines import Lines
from torchgeowalk.gradients.trace import Trace, traced
from torchgeowalk.regions import Region
from torchgeowalk.runtime.precision import full_precision
from torchgeowalk.target import Target

_PROBE = 32  # draws on which a function is traced
_DENSITY_EFFORT = 4  # a typical score has a standard deviation of twice its mean
_BOUNDARY_EFFORT = 16  # each wall is seen only from the draws near it
_STALE_DENSITY = 0.01  # the mean change of log_prob, beyond a constant, that is a bias of about one percent
_STALE_LEVELS = 1e-3  # the change of a region's levels, against their spread
_ROUNDING = 16  # units in the last place

_CLIFF = (
    "log_prob is -inf next to the draws. If that edge moves with the parameters, the gradient has a boundary term "
    "that cannot be seen. Describe the support with gw.Sublevel, or with gw.Region if it is fixed."
)
_JUMP = (
    "{} jumps at a place that depends on a tensor that requires gradients, and autograd misses the edge's term. Smooth "
    "the jump over a width that holds many draws, or measure each side as a gw.Sublevel, or to hold the edge fixed, "
    "detach the tensor."
)
_STALE = "{} has changed since these draws were made, so they give no gradient. Sample again."
_KINK = "a function with a kink that moves with its parameters"


class _Findings(NamedTuple):
    """What a function depends on, and what stands in the way of differentiating its integral."""

    sources: tuple[Tensor, ...] = ()
    obstacle: str | None = None
    kinked: bool = False


@dataclass(frozen=True)
class Score:
    """With ``s`` the score, ∇ log Z = E ∇s, and ∇ E f = E ∇f + Cov(f, ∇s). A moving boundary adds its flux to both.

    Draws are ``(problems, walkers, draws, *shape)``, on any device.
    """

    target: Target
    #: The user's own region, whose tensors carry gradients.
    region: Region | None
    #: Whether ``log_prob`` was seen to be ``-inf`` near the draws.
    cliff: bool
    #: A few draws, and the region's levels there when they were drawn.
    _noted: list[Tensor] = field(default_factory=list, repr=False, compare=False)

    def note(self, points: Tensor) -> None:
        """Record the region as it is now, to refuse gradients if it changes."""
        if not self._noted and self.target.region is not None and self.target.region.has_levels:
            with torch.no_grad(), full_precision(self.target.beta.device):
                x = self._probe(points).clone()
                self._noted.extend([x, self.target.region.levels(x)])

    def effort(self, points: Tensor) -> float:
        """The rough variance of one draw's score, against the square of its mean: 0 if none is needed."""
        if not torch.is_grad_enabled():
            return 0
        target, x = self._live(), self._probe(points)
        space, density = dependence(target.manifold, target.region, x), Trace()
        if target.function is not None:
            density.run(lambda: target.values(x))
        if space.sources:
            return 1 if space.obstacle else _BOUNDARY_EFFORT
        return _DENSITY_EFFORT if density.sources else 0

    def __call__(self, points: Tensor, log_prob: Tensor) -> Tensor | None:
        """Zeros ``(problems, walkers, draws)`` whose ``log_mean_weight`` has the derivatives of log Z, if any."""
        scores, boundary = self._terms(points, log_prob)
        if not boundary:
            return scores
        total = functools.reduce(torch.add, [flux.weights.sum(1) for flux in boundary])
        return total.view(-1, 1, 1).expand(log_prob.shape) + (0 if scores is None else scores)

    def reweighting(self, points: Tensor, log_prob: Tensor, f: Function) -> "Reweighting":
        """What gives gradients to the mean of ``f``, a function of points ``(problems, ..., *shape)``."""
        scores, boundary = self._terms(points, log_prob)
        if not torch.is_grad_enabled():
            return Reweighting(f)
        target, given = self._live(), f
        if (region := target.region) is not None and region.slides:

            def f(x: Tensor) -> Tensor:
                return given(region.slide(x))

        weights, found = None, self._examine("f", f, target, points)
        if scores is not None:
            scores = scores.double()
            weights = (scores - log_mean_weight(scores).view(-1, 1, 1)).exp()
        obstacle = refusal(self.target.beta, found.obstacle, found.sources) if found.obstacle else None
        return Reweighting(f, weights, boundary, obstacle, found.kinked)

    def _live(self) -> Target:
        return live(self.target, self.region)

    def _probe(self, points: Tensor) -> Tensor:
        return points[:, :_PROBE, 0].to(self.target.beta.device)

    def _lines(self, target: Target, points: Tensor) -> tuple[Lines, Tensor]:
        return Lines.through(target, points.flatten(1, 2).to(target.beta.device))

    def _examine(self, name: str, function: Function, target: Target, points: Tensor) -> _Findings:
        x = self._probe(points)
        with full_precision(x.device):
            values, trace, escapes = traced(lambda: function(x))
            sources = tuple(trace.sources)
            if escapes:
                return _Findings(sources, ESCAPED.format(name))
            if trace.switches and (not values.requires_grad or has_moving_jump(function, *self._lines(target, points))):
                return _Findings(sources, _JUMP.format(name))
        return _Findings(sources, kinked=trace.is_kinked(x.shape[1])) if values.requires_grad else _Findings()

    def _terms(self, points: Tensor, log_prob: Tensor) -> tuple[Tensor | None, list[Flux]]:
        """The density's scores, and the boundary's flux; or else scores whose backward raises."""
        if not torch.is_grad_enabled():
            return None, []
        target, device = self._live(), self.target.beta.device
        space = dependence(target.manifold, target.region, self._probe(points))
        density = _Findings() if target.function is None else self._examine("log_prob", target.values, target, points)
        if not (density.sources or space.sources):
            return None, []
        log_prob = log_prob.to(device)
        try:
            if reason := space.obstacle or (_CLIFF if density.sources and self.cliff else density.obstacle):
                raise NoDerivative(reason)
            with full_precision(device):
                values = None if target.function is None else target.values(points.to(device))
                self._check_fresh(target, values, log_prob)
                boundary = fluxes(*self._lines(target, points), space.moving, self.cliff) if space.moving else []
        except NoDerivative as error:
            return refusal(log_prob, str(error), [*density.sources, *space.sources]).expand_as(log_prob), []
        if values is None or not density.sources:
            return None, boundary
        return (first_order(values, _KINK) if density.kinked else zeroed(values)).to(log_prob.dtype), boundary

    @torch.no_grad()
    def _check_fresh(self, target: Target, values: Tensor | None, log_prob: Tensor) -> None:
        rounding = _ROUNDING * torch.finfo(target.beta.dtype).eps
        if values is not None:
            change = values - log_prob
            change = (change - change.mean((1, 2), keepdim=True)).abs().mean((1, 2))
            if not (change <= _STALE_DENSITY + rounding * log_prob.abs().amax((1, 2))).all():
                raise NoDerivative(_STALE.format("log_prob"))
        if self._noted and target.region is not None:
            x, then = self._noted
            spread = then.amax(1, keepdim=True) - then.amin(1, keepdim=True)
            if ((target.region.levels(x) - then).abs() > _STALE_LEVELS * spread + rounding * then.abs()).any():
                raise NoDerivative(_STALE.format("The region"))


@dataclass(frozen=True)
class Reweighting:
    """Gives a mean of ``f`` over draws the derivatives of the expectation, and leaves its value alone."""

    f: Function
    #: Ones ``(problems, walkers, draws)``, whose derivatives of every order are those of importance sampling. They are
    #: in double precision, as is their normaliser: the covariance of ``f`` and the score is a small difference.
    weights: Tensor | None = None
    boundary: list[Flux] = field(default_factory=list)
    obstacle: Tensor | None = None
    kinked: bool = False

    def weigh(self, values: Tensor, walkers: slice) -> Tensor:
        """``f`` at the draws of some walkers, ``(problems, walkers, draws, ...)``, ready to be averaged."""
        return values if self.weights is None else values * _against(self.weights[:, walkers], values)

    def finish(self, mean: Tensor) -> Tensor:
        """The average ``(problems, ...)`` of what ``weigh`` gave, with the terms that no draw carries."""
        center = mean.detach().unsqueeze(1)
        for flux in self.boundary:
            with torch.no_grad():
                excess = (self.f(flux.points).to(center.dtype) - center).nan_to_num(0, 0, 0)
            mean = mean + (excess * _against(flux.weights, excess)).sum(1)
        if self.kinked:
            mean = torch.where(mean.isfinite(), mean.detach() + first_order(mean, _KINK), mean)
        return mean if self.obstacle is None else mean + self.obstacle


def log_mean_weight(scores: Tensor) -> Tensor:
    """Zeros ``(problems,)`` with the derivatives of log Z."""
    return scores.double().exp().mean((1, 2)).log().to(scores.dtype)


def _against(weights: Tensor, values: Tensor) -> Tensor:
    return weights[(..., *[None] * (values.ndim - weights.ndim))]
