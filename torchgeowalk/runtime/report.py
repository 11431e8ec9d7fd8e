"""What the engine tells its observers after each stage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Report:
    """Tensors are left on their device, so that an observer chooses when to pay for reading them."""

    stage: int
    phase: str
    evaluations: int
    temperature: Tensor | float
    #: Each walker's objective, or its -log_prob, in any shape. Walkers with no value hold ``inf``.
    values: Tensor | None = None
    #: The lowest value of the run so far.
    best: Tensor | None = None
    acceptance: Tensor | None = None
    step: Tensor | None = None
    #: Further curves, by their tags.
    extras: Mapping[str, Tensor | float] = field(default_factory=dict)


class Observer(Protocol):
    def __call__(self, report: Report) -> None: ...

    def close(self) -> None: ...
