"""The part of ``torch.optim.Optimizer``'s contract that both optimizers share."""

import copy
import dataclasses
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgeowalk import checks
from torchgeowalk._compat import never_compiled
from torchgeowalk.optim.parameters import Slot, is_sharded, slots_of
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.precision import exact_matmul
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import TensorBoardLog, Writer
from torchgeowalk.schedules import Fixed, Schedule

#: Every group holds the tuple ``(optimizer's name, FORMAT, run)`` under this key. Format 1 had it beside the groups.
KEY, FORMAT = "annealing", 2
#: Keys of a group that hold objects. A ``state_dict`` has their descriptions, and loading it keeps the objects.
CONSTRAINTS = ("manifold", "region")
#: Keys that change what Adam does, with the values at which they do not. One that we would ignore is an error.
ADAM_KEYS = {
    "betas": None,
    "eps": None,
    "weight_decay": 0,
    "maximize": False,
    "amsgrad": False,
    "capturable": False,
    "differentiable": False,
}
#: Odd, so that all steps of a stream differ in the low 32 bits of their seeds, which are all that a CPU reads.
SEED_FACTOR, STEP_FACTOR, STREAM_FACTOR = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0x8CB92BA72F3D8DD7
LEAST_POINTS = 100  # of a curve in TensorBoard
SEEDS = 2**52  # a double holds any of them


