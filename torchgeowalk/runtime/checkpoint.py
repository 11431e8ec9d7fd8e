"""The file from which a killed run resumes bit for bit. It holds only containers, tensors, numbers and strings."""

import contextlib
import os
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch

from torchgeowalk.runtime.fingerprint import Fingerprint
from torchgeowalk.runtime.migration import Upgrade, migrate

FORMAT = "torchgeowalk checkpoint"
VERSION = 3
WRITE_INTERVAL = 3.0  # seconds between writes, at least: little is lost, and a short run writes twice
WRITE_SHARE = 0.015  # the most of a run's time that writing may take
SNAPSHOT_SHARE = 0.005  # and that noting the state between writes may take


class Checkpoint:
    """Holds the file against other runs, from opening to ``close``."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}.")
        self.path = Path(path)
        self.lock = filelock.FileLock(f"{path}.lock", blocking=False)
        self.unsaved = False
        self.warned = False
        self.next_snapshot = 0.0
        self.next_write = time.monotonic() + WRITE_INTERVAL
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except filelock.Timeout:
            raise ValueError(
                f"checkpoint={str(path)!r} is in use by another run. Wait for that to end, or give another path."
            ) from None
        except OSError as error:
            if not self.path.exists():  # if it does, it can still be read, and writing will warn
                raise self._unwritable(error) from error

    def read(self) -> dict[str, Any] | None:
        """The contents, or ``None`` if there is no file yet."""
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.testzip() is not None:  # torch.load does not verify checksums
                    raise ValueError("a checksum is wrong")
            saved = torch.load(self.path, weights_only=True, map_location="cpu")
            if saved["format"] != FORMAT:
                raise ValueError("it has another format")
        except Exception as error:
            raise self._refusal("is damaged, or is not a checkpoint") from error
        if saved["version"] > VERSION:
            raise ValueError(f"checkpoint={str(self.path)!r} has version {saved['version']}. Upgrade torchgeowalk.")
        return saved

    def begin(
        self, saved: dict[str, Any] | None, seed: int, settings: dict[str, str], problem: Fingerprint, upgrade: Upgrade
    ) -> None:
        """Go on from what ``read`` gave, if that is from the same problem."""
        self.header = {"format": FORMAT, "version": VERSION, "seed": seed, "settings": settings}
        self.problem = problem
        self.phases: dict[str, Any] = {}
        if saved is None:
            try:
                self._write()  # a path that cannot be written fails now, not after hours
            except (OSError, RuntimeError) as error:
                raise self._unwritable(error) from error
            return
        for name, old in saved["settings"].items():
            if old != settings.get(name):
                raise self._refusal(f"is from another problem: its {name} was {old}, not {settings.get(name)}")
        if saved["version"] < VERSION:
            saved = migrate(saved, upgrade)
        if difference := problem.difference(saved["fingerprint"]):
            raise self._refusal(f"is from another problem: its {difference} is not the same")
        problem.load_state_dict(saved["fingerprint"])
        self.phases = saved["phases"]

    def offer(self, name: str, snapshot: Callable[[], dict[str, Any]], always: bool) -> None:
        """Between the steps of a phase. Offers that come too fast are passed over, unless ``always``."""
        start = time.monotonic()
        if not always and start < self.next_snapshot:
            return
        self.phases[name] = snapshot()
        self.unsaved = True
        now = time.monotonic()
        self.next_snapshot = now + (now - start) / SNAPSHOT_SHARE
        if now > self.next_write:
            self._write_or_warn()

    def close(self) -> None:
        try:
            if self.unsaved:
                self._write_or_warn()
        finally:
            self.lock.release()

    def _write(self) -> None:
        partial = self.path.with_name(self.path.name + ".partial")
        try:
            with open(partial, "wb") as file:
                torch.save({**self.header, "fingerprint": self.problem.state_dict(), "phases": self.phases}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        self.unsaved = False

    def _write_or_warn(self) -> None:
        start = time.monotonic()
        try:
            self._write()
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
            if not self.warned:
                message = f"checkpoint={str(self.path)!r} could not be written ({error}). The run goes on, and retries."
                warnings.warn(message, stacklevel=2)
            self.warned = True
        now = time.monotonic()
        self.next_write = now + max(WRITE_INTERVAL, (now - start) / WRITE_SHARE)

    def _unwritable(self, error: Exception) -> OSError:
        return OSError(f"checkpoint={str(self.path)!r} cannot be written ({error}). Give another path, or make room.")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"checkpoint={str(self.path)!r} {reason}. It has been left as it is; give another path, or delete it."
        )
