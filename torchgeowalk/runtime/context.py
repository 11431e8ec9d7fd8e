"""What an algorithm may ask of its run."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.compiler import Compiler
from torchgeowalk.runtime.ranks import Ranks
from torchgeowalk.runtime.report import Observer, Report


class Stop(Exception):
    """The run must end now. It passes through the algorithm, to the driver."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Context:
    """Random numbers, the compiler, the count of evaluations, and a way to report."""

    def __init__(
        self,
        random: Randomness,
        *,
        compile: bool | str = "auto",
        budget: float = math.inf,
        max_seconds: float | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.random = random
        self.compiler = Compiler(compile, graphs=random.device.type == "cuda")
        self.ranks = ranks or Ranks(None)
        self.budget = budget
        #: Whether the user has set a budget or a time, which then replaces an algorithm's own patience.
        self.limited = budget < math.inf or max_seconds is not None
        #: Points at which the function was evaluated, for one problem. With no function, points that were proposed.
        self.evaluations = 0
        self.stages = 0
        self.observers: list[Observer] = []
        self._deadline = math.inf if max_seconds is None else time.monotonic() + max_seconds

    @property
    def remaining(self) -> float:
        return self.budget - self.evaluations

    def count(self, evaluations: int) -> None:
        """Call this before evaluating. It raises ``Stop`` if the budget does not allow that, or the time is up."""
        if evaluations > self.remaining:
            raise Stop("max_evaluations")
        if time.monotonic() > self._deadline:
            raise Stop("max_seconds")
        self.evaluations += evaluations

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For work that never calls the user's function, and so is neither counted nor reported."""
        before = self.evaluations, self.stages, self.observers, self.budget
        self.observers = []
        self.budget = math.inf
        try:
            yield
        finally:
            self.evaluations, self.stages, self.observers, self.budget = before

    @contextlib.contextmanager
    def no_deadline(self) -> Iterator[None]:
        """For the little work that turns a stopped run into a result."""
        deadline = self._deadline
        self._deadline = math.inf
        try:
            yield
        finally:
            self._deadline = deadline

    def report(self, phase: str, temperature: Tensor | float, **fields: Any) -> None:
        """End a stage, and tell the observers. ``fields`` are those of ``Report``."""
        for observer in self.observers:
            observer(Report(self.stages, phase, self.evaluations, temperature, **fields))
        self.stages += 1
