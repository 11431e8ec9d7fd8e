"""Where independent islands have ended, and whether they agree."""

import math
from typing import NamedTuple

from torch import Tensor

#: How many ends keep their points.
KEPT = 64


class End(NamedTuple):
    value: float
    #: How much lower the minimum may lie, if the island was stopped early.
    slack: float
    point: Tensor


class Tally:
    """Islands are numbered by ``enrol``. One that ends several times, as a chain of hops does, counts once."""

    def __init__(self) -> None:
        self.lowest: list[float] = []
        self.ends: dict[int, End] = {}
        self.best = math.inf
        self.point: Tensor | None = None
        #: Values this close are the same minimum.
        self.tolerance = 0.0

    def enrol(self, count: int) -> list[int]:
        self.lowest += [math.inf] * count
        return list(range(len(self.lowest) - count, len(self.lowest)))

    def add(self, islands: list[int], points: Tensor, values: Tensor, slack: Tensor) -> None:
        for index, (island, value, margin) in enumerate(zip(islands, values.tolist(), slack.tolist(), strict=True)):
            if value <= self.lowest[island] and value < math.inf:
                self.lowest[island], self.ends[island] = value, End(value, margin, points[index].clone())
                if value < self.best:
                    self.best, self.point = value, self.ends[island].point
        if len(self.ends) > 2 * KEPT:
            self.ends = self.sample(KEPT)

    def agrees(self, value: float) -> bool:
        return value <= self.best + self.tolerance

    @property
    def islands(self) -> int:
        return sum(value < math.inf for value in self.lowest)

    def at(self, value: float) -> int:
        """How many islands have ended as low as this."""
        return sum(lowest <= value + self.tolerance for lowest in self.lowest) if value < math.inf else 0

    def losers(self) -> list[tuple[int, End]]:
        """Islands that ended above the best, lowest first."""
        return sorted((item for item in self.ends.items() if not self.agrees(item[1].value)), key=_value)

    def sample(self, count: int) -> dict[int, End]:
        """About so many losers: the lowest, and some from all ranks, as the lowest may all be bound for one minimum."""
        losers, half = self.losers(), count // 2
        return dict(losers[:half] + losers[half :: max(1, math.ceil(len(losers) / half) - 1)])

    def distinct(self, best: float) -> list[tuple[End, int]]:
        """The minima that are surely above ``best`` and apart from each other, each with its count of islands."""
        found: list[tuple[End, int]] = []
        for _, end in self.losers():
            floor = end.value - end.slack - 4 * self.tolerance
            if floor > (found[-1][0].value if found else best):
                found.append((end, 1))
            elif found and end.slack < (found[-1][0].value - best) / 10:
                found[-1] = (found[-1][0], found[-1][1] + 1)
        return found


def _value(item: tuple[int, End]) -> float:
    return item[1].value
