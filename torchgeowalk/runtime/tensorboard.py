"""Curves, histograms and settings for TensorBoard, through ``SummaryWriter``'s public calls alone."""

import atexit
import math
import os
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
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
SECONDS_PER_POINT = 1e-4  # what the writer's own thread spends on a point, which our clock does not see
LONGEST_GAP = 5.0  # seconds between reports, even if reading them waits long for a busy device
MOST_SKIPPED = 4096  # values that may wait on their device
SPIKE = 5.0  # median absolute deviations above the median: 3.4 standard deviations of a Gaussian
SPIKE_SHARE = 0.1  # of the skipped values; more than that are no spikes, but a change of level
#: A histogram costs several reports, so at least this many reports, and stages, lie between two.
HISTOGRAM_REPORTS, HISTOGRAM_STAGES, BINS = 3, 15, 24
PATIENCE = 20.0  # seconds. A writer whose thread has died blocks for ever once its queue is full
QUEUE = 1024  # points that a writer of ours holds before it blocks
LARGEST_EXACT = 2**53  # among the integers that a double holds

LAYOUT = {
    "Annealing": {
        "Objective": ["Multiline", ["objective/best", "objective/median"]],
        "Temperature and spread": ["Multiline", ["temperature", "objective/spread"]],
    },
    "Moves": {"Acceptance": ["Multiline", ["acceptance"]], "Step size": ["Multiline", ["step_size", "step_length"]]},
}

#: A tag, a value, a stage and a time.
Point: TypeAlias = tuple[str, float, int, float]


class TensorBoardLog:
    """An observer that writes to a ``SummaryWriter``, or to a directory, with the stage as the global step.

    The first hundred reports are all written, and after them as many as fit in a small share of the run's time. Of
    those in between, the spikes are written. Closing this log, or leaving the interpreter, writes the latest report.
    The clock decides only what is logged, never what is run. If writing fails, the log warns once and stops.
    """

    def __init__(self, writer: Writer, settings: dict[str, Any]) -> None:
        self.owns_writer = isinstance(writer, str | os.PathLike)
        if isinstance(writer, str | os.PathLike):
            _require_writable(os.fspath(writer))
        elif not all(hasattr(writer, name) for name in ("add_scalar", "add_histogram", "add_text", "flush")):
            raise TypeError(
                f"writer must be a SummaryWriter, of torch or tensorboardX, or a directory, got {writer!r}."
            )
        self.destination, self.settings = writer, settings
        self._writer: Any = None
        self._open = self._failed = False
        self._latest: Callable[[], Report] | None = None
        self._skipped: list[tuple[int, float, Mapping[str, Tensor]]] = []
        self._written = self._histogram_report = self._histogram_stage = 0
        self._next_time = 0.0

    def __call__(self, report: Report) -> None:
        if self.due():
            self.write(lambda: report)
            return
        fields = {"objective/best": report.best, "objective/median": report.values}
        watched = {tag: field for tag, field in fields.items() if field is not None and field.numel() == 1}
        self.skip(report.stage, lambda: report, watched)

    def due(self) -> bool:
        """Whether the next report is to be written."""
        if self._failed:
            return False
        return self._written < COMPLETE or len(self._skipped) >= MOST_SKIPPED or time.time() >= self._next_time

    def skip(self, stage: int, make: Callable[[], Report], watched: Mapping[str, Tensor]) -> None:
        """Pass over a report, unless it proves to be the last, or one of its ``watched`` values a spike."""
        if not self._failed:
            self._hold_open()
            self._latest = make
            self._skipped.append((stage, time.time(), watched))

    def write(self, make: Callable[[], Report]) -> None:
        """Make a report and write it, after the spikes that came before it."""
        if self._failed:
            return
        start = time.time()
        self._hold_open()
        report, skipped = make(), self._skipped
        self._latest, self._skipped = None, []
        scalars, population = _summarise(report)
        points = [point for point in _spikes(skipped) if point[2] != report.stage]
        points += [(tag, value, report.stage, start) for tag, value in scalars.items()]
        first = self._written == 0
        histogram = self._written >= self._histogram_report and report.stage >= self._histogram_stage

        def send() -> None:
            writer = self._opened(first, report.stage, scalars)
            for tag, value, stage, moment in points:
                writer.add_scalar(tag, value, stage, walltime=moment)
            if histogram and population.size > 1:
                writer.add_histogram("population/objective", population, report.stage, bins=_bins(population))

        self._guarded(send)
        if histogram and population.size > 1:
            self._histogram_report = self._written + HISTOGRAM_REPORTS
            self._histogram_stage = report.stage + HISTOGRAM_STAGES
        self._written += 1
        end = time.time()
        self._next_time = end + min((end - start + SECONDS_PER_POINT * len(points)) / SHARE, LONGEST_GAP)

    def flush(self) -> None:
        """Write everything that is waiting, down to the disk."""
        if self._latest is not None:
            self.write(self._latest)
        if self._writer is not None:
            self._guarded(self._writer.flush)

    def close(self) -> None:
        """Flush, and close the writer if it is ours. Another report opens the log again."""
        self.flush()
        if self.owns_writer and self._writer is not None:
            self._guarded(self._writer.close)
        self._writer, self._open = None, False
        atexit.unregister(self._close_at_exit)

    def _hold_open(self) -> None:
        if not self._open:
            self._open = True
            atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        # Writing to a closed writer opens it again, which would bring back a folder that its user has removed.
        folder = getattr(self._writer, "log_dir", None) or getattr(self._writer, "logdir", None)
        if folder is None or _is_remote(os.fspath(folder)) or os.path.isdir(folder):
            self.close()

    def _opened(self, first: bool, stage: int, scalars: dict[str, float]) -> Any:
        """The writer. A run has one layout and one row of hparams, so in the user's own run those are left to them."""
        settings = {name: _hparam(value) for name, value in self.settings.items()} if first else {}
        if self._writer is None and isinstance(self.destination, str | os.PathLike):
            from torch.utils.tensorboard import SummaryWriter

            folder = os.fspath(self.destination)
            if first:  # add_hparams starts a file, and TensorBoard follows only a folder's newest one
                with SummaryWriter(folder) as writer:
                    writer.add_custom_scalars(LAYOUT)
                    metrics = {tag: value for tag, value in scalars.items() if tag == "objective/best"}
                    writer.add_hparams(settings, metrics, run_name=".", global_step=stage)
            self._writer = SummaryWriter(folder, max_queue=QUEUE)
        elif self._writer is None:
            self._writer = self.destination
        if first:
            self._writer.add_text("torchgeowalk", "\n".join(f"    {name}: {value}" for name, value in settings.items()))
        return self._writer

    def _guarded(self, action: Callable[[], object]) -> None:
        """A log must neither end a run nor hang it. So we wait for its calls from another thread, but not for ever."""
        if self._failed:
            return
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                action()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=attempt, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is shutting down
            attempt()
        else:
            thread.join(PATIENCE)
        if errors or thread.is_alive():
            self._failed, self._latest, self._skipped = True, None, []
            reason = repr(errors[0]) if errors else f"the writer did not answer in {PATIENCE:g} s"
            warnings.warn(f"The run goes on without its TensorBoard log: {reason}. Is the disk full?", stacklevel=2)


