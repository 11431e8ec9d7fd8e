"""The minima at which independent islands have ended, for each problem."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.minimize.objective import pick

KEPT = 64  # entries above the best that survive when the archive is thinned
APART = 4  # tolerances between two values that are surely of different minima
VAGUE = 0.1  # an island counts for a runner-up if its slack is below this share of the gap to the best


class Minima(NamedTuple):
    """The ends of a round. Each leads with ``(problems, islands)``, and ``inf`` marks an end that does not count."""

    points: Tensor
    values: Tensor
    #: How much lower each minimum may lie, if its island was stopped early.
    slack: Tensor
    #: ``(problems,)``: how many independent starts these came from that were not counted before.
    islands: Tensor

    def only(self, problems: Tensor) -> "Minima":
        """Those of the problems in this mask."""
        values = self.values.masked_fill(~problems[:, None], math.inf)
        return self._replace(values=values, islands=self.islands * problems)


class Archive:
    """Entries ``(problems, k)`` in order of value, each with the ``count`` of islands that ended there."""

    def __init__(self, like: Tensor) -> None:
        """``like`` is one point for each problem."""
        zero = torch.zeros(len(like), 1, dtype=torch.float64, device=like.device)
        self.entries = {"points": like[:, None], "values": zero + math.inf, "slack": zero, "count": zero.long()}
        #: How many islands have ended, and how many of them never left the plateau.
        self.islands = self.stranded = zero[:, 0].long()
        #: Values this close are the same minimum.
        self.tolerance = zero[:, 0]

    @property
    def best(self) -> Tensor:
        return self.entries["values"][:, 0]

    def add(self, minima: Minima, plateau: Tensor | float = math.inf) -> None:
        counted = minima.values < math.inf
        self.extend({"points": minima.points, "values": minima.values, "slack": minima.slack, "count": counted.long()})
        self.islands = self.islands + minima.islands
        self.stranded = self.stranded + (counted & (minima.values >= (plateau - self.tolerance)[:, None])).sum(-1)

    def withdraw(self, values: Tensor) -> None:
        """Forget one entry with each of the values ``(problems, k)``, since its island is about to be added lower."""
        known = self.entries["values"].contiguous()
        among_equals = torch.arange(known.shape[1], device=known.device) - torch.searchsorted(known, known)
        gone = among_equals < (known[:, :, None] == values[:, None]).sum(-1)
        self.entries = self.entries | {"values": known.masked_fill(gone & (self.entries["count"] == 1), math.inf)}
        self._sort()

    def extend(self, entries: dict[str, Tensor]) -> None:
        self.entries = {name: torch.cat([old, entries[name]], 1) for name, old in self.entries.items()}
        self._sort()
        if self.entries["values"].shape[1] > 2 * KEPT:
            self.replace_losers(self.losers(KEPT))

    def _sort(self) -> None:
        self.entries = self._select(self.entries["values"].argsort(dim=-1, stable=True))

    def _select(self, index: Tensor) -> dict[str, Tensor]:
        return {name: pick(field, index) for name, field in self.entries.items()}

    def _as_low_as(self, value: Tensor) -> Tensor:
        values = self.entries["values"]
        return (values <= (value + self.tolerance)[:, None]) & (values < math.inf)

    def agreeing(self, value: Tensor) -> Tensor:
        """How many islands have ended as low as each problem's ``value``."""
        return (self.entries["count"] * self._as_low_as(value)).sum(-1)

    def losers(self, count: int) -> dict[str, Tensor]:
        """Up to ``count`` of the entries that do not agree with the best.

        They are the lowest, and some from all ranks, since the lowest may all be bound for one minimum.
        """
        values = self.entries["values"]
        first = self._as_low_as(self.best).sum(-1, keepdim=True)
        available = (values < math.inf).sum(-1, keepdim=True) - first
        half = count // 2
        rank = torch.arange(min(count, int(available.max())), device=values.device)
        rank = torch.where(rank < half, rank, half + (rank - half) * (available - half).clamp_min(half) // half)
        losers = self._select((first + rank).clamp_max(values.shape[1] - 1))
        return losers | {"values": losers["values"].masked_fill(rank >= available, math.inf)}

    def replace_losers(self, losers: dict[str, Tensor]) -> None:
        """Keep only these, and one entry for all that agree with the best."""
        agreeing = self.agreeing(self.best)[:, None]
        self.entries = {name: field[:, :1] for name, field in self.entries.items()} | {"count": agreeing}
        self.extend(losers)

    def runners_up(self, best: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """Points, values and counts ``(problems, k)`` of the minima that are surely above ``best`` and apart.

        A problem that has fewer than the others is padded with values of ``inf`` and counts of 0.
        """
        fields = [self.entries[name] for name in ("values", "slack", "count")] + [best, self.tolerance]
        found = [_distinct(*problem)[:most] for problem in zip(*[field.tolist() for field in fields], strict=True)]
        k = max(map(len, found))
        table = self.islands.new_tensor([rows + [[0, 0]] * (k - len(rows)) for rows in found]).view(len(found), k, 2)
        index, count = table.unbind(-1)
        entries = self._select(index)
        return entries["points"], entries["values"].masked_fill(count == 0, math.inf), count


def _distinct(
    values: list[float], slacks: list[float], counts: list[int], best: float, tolerance: float
) -> list[list[int]]:
    """The index of each distinct minimum above the best, and its count of islands."""
    found: list[list[int]] = []
    last = best
    for index, (value, slack, count) in enumerate(zip(values, slacks, counts, strict=True)):
        if value == math.inf:
            break
        if value - slack - APART * tolerance > last:
            found.append([index, count])
            last = value
        elif found and slack < VAGUE * (last - best):
            found[-1][1] += count
    return found
