"""The part of ``torch.optim.Optimizer``'s contract that both optimizers share."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgeowalk import checks
from torchgeowalk.optim.parameters import Slot, slots_of
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import TensorBoardLog, Writer
from torchgeowalk.schedules import Fixed, Schedule

#: The version of ``state_dict()[KEY]``.
KEY, FORMAT = "annealing", 1


class AnnealingOptimizer(torch.optim.Optimizer):
    """Seeds, checkpoints, copies, ranks and logging.

    What belongs to the run and not to one parameter is in ``run``, as plain numbers and tensors. It is saved under a
    key of its own, because torch casts all that is in ``state`` to the parameter's dtype.
    """

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        schedule: Schedule | None,
        total_steps: int | None,
        seed: int | None,
        writer: "Writer | None",
        distributed: bool,
    ) -> None:
        if schedule is not None and not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be one of gw.schedules, such as Geometric(1.0, 0.99), got {schedule!r}.")
        self.schedule, self.distributed = schedule if isinstance(schedule, Fixed) else None, distributed
        self.total_steps = None if total_steps is None else checks.count("total_steps", total_steps)
        self.run: dict[str, Any] = {"seed": Randomness(seed, torch.float32, torch.device("cpu")).seed, "steps": 0}
        self.slots: list[Slot] = []
        self._forget()
        super().__init__(params, defaults)
        self.log_to(writer)

    @property
    def temperature(self) -> float:
        """Of the last step, in the loss's units. Before the first, it is infinite unless a schedule sets it."""
        if "temperature" in self.run:
            return float(self.run["temperature"])
        dim = sum(slot.manifold.dim for slot in self.slots)
        return math.inf if self.schedule is None else self.schedule.at(0, dim, math.inf)

    def _forget(self) -> None:
        """Drop what is worked out from the parameters and ``run``. Such attributes are neither saved nor copied."""

    def _settings(self) -> dict[str, Any]:
        settings = {"optimizer": type(self).__name__, "schedule": self.schedule, "total_steps": self.total_steps}
        return settings | self.defaults | {"seed": self.run["seed"]}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
            slots = slots_of(param_group, len(self.param_groups) - 1)
            for slot in slots:
                if slot.parameter.requires_grad:
                    slot.checked()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self.slots += slots

    def _check_group(self, group: dict[str, Any]) -> None:
        if not 0 <= checks.number("lr", group["lr"]) < math.inf:
            raise ValueError(f"lr must be finite and not negative, got {group['lr']!r}.")

    # Checkpoints and copies

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and plain values, so ``weights_only=True`` reads it. Regions and schedules are left out."""

        def complete(_: Any, saved: dict[str, Any]) -> None:
            for group in saved["param_groups"]:
                group.pop("region", None)
            saved[KEY] = {"format": FORMAT, "optimizer": self._kind, "run": copy.deepcopy(self.run)}

        with self.register_state_dict_post_hook(complete, prepend=True):  # so that the user's hooks see all of it
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        regions, saved = [group.get("region") for group in self.param_groups], {}

        def check(_: Any, loaded: dict[str, Any]) -> None:
            header = loaded.get(KEY, {})
            if header.get("optimizer") != self._kind:
                found = header.get("optimizer", "another optimizer")
                raise ValueError(f"This state_dict was saved by {found}, so {self._kind} cannot load it.")
            if header["format"] != FORMAT:
                raise ValueError(
                    f"This state_dict has format {header['format']}, but this version of torchgeowalk reads format "
                    f"{FORMAT}. Load it with the version that saved it."
                )
            saved.update(loaded)

        def complete(_: Any) -> None:
            self._forget()
            self.run = copy.deepcopy(saved[KEY]["run"])
            for group, old, region in zip(self.param_groups, saved["param_groups"], regions, strict=True):
                group.update({} if region is None else {"region": region})
                for parameter, index in zip(group["params"], old["params"], strict=True):
                    if index in saved["state"]:  # torch's own is rounded to half precision, or shared with the source
                        self.state[parameter] = moved(copy.deepcopy(saved["state"][index]), parameter.device)

        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(complete, True):
            super().load_state_dict(state_dict)

    _kind: str
    _copied: tuple[str, ...] = ("schedule", "total_steps", "distributed", "slots", "run")

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not log, since it would draw over this one's curves. See ``log_to``."""
        kept = {name: getattr(self, name) for name in self._copied}
        return super().__getstate__() | kept | {"_log": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    # Steps

    @property
    def _shared(self) -> bool:
        """Whether other ranks hold replicas of the parameters."""
        return self.distributed and torch.distributed.is_available() and torch.distributed.is_initialized()

    def _share_seed(self, device: torch.device) -> None:
        if self.run["steps"] == 0 and self._shared:
            seed = torch.tensor(self.run["seed"], device=device)
            torch.distributed.broadcast(seed, 0)
            self.run["seed"] = int(seed)

    def _seed(self, stream: int = 0) -> int:
        """Of this step's random numbers. With no generator's state to save, a run can resume on any device.

        The odd multipliers keep all steps of a stream distinct in the low 32 bits, which are all that a CPU reads.
        """
        mixed = (self.run["seed"] + 1) * 0x9E3779B97F4A7C15 + self.run["steps"] * 0xD1B54A32D192ED03
        return (mixed + stream * 0x8CB92BA72F3D8DD7) % 2**52

    # Logging

    def log_to(self, writer: "Writer | None") -> None:
        """Log from now on to this ``SummaryWriter`` or directory, or with ``None`` to nothing."""
        self.close()
        self._log = None if writer is None else TensorBoardLog(writer, self._settings())
        if self._log is not None and self._log.owns_writer:
            weakref.finalize(self, _release, self._log)

    def close(self) -> None:
        """Write what is waiting for TensorBoard. Leaving the interpreter, or closing your own writer, also does."""
        if (log := getattr(self, "_log", None)) is not None:
            log.close()

    def _report(self, make: Callable[[], Report]) -> None:
        if self._log is not None and not (self._log.owns_writer and self._shared and torch.distributed.get_rank()):
            self._log.offer(make)


def _release(log: TensorBoardLog) -> None:
    # The collector can run on the writer's own thread, which would wait for itself. The log then closes at exit.
    if not threading.current_thread().daemon:
        log.close()


def moved(value: Any, device: torch.device) -> Any:
    """Nested plain state, with its tensors on ``device``."""
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value


class FullPrecision:
    """For geometry: no gradients, and no autocast. A class, since this is a fair part of a small model's step."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        kinds = {slot.parameter.device.type for slot in slots}
        #: The kinds of device on which the caller has autocast on.
        self.autocast = [kind for kind in kinds if kind != "meta" and torch.is_autocast_enabled(kind)]
        self.grad = torch.is_grad_enabled()

    def switch(self, grad: bool, autocast: bool) -> None:
        torch.set_grad_enabled(grad)
        for kind in self.autocast:
            torch.set_autocast_enabled(kind, autocast)

    def __enter__(self) -> Self:
        self.switch(False, False)
        return self

    def __exit__(self, *_: object) -> None:
        self.switch(self.grad, True)
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
