"""Processes with hard time limits, several at once."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

POLL = 0.1  # seconds
#: A process needs about so many seconds to import torch and open the card, so none starts with less.
STARTUP = 8


@dataclass
class Job:
    name: str
    command: list[str]
    #: Its working directory, which holds its output.
    folder: Path
    status: str = "not reached"
    seconds: float = 0.0

    @property
    def output(self) -> str:
        log = self.folder / "log"
        return log.read_text(errors="replace") if log.exists() else ""


class _Process:
    def __init__(self, job: Job, environment: dict[str, str], limit: float) -> None:
        job.folder.mkdir(parents=True)
        with open(job.folder / "log", "w") as log:
            self.child = subprocess.Popen(
                job.command,
                cwd=job.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        job.status = "stopped"
        self.job, self.start, self.limit = job, time.monotonic(), limit

    @property
    def is_over(self) -> bool:
        return self.child.poll() is not None or time.monotonic() > self.start + self.limit

    def end(self) -> None:
        """Note how it ended, and kill whatever is left of it. A process that hangs in the driver is not waited for."""
        if (code := self.child.poll()) is not None:
            self.job.status = "passed" if code == 0 else "failed" if code > 0 else f"crashed (signal {-code})"
        self.job.seconds = time.monotonic() - self.start
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)


def run(
    jobs: list[Job], slots: int, deadline: float, least: float, environment: dict[str, str], ended: Callable[[], None]
) -> None:
    """Run the jobs in order, and call ``ended`` after each.

    A job gets twice its share of the time that is left, since most need less, and ``least`` seconds if that is more.
    """
    waiting, running = list(jobs), list[_Process]()
    try:
        while running or (waiting and deadline - time.monotonic() > STARTUP):
            while waiting and len(running) < slots and (left := deadline - time.monotonic()) > STARTUP:
                limit = min(left, max(least, 2 * left * slots / len(waiting)))
                running.append(_Process(waiting.pop(0), environment, limit))
            time.sleep(POLL)
            for process in [process for process in running if process.is_over]:
                running.remove(process)
                process.end()
                ended()
    finally:
        for process in running:
            process.end()
