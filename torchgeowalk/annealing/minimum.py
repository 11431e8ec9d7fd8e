"""What ``gw.anneal`` returns."""

from dataclasses import dataclass
from typing import NamedTuple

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
    """The best point found, and the evidence for it."""

    point: Tensor
    #: The objective at ``point``. For a noisy objective, a mean of fresh evaluations, whose error is ``stderr``.
    value: Tensor
    stderr: float
    converged: bool
    #: Why the run ended: "agreement", "schedule", "stop_below", "max_evaluations", "max_seconds", "stalled", "flat",
    #: "unbounded", "interrupted" or "error".
    reason: str
    evaluations: int
    #: How many independent islands ended at ``value``, and how many ended at all.
    agreeing: int
    islands: int
    #: The next best minima, lowest first. Minima of equal value, as a symmetry makes them, count as one.
    runners_up: tuple[LocalMinimum, ...]
    history: History

    def __repr__(self) -> str:
        error = f" ± {self.stderr:.2g}" if self.stderr else ""
        return (
            f"Minimum(value={float(self.value):.10g}{error}, converged={self.converged}, reason={self.reason!r}, "
            f"evaluations={self.evaluations:,}, {self.agreeing} of {self.islands} islands agree)"
        )
