"""When and how steps go through ``torch.compile``."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchgeowalk._compat import mark_dynamic, recompile_limit, tree_map_only

Jit = Callable[[Callable[..., Any]], Callable[..., Any]]

# Estimated seconds of eager work, from counts alone. A cold compile takes some 20 s, and usually halves the work.
_REPAYS = 60.0
_NEGLIGIBLE = 200.0
_STEP_SECONDS = 5e-5  # torch's overhead for a step of the walk
_NUMBER_SECONDS = 1.5e-9  # and its work on each number
MOST_GRAPHS = 1024  # one function serves every kernel, manifold and size, far beyond torch's limit of 8


@functools.cache
def _compiled(function: Callable[..., Any], graphs: bool) -> Callable[..., Any]:
    compiled = torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead" if graphs else None)
    if not graphs:
        return compiled

    def replayed(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(torch.Tensor, torch.clone, compiled(*arguments))  # the next replay overwrites its outputs

    return replayed


def any_count(x: torch.Tensor) -> torch.Tensor:
    """A copy whose first axis may have any length in a compiled call, so that one graph serves them all."""
    x = x.clone(memory_format=torch.contiguous_format)
    mark_dynamic(x, 0)
    return x


def _signature(argument: Any) -> Any:
    """Enough to tell apart the calls of one run that need graphs of their own. It is on the hot path."""
    if isinstance(argument, tuple):
        return tuple([getattr(part, "shape", None) for part in argument])
    return getattr(argument, "shape", None) or type(argument)


class Compiler:
    """Compiles functions for one run, and runs them eagerly if they cannot be."""

    def __init__(self, mode: bool | str, graphs: bool = False) -> None:
        if mode is not True and mode is not False and mode != "auto":
            raise ValueError(f'compile must be "auto", True or False, got {mode!r}.')
        self.mode, self.active = mode, mode is True
        #: Whether compiled steps are captured in CUDA graphs.
        self.graphs = graphs
        self.spent = 0.0
        self.traced: set[Any] = set()

    @staticmethod
    def estimate(steps: float, numbers: int) -> float:
        """Seconds for eager steps of the walk on a population of so many numbers."""
        return steps * (_STEP_SECONDS + _NUMBER_SECONDS * numbers)

    def expect(self, seconds: float) -> None:
        """Hear of work to come, and compile if it will repay that."""
        self.active |= self.mode == "auto" and seconds > _REPAYS

    def spend(self, seconds: float) -> None:
        """Hear of work done, and compile once that can no longer hurt."""
        self.spent += seconds
        self.active |= self.mode == "auto" and self.spent > _NEGLIGIBLE

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._run, function) if self.active else function

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Any call can fail: a graph is captured on the second or later. Steps are pure, so they can be made again."""
        if not self.active:
            return function(*arguments)
        try:
            return self._run_compiled(function, *arguments)
        except Exception as error:
            result = function(*arguments)  # if the fault is the function's own, this raises it plainly
            self._give_up(error, was_traced=(function, *map(_signature, arguments)) in self.traced)
            return result

    def _run_compiled(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = (function, *map(_signature, arguments))
        if key in self.traced:
            # A function that keeps a count in Python would otherwise be compiled again at every call.
            with torch.compiler.set_stance("eager_on_recompile"):
                return _compiled(function, self.graphs)(*arguments)
        with warnings.catch_warnings(action="ignore"), recompile_limit(MOST_GRAPHS):
            result = _compiled(function, self.graphs)(*arguments)
        self.traced.add(key)
        return result

    def _give_up(self, error: Exception, was_traced: bool) -> None:
        """Go on without CUDA graphs if the fault may be theirs, and otherwise without compiling."""
        asked = self.mode is True
        if self.graphs and was_traced:
            outcome = "captured in a CUDA graph, and runs without one"
            self.graphs = False
            self.traced.clear()
        else:
            outcome = "compiled, and runs eagerly"
            self.mode = self.active = False
        if asked:
            reason = str(error).strip().splitlines() or [type(error).__name__]
            warnings.warn(f"The step could not be {outcome}: {reason[0]}", stacklevel=2)