class AnnealingOptimizer(torch.optim.Optimizer):
    """Manifolds, seeds, checkpoints, copies, ranks and logging.

    What belongs to the run and not to one parameter is in ``run``, as plain numbers and tensors. It lives in
    ``param_groups``, which every tool for checkpoints saves and none casts to a parameter's dtype. There it is inside
    a tuple, which ``torch.distributed.checkpoint`` stores whole, so its keys and shapes are free to change.
    """

    _kind: str
    #: Attributes that belong to the whole run. Copies keep them, and a group cannot set them.
    _copied: tuple[str, ...] = ("schedule", "total_steps", "distributed", "_run")
    #: Whether the optimizer keeps tensors for each parameter in ``state``, sharded as the parameter is.
    _per_parameter = False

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
        self.schedule = schedule if isinstance(schedule, Fixed) else None
        self.distributed = distributed
        self.total_steps = None if total_steps is None else checks.count("total_steps", total_steps)
        self._run: dict[str, Any] = {"seed": Randomness(seed, torch.float32, torch.device("cpu")).seed, "steps": 0}
        self._slots: list[Slot] = []
        #: For each group, what its slots were made from, and the slots.
        self._known: list[tuple[list[Any], list[Slot]]] = []
        self._forget()
        super().__init__(params, defaults)
        self.log_to(writer)

    @property
    def run(self) -> dict[str, Any]:
        """The seed, the count of steps, and whatever else belongs to no one parameter."""
        # A wrapper such as ZeroRedundancyOptimizer restores a checkpoint by writing into the groups.
        self._run = next((group[KEY][-1] for group in self.param_groups if KEY in group), self._run)
        return self._run

    @run.setter
    def run(self, run: dict[str, Any]) -> None:
        self._run = run
        for group in self.param_groups:
            group[KEY] = self._kind, FORMAT, run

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

    # Groups

    @property
    def slots(self) -> list[Slot]:
        """The parameters that can be trained, as ``param_groups`` has them now, at their present curvatures."""
        if [_marks(group) for group in self.param_groups] != [marks for marks, _ in self._known]:
            self.run = self.run
            known = []
            for index, group in enumerate(self.param_groups):
                if index < len(self._known) and self._known[index][0] == _marks(group):
                    known.append(self._known[index])
                else:
                    slots = self._admit(index)
                    known.append((_marks(group), slots))
            self._known, self._slots = known, [slot for _, slots in known for slot in slots]
            self._forget()
        if any(not slot.plain and slot.manifold.current() is not slot.manifold for slot in self._slots):
            self._slots = [dataclasses.replace(slot, manifold=slot.manifold.current()) for slot in self._slots]
            self._forget()
        return self._slots

    def _admit(self, index: int) -> list[Slot]:
        """Check a group that is new or was edited."""
        group = self.param_groups[index]
        for name, default in self.defaults.items():
            group.setdefault(name, default)
        self._check_group(group)
        slots = slots_of(group, index)
        with FullPrecision(slots):
            for slot in slots:
                if not self._per_parameter:
                    if is_sharded(slot.parameter):
                        raise TypeError(
                            f"{slot.name} is sharded, but {self._kind} needs whole parameters. Use "
                            "DistributedDataParallel in place of fully_shard, or gw.optim.AnnealedLangevin."
                        )
                    # torch.distributed.checkpoint calls step() without a closure if it finds no entry.
                    self.state.setdefault(slot.parameter, {})
                if group.get("manifold") is not None and not hasattr(slot.parameter, "manifold"):
                    slot.constrain()
                if slot.parameter.requires_grad and not slot.plain:
                    slot.checked()
        return slots

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which may name a ``manifold`` for its plain parameters, and a ``region`` that they stay in."""
        run = self.run
        super().add_param_group(param_group)
        self.run = run
        try:
            _ = self.slots
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _check_group(self, group: dict[str, Any]) -> None:
        if not 0 <= checks.number("lr", group["lr"]) < math.inf:
            raise ValueError(f"lr must be finite and not negative, got {group['lr']!r}.")
        for key, neutral in ADAM_KEYS.items():
            if key not in self.defaults and group.get(key, neutral) != neutral:
                raise ValueError(f"A group has {key}={group[key]!r}, which {self._kind} does not support. Remove it.")
        for key in self._copied:
            # ZeroRedundancyOptimizer repeats the optimizer's own arguments in every group.
            if key in group and group[key] != getattr(self, key):
                raise ValueError(
                    f"A group has {key}={group[key]!r}, but all groups share one {key}. Remove it from the group, "
                    f"and pass it as {self._kind}(..., {key}=...)."
                )

    # Checkpoints and copies

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and plain values, under ``state`` and ``param_groups``, so ``weights_only=True`` reads it."""

        def complete(_: Any, saved: dict[str, Any]) -> None:
            record = self._kind, FORMAT, copy.deepcopy(self.run)
            for group in saved["param_groups"]:
                group.update({key: repr(group[key]) for key in CONSTRAINTS if group.get(key) is not None})
                group[KEY] = record

        with self.register_state_dict_post_hook(complete, prepend=True):  # so that the user's hooks see all of it
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from ``state_dict()`` of this or an earlier release. Manifolds and regions stay this optimizer's."""
        present, saved = self.param_groups, {}

        def prepare(_: Any, loaded: dict[str, Any]) -> dict[str, Any]:
            saved.update(self._readable(loaded))
            for index, (group, old) in enumerate(zip(present, saved["param_groups"], strict=False)):
                for key in CONSTRAINTS:
                    if old.get(key) is not None and group.get(key) is None:
                        raise ValueError(f"Group {index} was saved with the {key} {old[key]}. Give it that here too.")
            return saved | {"state": {}}  # torch would round the state to half precision, or share it with its source

        def complete(_: Any) -> None:
            for group, before, old in zip(self.param_groups, present, saved["param_groups"], strict=True):
                group.update({key: before[key] for key in CONSTRAINTS if key in before})
                for parameter, index in zip(group["params"], old["params"], strict=True):
                    if index in saved["state"] or not self._per_parameter:
                        state = copy.deepcopy(saved["state"].get(index, {}))
                        self.state[parameter] = moved(state, parameter.device)
            self.run = self.run

        with self.register_load_state_dict_pre_hook(prepare), self.register_load_state_dict_post_hook(complete, True):
            super().load_state_dict(state_dict)

    def _readable(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A ``state_dict`` in today's format, or an error."""
        if KEY in saved:
            kind, version, run = (saved[KEY][name] for name in ("optimizer", "format", "run"))
        else:
            records = (group[KEY] for group in saved["param_groups"] if KEY in group)
            kind, version, run = next(records, ("another optimizer", FORMAT, {}))
        if kind != self._kind:
            raise ValueError(f"This state_dict was saved by {kind}, so {self._kind} cannot load it.")
        if version > FORMAT:
            raise ValueError(
                f"This state_dict has format {version}, but this version of torchgeowalk reads formats up to "
                f"{FORMAT}. Load it with the version that saved it."
            )
        state, groups = saved["state"], [dict(group) for group in saved["param_groups"]]
        if version == 1:
            state, run = copy.deepcopy((state, run))
            self._migrate(run, groups, state)
        return {"state": state, "param_groups": [group | {KEY: (kind, FORMAT, run)} for group in groups]}

    def _migrate(self, run: dict[str, Any], groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
        """Bring the parts of a ``state_dict`` of format 1 up to date, in place."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not log, since it would draw over this one's curves. See ``log_to``."""
        kept = {name: getattr(self, name) for name in self._copied}
        return super().__getstate__() | kept | {"_log": None, "_known": [], "_slots": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "run" in state:  # a pickle from the time of format 1
            self._migrate(state["run"], state["param_groups"], state["state"])
            state = state | {"_run": state["run"], "_known": [], "_slots": []}
        super().__setstate__(state)
        self.defaults.pop("differentiable")  # which torch has just added
        self._forget()

    # Steps

    @property
    def _shared(self) -> bool:
        """Whether other ranks hold replicas of the parameters."""
        return self.distributed and torch.distributed.is_available() and torch.distributed.is_initialized()

    def _share_seed(self, device: torch.device | None) -> None:
        if self.run["steps"] == 0 and self._shared:
            if device is None:  # ZeroRedundancyOptimizer has left this rank no parameters
                device = torch.device("cuda" if torch.distributed.get_backend() == "nccl" else "cpu")
            seed = torch.tensor(self.run["seed"], device=device)
            torch.distributed.broadcast(seed, 0)
            self.run["seed"] = int(seed)

    def _seed(self, stream: int = 0) -> int:
        """Of this step's random numbers. With no generator's state to save, a run can resume on any device."""
        run = self.run
        return ((run["seed"] + 1) * SEED_FACTOR + run["steps"] * STEP_FACTOR + stream * STREAM_FACTOR) % SEEDS

    # Logging

    def log_to(self, writer: "Writer | None") -> None:
        """Log from now on to this ``SummaryWriter`` or directory, or with ``None`` to nothing."""
        self.close()
        self._log = None if writer is None else TensorBoardLog(writer, self._settings())
        if self._log is not None and self._log.owns_writer:
            weakref.finalize(self, _release, self._log)

    def close(self) -> None:
        """Write what is waiting for TensorBoard. Leaving the interpreter also does."""
        if (log := getattr(self, "_log", None)) is not None:
            log.close()

    @property
    def _logs(self) -> bool:
        """In a directory, only the first rank writes."""
        log = self._log
        return log is not None and not (log.owns_writer and self._shared and torch.distributed.get_rank() > 0)

    def _log_is_due(self) -> bool:
        """However quick the steps, a loop of known length gets enough points for a curve, and its last one."""
        if self._log is None or not self._logs:
            return False
        left = (self.total_steps or 0) - 1 - self.run["steps"]
        return self._log.due() or (left >= 0 and left % math.ceil((self.total_steps or 1) / LEAST_POINTS) == 0)

    def _report(self, make: Callable[[], Report]) -> None:
        if self._log is not None and self._logs:
            if self._log_is_due():
                self._log.write(make)
            else:
                self._log(make())


def _marks(group: dict[str, Any]) -> list[Any]:
    """What a group's slots depend on, in a form that is quick to compare."""
    lazy = torch.nn.parameter.UninitializedParameter
    shapes = [None if isinstance(p, lazy) else (id(p), p.shape) for p in group["params"]]
    return [list(group), group.get("manifold"), group.get("region"), shapes]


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
    """For geometry: no gradients, no autocast and exact products. A class, as it is a fair part of a small step."""

    @never_compiled
    def __init__(self, slots: Iterable[Slot]) -> None:
        kinds = {device.type for device in {slot.parameter.device for slot in slots}}
        #: The kinds of device on which the caller has autocast on.
        self.autocast = [kind for kind in kinds if kind != "meta" and torch.is_autocast_enabled(kind)]
        self.grad = torch.is_grad_enabled()
        self._exact = False

    def switch(self, grad: bool, autocast: bool) -> None:
        """With ``autocast``, go back to the caller's precision, both of autocast and of matrix products."""
        torch.set_grad_enabled(grad)
        for kind in self.autocast:
            torch.set_autocast_enabled(kind, autocast)
        if autocast and self._exact:
            exact_matmul().__exit__()
        elif not autocast and not self._exact:
            exact_matmul().__enter__()
        self._exact = not autocast

    @never_compiled
    def __enter__(self) -> Self:
        self.switch(False, False)
        return self

    @never_compiled
    def __exit__(self, *_: object) -> None:
        self.switch(self.grad, True)
        torch.clear_autocast_cache()  # it holds casts of the weights as they were
