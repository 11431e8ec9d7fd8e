"""What every benchmark shares: its options, a clock, and the rows that it prints."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


@dataclass(frozen=True)
class Options:
    #: Tiny sizes, to check that the benchmark runs. The figures then mean nothing.
    quick: bool = False
    #: Run only the rows whose names contain this.
    only: str = ""
    device: str = "cpu"
    #: Whether other libraries run beside ours. If not, none of them is imported.
    peers: bool = True

    @property
    def cpu_peers(self) -> bool:
        """Whether to run the peers that have only a CPU. They are no measure of a card."""
        return self.peers and self.device == "cpu"

    def default_device(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, new tensors are on the device. Setting a default slows every torch call a little."""
        return contextlib.nullcontext() if self.device == "cpu" else torch.device(self.device)

    def wants(self, name: str) -> bool:
        return self.only.lower() in name.lower()


@dataclass(frozen=True)
class Row:
    """One comparison. Each module's ``run(options)`` yields these."""

    name: str
    unit: str
    ours: float
    peers: dict[str, float]
    #: The least acceptable ``ratio``.
    target: float | None = None
    lower_is_better: bool = False
    #: Whether our answer matched the known one. A peer whose answer is wrong says so in its name.
    correct: bool = True
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times better we are than the best peer."""
        if not self.peers:
            return None
        return min(self.peers.values()) / self.ours if self.lower_is_better else self.ours / max(self.peers.values())

    def __str__(self) -> str:
        peers = ", ".join(f"{name} {value:,.4g}" for name, value in self.peers.items())
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        if self.ratio is not None and self.target is not None:
            ratio += f" (target {self.target:g}x: {'met' if self.ratio >= self.target else 'MISSED'})"
        answer = "" if self.correct else "WRONG ANSWER"
        cells = [f"{self.name}: {self.ours:,.4g} {self.unit}", peers, ratio, answer, self.note]
        return " | ".join(cell for cell in cells if cell)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(function: Callable[[], Result]) -> tuple[float, Result]:
    """Seconds until the function has returned and the card has finished its work, and the result."""
    _synchronize()
    start = time.perf_counter()
    result = function()
    _synchronize()
    return time.perf_counter() - start, result


def fastest(function: Callable[[], object], repeats: int = 3) -> float:
    """The least time of several calls, after one that is not timed."""
    function()
    return min(timed(function)[0] for _ in range(repeats))