def _is_remote(folder: str) -> bool:
    return "://" in folder


def _require_writable(folder: str) -> None:
    if _is_remote(folder):
        return
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"writer={folder!r} cannot be written to: {error}. Choose another directory.") from error


def _read(fields: list[Tensor | float | None]) -> list[numpy.ndarray]:
    """Every field as a flat array, with one transfer for each device and dtype."""
    arrays = [numpy.array([] if field is None or isinstance(field, Tensor) else [field], float) for field in fields]
    kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, field in enumerate(fields):
        if isinstance(field, Tensor):
            kinds[field.device, field.dtype][index] = field.detach().reshape(-1)
    for tensors in kinds.values():
        ends = numpy.cumsum([len(tensor) for tensor in tensors.values()])
        joined = torch.cat(list(tensors.values())).cpu().double().numpy()
        for index, array in zip(tensors, numpy.split(joined, ends[:-1]), strict=True):
            arrays[index] = array
    return arrays


def _summarise(report: Report) -> tuple[dict[str, float], numpy.ndarray]:
    """The curves' finite values, and the population's, in order. The spread is the interquartile range."""
    means = {"temperature": report.temperature, "acceptance": report.acceptance, "step_size": report.step}
    means |= {"evaluations": report.evaluations, **report.extras}
    values, best, *rest = _read([report.values, report.best, *means.values()])
    scalars = {tag: field.sum() / field.size for tag, field in zip(means, rest, strict=True) if field.size}
    population = numpy.sort(values[numpy.isfinite(values)])
    if n := population.size:
        scalars["objective/median"] = (population[n // 2] + population[(n - 1) // 2]) / 2
        scalars["objective/best"] = population[0]
    if n > 1:
        scalars["objective/spread"] = population[n - 1 - n // 4] - population[n // 4]
    if best.size:
        scalars["objective/best"] = best.min()
    return {tag: float(value) for tag, value in scalars.items() if math.isfinite(value)}, population


def _spikes(skipped: list[tuple[int, float, Mapping[str, Tensor]]]) -> list[Point]:
    """For each tag, the values that stand far above the others. Among too few to tell, the highest."""
    points: list[Point] = []
    for tag in dict.fromkeys(tag for _, _, watched in skipped for tag in watched):
        rows = [(stage, moment, watched[tag]) for stage, moment, watched in skipped if tag in watched]
        first = rows[0][2]
        joined = torch.stack(
            [x if x.device == first.device and not x.ndim else x.to(first).squeeze() for *_, x in rows]
        )
        values = joined.detach().cpu().double().nan_to_num(-math.inf, -math.inf, -math.inf)
        if not (finite := values[values > -math.inf]).numel():
            continue
        threshold = finite.median() + SPIKE * (finite - finite.median()).abs().median()
        highest = values.topk(math.ceil(SPIKE_SHARE * len(finite)))
        for index in sorted(
            (highest.indices if len(finite) <= 4 else highest.indices[highest.values > threshold]).tolist()
        ):
            points.append((tag, float(values[index]), rows[index][0], rows[index][1]))
    return points


def _bins(ordered: numpy.ndarray) -> Any:
    """Edges that stay distinct when a population has shrunk to the last digits of one value."""
    width = max(ordered[-1] - ordered[0], 2 * BINS * numpy.spacing(abs(ordered).max()), numpy.finfo(float).tiny ** 0.5)
    return numpy.linspace(ordered[0], max(ordered[0] + width, ordered[-1]), BINS + 1)


def _hparam(value: Any) -> float | str:
    """A number if a double holds it exactly, which a seed may not; otherwise plain text."""
    exact = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= LARGEST_EXACT
    return value if exact else str(value)
