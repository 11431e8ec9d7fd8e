"""Draws of named or constrained parameters."""

import operator
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.functions import Function
from torchgeowalk.sampling.results import Result, Samples
from torchgeowalk.views import View

ROUNDED_SHARE = 5e-4  # of the draws. Past the last number the density seems to fall fast, so some 1% of mass is lost
_ROUNDED = (
    "Draws lie nearer the boundary of a constraint than {dtype} can show, so mass there is lost. Use "
    "dtype=torch.float64, or write the density in unconstrained coordinates."
)
_Result = TypeVar("_Result", bound=Result)


@torch.no_grad()
def judged_at_boundaries(result: _Result, view: View | None, draws: Samples | None) -> _Result:
    """The result, not converged if the plain ``draws`` behind it show that rounding has cut off part of a density."""
    if view is None or draws is None:
        return result
    shares = view.is_rounded_away(draws.points).flatten(-2).float().mean(-1)
    doubts = verdict.doubts((shares > ROUNDED_SHARE, _ROUNDED.format(dtype=draws.points.dtype)))
    if not doubts:
        return result
    converged = result.converged & verdict.converged(doubts, draws.batch, torch.as_tensor(result.converged).device)
    return replace(result, converged=converged, doubts=result.doubts + verdict.messages(doubts, draws.batch))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ViewedSamples(Samples):
    """``points`` and ``log_prob`` are as the user's function sees and gives them. The rest is the run's own result."""

    plain: Samples
    view: View

    @staticmethod
    @torch.no_grad()
    def of(plain: Samples, view: View) -> "ViewedSamples":
        log_jacobian = view.log_jacobian(plain.points)
        shown = {field.name: getattr(plain, field.name) for field in fields(plain)}
        shown |= {"points": view.show(plain.points), "manifold": view.manifold, "score": None}
        shown["log_prob"] = plain.log_prob if log_jacobian is None else plain.log_prob - log_jacobian
        return ViewedSamples(**shown, plain=plain, view=view)

    def scores(self) -> Tensor | None:
        return self.plain.scores()

    def mean(self, f: Function | None = None) -> Any:
        """As for any draws. Without ``f``, named parameters give a dict of estimates."""
        if f is not None:
            checks.function("f", f)
        elif isinstance(self.points, dict):
            return {name: self.mean(operator.itemgetter(name)) for name in self.points}
        return self.plain.mean(self.view.show if f is None else self.view.function(f))
