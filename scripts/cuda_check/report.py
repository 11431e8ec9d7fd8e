"""The report, in Markdown."""

import collections
import json
from dataclasses import dataclass, field
from pathlib import Path

from cuda_check.jobs import Job
from cuda_check.recorder import EVENTS

OUTCOMES = ["passed", "failed", "skipped", "stopped", "not reached"]
#: Lines kept from the end of a program's output, and of a test's traceback.
TAIL = 30
#: Further failures in one file are only named.
TRACEBACKS = 3


@dataclass
class Report:
    path: Path
    machine: Job
    tests: list[Job]
    examples: list[Job]
    benchmarks: list[Job]
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        """Whether anything failed, or nothing passed. Running out of time is no failure."""
        jobs = [*self.tests, *self.examples, *self.benchmarks]
        passed = self.totals["passed"] > 0 or any(job.status == "passed" for job in jobs)
        return any(map(_broke, jobs)) or self.totals["failed"] > 0 or not passed

    @property
    def totals(self) -> collections.Counter[str]:
        return sum(map(_counts, self.tests), collections.Counter())

    @property
    def summary(self) -> str:
        lines = [f"- Tests, in the files that were opened: {_tally(self.totals)}."]
        for title, jobs in (("Test files", self.tests), ("Examples", self.examples), ("Benchmarks", self.benchmarks)):
            lines.append(f"- {title}: {_tally(collections.Counter(job.status for job in jobs))}.")
        return "\n".join([*(f"{note}\n" for note in self.notes), *lines])

    def write(self) -> None:
        parts = ["# torchgeowalk on CUDA", self.summary, '"Stopped" means that it was running when its time ran out.']
        parts += ["## Machine", _program(self.machine)]
        parts += ["## Benchmarks", *map(_program, self.benchmarks), "## Examples", *map(_program, self.examples)]
        rows = [["file", "status", "seconds", *OUTCOMES], ["---"] * (3 + len(OUTCOMES))]
        for job in self.tests:
            counts = _counts(job)
            rows.append([job.name, job.status, f"{job.seconds:.0f}", *(str(counts[name]) for name in OUTCOMES)])
        parts += ["## Tests", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
        parts += ["## Tests that failed or were stopped", *(part for job in self.tests for part in _troubles(job))]
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        partial.replace(self.path)


def _broke(job: Job) -> bool:
    return job.status.startswith(("failed", "crashed"))


def _tally(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def _tests(job: Job) -> dict[str, tuple[str, str]]:
    """Each test's last outcome, and its traceback. A line that a kill cut short has no newline, and is dropped."""
    path = job.folder / EVENTS
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {test: (outcome, detail) for test, outcome, detail in map(json.loads, lines)}


def _counts(job: Job) -> collections.Counter[str]:
    return collections.Counter(outcome for outcome, _ in _tests(job).values())


def _tail(text: str) -> str:
    return "\n".join(["```", *text.strip().splitlines()[-TAIL:], "```"])


def _program(job: Job) -> str:
    heading = f"**{job.name}**: {job.status}"
    return heading if job.status == "not reached" else f"{heading}, {job.seconds:.0f} s\n\n{_tail(job.output)}"


def _troubles(job: Job) -> list[str]:
    parts, failures = [], 0
    for test, (outcome, detail) in _tests(job).items():
        if outcome in ("failed", "stopped"):
            parts.append(f"`{test}`: {outcome}")
        if outcome == "failed" and (failures := failures + 1) <= TRACEBACKS:
            parts.append(_tail(detail))
    if _broke(job) and (not failures or job.status != "failed"):
        parts.append(_program(job))
    return parts
