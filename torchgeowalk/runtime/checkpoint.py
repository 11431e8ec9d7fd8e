"""A journal on disk, from which a killed run resumes bit for bit."""

import contextlib
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.engine import Engine
from torchgeowalk.engine.journal import Journal, Value
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.records import decode, encode
from torchgeowalk.target import Target

FORMAT, VERSION = "torchgeowalk checkpoint", 2
#: Seconds between writes, at least, and the most of a run's time that they may take.
INTERVAL, SHARE = 3.0, 0.015


def read(path: Any) -> dict[str, Any] | None:
    """The checkpoint's contents, or ``None`` if there is no file yet."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, got {path!r}.")
    if not os.path.exists(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load does not verify checksums
                raise ValueError("a checksum is wrong")
        saved = torch.load(path, weights_only=True, map_location="cpu")
        if saved["format"] != FORMAT:
            raise ValueError("it has another format")
    except Exception as error:
        raise _refusal(path, "is damaged, or is not a checkpoint") from error
    if saved["version"] > VERSION:
        raise ValueError(f"checkpoint={str(path)!r} has format version {saved['version']}. Upgrade torchgeowalk.")
    return saved


def _refusal(path: Any, reason: str) -> ValueError:
    return ValueError(f"checkpoint={str(path)!r} {reason}. It has been left as it is; give another path, or delete it.")


class Checkpoint(Journal):
    def __init__(
        self,
        path: Any,
        saved: dict[str, Any] | None,
        settings: dict[str, str],
        engine: Engine,
        target: Target,
        shared: dict[str, Any],
    ) -> None:
        self.path, self.engine, self.target = Path(path), engine, target
        named = {"manifold": target.manifold, "region": target.region, "function": target.function}
        self.shared = {
            **named,
            "parametrization": target.manifold.parametrization(),
            "engine": engine,
            "random": engine.random,
            **shared,
        }
        fresh = {"format": FORMAT, "version": VERSION, "seed": engine.random.seed, "settings": settings}
        self.contents: dict[str, Any] = saved or {**fresh, "witness": None, "records": {}}
        self.records, self.prefix = self.contents["records"], ""
        self.unsaved, self.next_mark, self.next_write = False, 0.0, time.monotonic() + INTERVAL
        if saved is None:
            self._write()  # a path that cannot be written fails now, not after hours
        else:
            self._verify(settings)

    def _verify(self, settings: dict[str, str]) -> None:
        for name, value in settings.items():
            if (old := self.contents["settings"].get(name)) != value:
                raise _refusal(self.path, f"is from another problem: its {name} was {old}, not {value}")
        if self.contents["witness"] is not None:
            x, *before = (part.to(self.target.beta.device) for part in self.contents["witness"])
            inside, values, again = self._examine(x)
            rounding = 1e3 * torch.finfo(self.target.beta.dtype).eps * values.abs().mean()
            noise = 3 * ((values - again).abs().mean() + (before[1] - before[2]).abs().mean())
            if (inside != before[0]).float().mean() > 0.01 or (values - before[1]).abs().mean() > rounding + noise:
                raise _refusal(
                    self.path, f"is from another problem: its walkers give another region or {self.target.name}"
                )

    def _examine(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Membership at and around the points, and twice their values, which differ if the function is noisy."""
        target, manifold = self.target, self.target.manifold
        random = Randomness(0, target.beta.dtype, torch.device("cpu"))
        starts = x.repeat_interleave(32, 2)
        steps = random.normal(*starts.shape[:3], manifold.noise_size) * 10 ** -(
            4 * random.uniform(*starts.shape[:3], 1)
        )
        inside = target.inside(manifold.walk(starts, steps.to(x.device))[0])
        region, values = target.region, [target.inside(x).to(target.beta.dtype)] * 2
        if target.function is not None and values[0].all():
            values = [target.values(x).nan_to_num(0, 0, 0) for _ in range(2)]
        if region is not None and region.has_levels:
            values = [part + region.levels(x).mean(-1) for part in values]
        return inside, values[0], values[1]

    def witness(self, x: Tensor) -> None:
        if self.contents["witness"] is None and not self.engine.out_of_time:
            x = x.flatten(1, 2)
            x = x[:, None, :: max(1, x.shape[1] // 16)][:, :, :16].clone()
            self.contents["witness"] = [x, *self._examine(x)]

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self.prefix = self.prefix, f"{self.prefix}{name}/"
        try:
            yield
        finally:
            self.prefix = outer

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        if self.prefix + name in self.records:
            return self._restore(name)
        with self.scope(name):
            result = compute()
        self._record(name, result)
        return result

    def carry(self, name: str, start: Callable[[], Value]) -> Value:
        return self._restore(name) if self.prefix + name in self.records else start()

    def mark(self, name: str, state: Any, always: bool = False) -> None:
        if always or time.monotonic() > self.next_mark:
            self._record(name, state)

    def _record(self, name: str, value: Any) -> None:
        engine, key, start = self.engine, self.prefix + name, time.monotonic()
        if engine.out_of_time:  # phases that were cut short are not those of the unbroken run
            return
        counts = [engine.evaluations, engine.stages, engine.compiler.spent, engine.compiler.active]
        record = {"counts": counts, "random": engine.random.generator.get_state(), "device": engine.random.device.type}
        # One assignment, so that Ctrl-C finds the records either as they were or as they become.
        kept = {other: old for other, old in self.records.items() if not other.startswith(key + "/")}
        self.records, self.unsaved = {**kept, key: record | encode(value, self.shared)}, True
        now = time.monotonic()
        self.next_mark = now + 200 * (now - start)
        if now > self.next_write:
            self._write()

    def _restore(self, name: str) -> Any:
        engine, record = self.engine, self.records[self.prefix + name]
        engine.evaluations, engine.stages, engine.compiler.spent, engine.compiler.active = record["counts"]
        if record["device"] == engine.random.device.type:
            engine.random.generator.set_state(record["random"])
        else:  # another kind of generator: go on with a fresh stream
            engine.random.generator.manual_seed(engine.random.seed + 1 + engine.evaluations)
        return decode(record, self.shared, engine.random.device)

    def _write(self) -> None:
        start, partial = time.monotonic(), self.path.with_name(self.path.name + ".partial")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            torch.save({**self.contents, "version": VERSION, "records": self.records}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path)
        now = time.monotonic()
        self.unsaved, self.next_write = False, now + max(INTERVAL, (now - start) / SHARE)

    def close(self) -> None:
        if self.unsaved:
            self._write()
