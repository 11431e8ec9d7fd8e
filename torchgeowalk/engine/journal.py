"""The marks by which a run can be resumed. This journal keeps none; a checkpoint is one that does."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

Value = TypeVar("Value")


class Journal:
    """A run is a function of its seed. To resume it is to run it again, skipping whatever has been recorded.

    Each record restores the random numbers and the counts as they were when it was made, so code between records
    needs no care. What is recorded must be plain data and library objects whose tensors are never edited in place.
    """

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Keeps apart the names of code that runs more than once."""
        yield

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        """The result of a phase. It replaces the records made inside it."""
        return compute()

    def carry(self, name: str, start: Callable[[], Value]) -> Value:
        """The state of a loop: as last marked, or else ``start()``."""
        return start()

    def mark(self, name: str, state: Any, always: bool = False) -> None:
        """After a turn of a loop. It replaces the records made in the scope of the same name.

        Marks that come too fast are dropped, unless ``always``, which a loop with records inside its turns needs.
        """

    def witness(self, x: Tensor) -> None:
        """Points ``(problems, islands, walkers, *shape)`` in the region, by which to recognise the problem later."""
