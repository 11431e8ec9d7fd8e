"""Draws of named or constrained parameters."""

import operator
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function
from torchgeowalk.sampling.results import Samples
from torchgeowalk.views import View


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
