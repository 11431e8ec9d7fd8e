"""The ranks of a process group. Each runs its own islands, and they meet only to combine results."""

from types import TracebackType
from typing import Any, Self

import torch.distributed


class Ranks:
    """As a context, it turns a failure on one rank into an error on the others, at their next meeting."""

    def __init__(self, group: Any) -> None:
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group must be one such as torch.distributed.group.WORLD, got {group!r}.")
        self.group, self.broken = group, False
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def _exchange(self, failure: str | None, value: Any) -> list[Any]:
        replies: list[Any] = [None] * self.size
        self.broken = True  # if a rank has died, this raises, and there is no one left to tell
        torch.distributed.all_gather_object(replies, (failure, value), self.group)
        self.broken = any(failure for failure, _ in replies)
        return replies

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order. Tensors should be on the CPU."""
        if self.size == 1:
            return [value]
        replies = self._exchange(None, value)
        for rank, (failure, _) in enumerate(replies):
            if failure:
                raise RuntimeError(f"Rank {rank} failed, so this rank stops too. Its error was {failure}")
        return [value for _, value in replies]

    def concatenate(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return (
            tensor
            if self.size == 1
            else torch.cat(self.gather(tensor.cpu().contiguous().clone()), axis).to(tensor.device)
        )

    def share(self, total: int) -> int:
        """This rank's part of a count."""
        return (total + self.size - 1 - self.rank) // self.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.gather(None)  # so that a rank that fails after the last meeting still has someone to tell
        elif self.size > 1 and not self.broken:
            self._exchange(repr(error), None)
