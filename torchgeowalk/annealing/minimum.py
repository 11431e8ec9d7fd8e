"""What ``gw.anneal`` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class History(NamedTuple):
    """One entry for each stage: its temperature, the best value so far, and the evaluations so far."""

    temperature: Tensor
    best: Tensor
    evaluations: Tensor


class LocalMinimum(NamedTuple):
    point: Tensor
    value: Tensor
    #: How many independent islands ended at this value.
    islands: int


@dataclass(frozen=True, repr=False)
class Minimum:
    """The best point found, and the evidence for it.

    For a batch, ``point``, ``value``, ``converged``, ``agreeing`` and the history's curves lead with the problems,
    ``evaluations`` counts those of one problem, and there are no runners-up.
    """

    point: Tensor
    #: The objective at ``point``. For a noisy objective, a mean of fresh evaluations, whose error is ``stderr``.
    value: Tensor
    stderr: float
    converged: Any
    #: Why the run ended: "agreement", "schedule", "stop_below", "max_evaluations", "max_seconds", "stalled", "flat",
    #: "unbounded", "interrupted" or "error".
    reason: str
    evaluations: int
    #: How many independent islands ended at ``value``, and how many ended at all.
    agreeing: Any
    islands: int
    #: The next best minima, lowest first. Minima of equal value, as a symmetry makes them, count as one.
    runners_up: tuple[LocalMinimum, ...]
    history: History

    def __repr__(self) -> str:
        if self.value.ndim:
            return (
                f"Minimum({len(self.value)} problems, {int(torch.as_tensor(self.converged).sum())} converged, "
                f"reason={self.reason!r}, evaluations={self.evaluations:,} each)"
            )
        error = f" ± {self.stderr:.2g}" if self.stderr else ""
        return (
            f"Minimum(value={self.value.item():.10g}{error}, converged={self.converged}, reason={self.reason!r}, "
            f"evaluations={self.evaluations:,}, {self.agreeing} of {self.islands} islands agree)"
        )
