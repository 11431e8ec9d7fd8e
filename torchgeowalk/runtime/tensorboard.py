"""Curves, histograms and settings for TensorBoard."""

import atexit
import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy
import torch
from torch import Tensor

from torchgeowalk.runtime.report import Report

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Writer: TypeAlias = "SummaryWriter | str | os.PathLike[str]"

#: This many reports are all written. Later ones are written while that takes less than ``SHARE`` of the run's time.
COMPLETE, SHARE = 100, 0.01
#: What the writer's own thread spends on an event, which our clock does not see.
SECONDS_PER_EVENT = 1e-4
#: Buffered reports are read from the device this often, or when there are ``BATCH`` of them.
SECONDS_PER_BATCH, BATCH = 5.0, 256
#: A histogram costs several events, so at least this many events, and stages, lie between two.
HISTOGRAM_EVENTS, HISTOGRAM_STAGES, BINS = 3, 15, 24

LAYOUT = {
    "Annealing": {
        "Objective": ["Multiline", ["objective/best", "objective/median"]],
        "Temperature and spread": ["Multiline", ["temperature", "objective/spread"]],
    },
    "Moves": {"Acceptance": ["Multiline", ["acceptance"]], "Step size": ["Multiline", ["step_size"]]},
}


class TensorBoardLog:
    """An observer that writes to a ``SummaryWriter``, or to a directory, with the stage as the global step.

    Reports wait on their device and are read in batches. The first hundred are all written, and after them as many
    as fit in a small share of the run's time. Flushing or closing this log or the writer, or leaving the interpreter,
    writes what is waiting, and always the latest report. The clock decides only what is logged, never what is run.
    """

    def __init__(self, writer: Writer, settings: dict[str, Any]) -> None:
        self.owns_writer = isinstance(writer, str | os.PathLike)
        if not self.owns_writer and not hasattr(writer, "all_writers"):
            raise TypeError(f"writer must be a torch.utils.tensorboard.SummaryWriter or a directory, got {writer!r}.")
        self.destination, self.settings = writer, settings
        self._writer: Any = None
        self._waiting: list[tuple[Report, float]] = []
        self._skipped: tuple[Callable[[], Report], float] | None = None
        self._kept = self._events = 0
        self._histogram_event = self._histogram_stage = 0
        self._cost = SECONDS_PER_EVENT
        self._next_report = self._next_batch = 0.0
        self._key = f"torchgeowalk-{id(self)}"

    def __call__(self, report: Report) -> None:
        self.offer(lambda: report)

    def offer(self, make: Callable[[], Report]) -> None:
        """For steps so cheap that a report should be made only if it is to be written, now or at the next flush."""
        if self._writer is None or self._key not in (self._writer.all_writers or ()):
            self._attach()
        now = time.time()
        if self._kept >= COMPLETE and now < self._next_report:
            self._skipped = make, now
            return
        self._waiting.append((report := make(), now))
        self._skipped, self._kept, self._next_report = None, self._kept + 1, now + self._cost / SHARE
        # The user cannot flush a writer of ours, so what needs no trip to a device does not wait.
        at_once = self.owns_writer and all(not isinstance(field, Tensor) or field.is_cpu for field in _fields(report))
        if at_once or now >= self._next_batch or len(self._waiting) >= BATCH:
            self._write()

    def flush(self) -> None:
        """Write everything that is waiting, down to the disk."""
        if self._skipped is not None:
            self._waiting.append((self._skipped[0](), self._skipped[1]))
            self._skipped = None
        if self._waiting:
            self._write()
        if self._writer is not None and self._writer.file_writer is not None:
            self._writer.file_writer.flush()

    def close(self) -> None:
        """Flush, and close the writer if it is ours. Another report opens the log again."""
        if self._writer is None:
            return
        self.flush()
        writer, self._writer = self._writer, None
        atexit.unregister(self.close)
        # A new dict, since the writer's own close may be looping over the old one.
        if writer.all_writers is not None:
            writer.all_writers = {key: other for key, other in writer.all_writers.items() if other is not self}
        if self.owns_writer:
            writer.close()

    def _attach(self) -> None:
        from torch.utils.tensorboard import SummaryWriter, summary

        if self._writer is None:
            self._writer = self.destination
            if isinstance(self.destination, str | os.PathLike):
                self._writer = SummaryWriter(os.fspath(self.destination), max_queue=BATCH)
            atexit.register(self.close)
        file = self._writer._get_file_writer()
        # SummaryWriter.flush and close call those methods on each of all_writers in turn: we go before the file.
        self._writer.all_writers = {self._key: self} | self._writer.all_writers
        if not self._kept:
            self._writer.add_custom_scalars(LAYOUT)
            # add_hparams would put these in a run of their own, apart from the curves.
            settings = {name: _hparam(value) for name, value in self.settings.items()}
            for part in summary.hparams(settings, {"objective/best": None}):
                file.add_summary(part)

    def _write(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        waiting, self._waiting = self._waiting, []
        rows = _read([_fields(report) for report, _ in waiting])
        start = time.time()  # after the wait for the device, which is the run's own work
        for (report, moment), row in zip(waiting, rows, strict=True):
            # One event for all the tags costs a fraction of one add_scalar for each.
            event = Event()
            scalars, population = _summarise(*row)
            for tag, value in (scalars | {"evaluations": report.evaluations}).items():
                event.summary.value.add(tag=tag, simple_value=value)
            if population.size > 1 and self._events >= self._histogram_event and report.stage >= self._histogram_stage:
                self._histogram_event = self._events + HISTOGRAM_EVENTS
                self._histogram_stage = report.stage + HISTOGRAM_STAGES
                event.summary.value.add(tag="population/objective", histo=_histogram(population))
            self._writer._get_file_writer().add_event(event, report.stage, moment)
            self._events += 1
        end = time.time()
        self._cost = SECONDS_PER_EVENT + min((end - start) / len(waiting), 2 * self._cost)
        self._next_batch = end + SECONDS_PER_BATCH


def _fields(report: Report) -> list[Tensor | float | None]:
    return [report.values, report.best, report.temperature, report.acceptance, report.step]


def _read(rows: list[list[Tensor | float | None]]) -> list[list[numpy.ndarray]]:
    """Every field as a flat array, with one transfer for each device and dtype."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for row in rows:
        for field in row:
            if isinstance(field, Tensor):
                kinds.setdefault((field.device, field.dtype), []).append(field.detach().reshape(-1))
    pieces = {}
    for kind, tensors in kinds.items():
        ends = numpy.cumsum([len(tensor) for tensor in tensors])
        pieces[kind] = iter(numpy.split(torch.cat(tensors).cpu().double().numpy(), ends))

    def array(field: Tensor | float | None) -> numpy.ndarray:
        if isinstance(field, Tensor):
            return next(pieces[field.device, field.dtype])
        return numpy.array([] if field is None else [field], dtype=float)

    return [[array(field) for field in row] for row in rows]


def _summarise(values: numpy.ndarray, best: numpy.ndarray, *rest: numpy.ndarray) -> tuple[dict[str, float], Any]:
    """The curves' finite values, and the population's, in order. The spread is the interquartile range."""
    scalars = {
        tag: field.sum() / field.size
        for tag, field in zip(("temperature", "acceptance", "step_size"), rest, strict=True)
        if field.size
    }
    population = numpy.sort(values[numpy.isfinite(values)])
    if n := population.size:
        scalars["objective/median"] = (population[n // 2] + population[(n - 1) // 2]) / 2
        scalars["objective/best"] = population[0]
    if n > 1:
        scalars["objective/spread"] = population[n - 1 - n // 4] - population[n // 4]
    if best.size:
        scalars["objective/best"] = best.min()
    return {tag: float(value) for tag, value in scalars.items() if math.isfinite(value)}, population


def _histogram(ordered: numpy.ndarray) -> dict[str, Any]:
    limits = numpy.linspace(ordered[0], ordered[-1], BINS + 1)[1:]
    counts = numpy.diff(numpy.searchsorted(ordered, limits, side="right"), prepend=0)
    moments = {"num": ordered.size, "sum": ordered.sum(), "sum_squares": ordered @ ordered}
    return moments | {"min": ordered[0], "max": ordered[-1], "bucket_limit": limits, "bucket": counts}


def _hparam(value: Any) -> float | str:
    """A number if a double holds it exactly, which a seed may not; otherwise plain text."""
    exact = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= 2**53
    return value if exact else str(value)
