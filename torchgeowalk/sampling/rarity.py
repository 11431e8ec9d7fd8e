"""When the scatter of the islands is no guide to a mean's error: the statistic rests on a few draws, or on none."""

import math

import torch
from torch import Tensor

from torchgeowalk import verdict
from torchgeowalk.gradients.trace import JUMPING, KINKED, TO_PYTHON

_HANDFUL = 10  # independent draws; the scatter of so few is too often far below the true error
_RARE = 0.02  # a larger share of the draws is no rare event, however short the run
_UNSEEN = 1.5  # events added in quadrature, so that two standard errors about none give the rule of three
_ROUNDING = 16  # units in the last place
#: Operations that can be constant over all the draws, and not elsewhere.
_FLAT = {
    *JUMPING,
    *KINKED - {"abs", "absolute"},
    *TO_PYTHON,
    *("gt", "ge", "lt", "le", "eq", "ne", "greater", "greater_equal", "less", "less_equal", "isclose"),
    *("int", "long", "bool", "argmax", "argmin", "bucketize", "searchsorted"),
    *("exp", "sigmoid", "tanh", "softplus", "softmax", "erf", "erfc", "special_ndtr"),
}

_NOT_FINITE = "The mean is NaN or infinite, as f is at some of the draws. Check where f is defined."
_FEW = (
    "The mean rests on a handful of draws, or on an event that was never or always seen, so its error bar cannot be "
    "trusted. Pass a larger ess, or have f return bools, or measure the event as a region with gw.log_normalizer."
)


class Rarity:
    """Tallies how far the values ``(problems, walkers, draws, ...)`` of a statistic stray from a typical one.

    That is taken from ``first``, its values ``(problems, n, ...)`` at a few draws.
    """

    def __init__(self, first: Tensor) -> None:
        self.is_bool, self.count = first.dtype == torch.bool, 0
        self.rounding = _ROUNDING * torch.finfo(first.dtype).eps if first.dtype.to_real().is_floating_point else 0
        self.typical = first.detach()[:, 0] if first.is_complex() else first.detach().double().median(1).values
        self.total = self.square = self.largest = torch.zeros_like(self.typical, dtype=torch.float64)
        self.binary = torch.ones_like(self.total, dtype=torch.bool)

    def add(self, values: Tensor) -> None:
        values = values.detach().flatten(1, 2)
        distance = (values.to(self.typical.dtype) - self.typical.unsqueeze(1)).abs().double()
        self.count += values.shape[1]
        self.total, self.square = self.total + distance.sum(1), self.square + distance.square().sum(1)
        self.largest = self.largest.maximum(distance.amax(1))
        self.binary = self.binary & ((values == 0) | (values == 1)).all(1)

    def judge(
        self, mean: Tensor, stderr: Tensor, ess: Tensor, operations: set[str]
    ) -> tuple[Tensor, list[verdict.Doubt]]:
        """An honest standard error ``(problems, ...)``, and doubts where there can be none.

        ``ess`` is ``(problems,)``, and ``operations`` are the names of those that computed the statistic.
        """
        ess = ess.to(stderr).view(-1, *[1] * (stderr.ndim - 1))
        constant = self.largest == 0
        # The share of the draws that carry the variance. For an event, it is the event's frequency.
        share = torch.where(constant, 0, self.total.square() / (self.square * self.count))
        varies = self.largest > self.rounding * self.typical.abs()
        rare = (share * ess < _HANDFUL) & (share < _RARE) & torch.where(constant, bool(operations & _FLAT), varies)
        # The size of an event is known if it is 1. Of any other, the draws say too little.
        event = self.binary & (~constant | self.is_bool)
        floor = (share * ess + _UNSEEN**2).sqrt() / ess
        stderr = torch.where(event & (rare | constant), stderr.maximum(floor), stderr)
        finite, unsure = mean.isfinite(), rare & ~event
        stderr = torch.where(finite & ~(unsure & constant), stderr, math.inf)
        problems = len(mean)
        return stderr, verdict.doubts(
            (~finite.reshape(problems, -1).all(1), _NOT_FINITE), ((finite & unsure).reshape(problems, -1).any(1), _FEW)
        )
