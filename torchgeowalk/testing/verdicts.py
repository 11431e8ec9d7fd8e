"""How a check fails."""

import math

import torch
from torch import Tensor

#: In standard errors. A right answer strays further once in 2e6 comparisons, and a check makes about a hundred.
THRESHOLD = 5.0
LEAST_DRAWS = 100  # for a mean to be near Gaussian
_STATISTICS = 32  # compared at most, which bounds the rate of false alarms
_ROUNDING = 16  # times eps: all that a constant statistic may move


class Judge:
    """Raises errors about one subject. ``tolerance`` is the error that counts as rounding."""

    def __init__(self, subject: object, tolerance: float) -> None:
        self.subject, self.tolerance = subject, tolerance

    def require(self, name: str, holds: bool | Tensor, detail: str) -> None:
        if not holds:
            raise AssertionError(f"{self.subject} fails {name}: {detail}.")

    def small(self, name: str, error: float, tolerance: float | None = None) -> None:
        tolerance = tolerance or self.tolerance
        self.require(name, error <= tolerance, f"the error is {error:.2g}, and may be at most {tolerance:.2g}")

    def same_law(self, name: str, before: Tensor, after: Tensor) -> None:
        """Compare the first two moments of statistics ``(n, k)`` of independent walkers, before and after a move."""
        if before.shape[1] > _STATISTICS:
            chosen = torch.linspace(0, before.shape[1] - 1, _STATISTICS, device=before.device).long()
            before, after = before[:, chosen], after[:, chosen]
        center = before.mean(0)
        change = torch.cat([after - before, (after - center) ** 2 - (before - center) ** 2], -1)
        rounding = _ROUNDING * torch.finfo(before.dtype).eps * before.abs().max()
        score = float(((change.mean(0).abs() - rounding) / change.std(0).clamp_min(rounding)).max())
        score *= math.sqrt(len(change))
        self.require(name, score <= THRESHOLD, f"a moment of the points moved by {score:.3g} standard errors")
