"""The one loop that runs algorithms."""

from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from torchgeowalk.runtime.checkpoint import Checkpoint
from torchgeowalk.runtime.context import Context, Stop

MEETING_INTERVAL = 10_000  # evaluations between meetings of ranks: many steps, yet a fraction of a second
_CONTAGIOUS = ("stop_below", "interrupted")  # reasons for which one rank ends all


class Algorithm(Protocol):
    """Its state holds only containers, tensors, numbers and strings, and its tensors are never edited in place.

    On loading, tensors are on the run's device, except those under a key ``"host"``.
    """

    @property
    def done(self) -> bool: ...

    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


SomeAlgorithm = TypeVar("SomeAlgorithm", bound=Algorithm)


class Driver(Context):
    """A call runs one algorithm after another, each as a named phase.

    A call is a function of its seed. To resume it is to make it again: each phase loads its state, with the random
    numbers and the counts as they then were, so the code between phases needs no care.
    """

    checkpoint: Checkpoint | None = None

    def complete(self, name: str, algorithm: SomeAlgorithm, together: bool = False) -> SomeAlgorithm:
        """Step until the algorithm is done. ``Stop`` and Ctrl-C pass through."""
        if self.checkpoint is not None and name in self.checkpoint.phases:
            self._restore(self.checkpoint.phases[name], algorithm)
        last_meeting = self.evaluations
        while not algorithm.done:
            algorithm.step()
            if self.checkpoint is not None:
                self.checkpoint.offer(name, lambda: self._snapshot(algorithm), always=algorithm.done)
            if together and self.evaluations >= last_meeting + MEETING_INTERVAL and not algorithm.done:
                last_meeting = self.evaluations
                if reason := _contagious(self.ranks.gather(None)):
                    raise Stop(reason)
        return algorithm

    def run(self, name: str, algorithm: Algorithm, together: bool = False) -> str | None:
        """``complete``, returning the reason if the algorithm was stopped before it was done.

        With ``together``, ranks meet now and then, so that one that reaches ``stop_below`` or fails ends the others.
        """
        reason = None
        try:
            self.complete(name, algorithm, together)
        except Stop as stop:
            reason = stop.reason
        except KeyboardInterrupt:
            reason = "interrupted"
        while together and not all(self.ranks.gather(reason or "done")):
            pass
        return reason

    def _snapshot(self, algorithm: Algorithm) -> dict[str, Any]:
        return {
            "state": algorithm.state_dict(),
            "evaluations": self.evaluations,
            "stages": self.stages,
            "compiler": [self.compiler.spent, self.compiler.active],
            "random": self.random.generator.get_state(),
            "device": self.random.device.type,
        }

    def _restore(self, snapshot: dict[str, Any], algorithm: Algorithm) -> None:
        algorithm.load_state_dict(_placed(snapshot["state"], self.random.device))
        self.evaluations = snapshot["evaluations"]
        self.stages = snapshot["stages"]
        self.compiler.spent, self.compiler.active = snapshot["compiler"]
        if snapshot["device"] == self.random.device.type:
            self.random.generator.set_state(snapshot["random"])
        else:  # another kind of generator: go on with a fresh stream
            self.random.generator.manual_seed(self.random.seed + 1 + self.evaluations)


def _contagious(reasons: list[str | None]) -> str | None:
    return next((reason for reason in _CONTAGIOUS if reason in reasons), None)


def _placed(state: Any, device: torch.device) -> Any:
    if isinstance(state, dict):
        return {key: item if key == "host" else _placed(item, device) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(_placed(item, device) for item in state)
    return state.to(device) if isinstance(state, Tensor) else state
