"""What ``gw.anneal`` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class History(NamedTuple):
    """One entry for each stage of a run, along the last axis.

    Attributes:
        temperature: Of the solver that ran the stage, in the objective's units.
        best: The lowest value so far.
        evaluations: How many there have been so far.
    """

    temperature: Tensor
    best: Tensor
    evaluations: Tensor


class LocalMinimum(NamedTuple):
    """A minimum other than the best.

    Attributes:
        point: Where it is.
        value: The objective there. In a batch it is ``inf`` for a problem that has no more minima.
        islands: How many independent islands ended at this value.
    """

    point: Any
    value: Tensor
    islands: Any


@dataclass(frozen=True, repr=False)
class Minimum:
    """The best point found, and the evidence for it.

    For a batch, every tensor leads with the problems, and so do ``converged``, ``agreeing`` and a ``stderr`` that is
    not 0. ``evaluations`` and ``islands`` count those of one problem.

    Attributes:
        point: The best point, inside the region. For named parameters, a dict.
        value: The objective there. For a noisy objective, a mean of fresh evaluations.
        stderr: The standard error of that mean, or 0 without noise.
        converged: Whether the result can be trusted.
        reason: Why the run ended: ``"agreement"``, ``"schedule"``, ``"stop_below"``, ``"max_evaluations"``,
            ``"max_seconds"``, ``"stalled"``, ``"flat"``, ``"unbounded"``, ``"interrupted"`` or ``"error"``.
        evaluations: Points at which the objective was called, with or without a gradient.
        agreeing: How many independent islands ended at ``value``.
        islands: How many ended at all.
        runners_up: The next best minima, lowest first. Minima of equal value, as a symmetry makes them, count as one.
        history: The course of the run.
        coordinates: For named or constrained parameters, the point as the run held it, from which another goes on.
    """

    point: Any
    value: Tensor
    stderr: Any
    converged: Any
    reason: str
    evaluations: int
    agreeing: Any
    islands: int
    runners_up: tuple[LocalMinimum, ...]
    history: History
    coordinates: Tensor | None = None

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
