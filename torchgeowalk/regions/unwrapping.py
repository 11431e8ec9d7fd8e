"""Which of an angle's values, a whole number of turns apart, a polytope's constraints are applied to."""

import math
from typing import NamedTuple

import numpy
from numpy.typing import NDArray
from scipy.optimize import linprog

_DECIMALS = 6  # to which the unit normals of two parallel rows agree, in float32
_OVERHANG = 1.01  # a range this little longer than a period is one period, with π typed short


class Range(NamedTuple):
    """``low <= normal @ x <= high``."""

    normal: NDArray
    low: float
    high: float


def _ranges(a: NDArray, b: NDArray) -> list[Range]:
    """The constraints, with parallel ones gathered."""
    found: dict[bytes, Range] = {}
    for row, bound in zip(a, b, strict=True):
        if row.any():
            length = math.copysign(numpy.linalg.norm(row), row[row.nonzero()[0][0]])
            key = ((row / length).round(_DECIMALS) + 0.0).tobytes()
            normal, low, high = found.get(key, (row / length, -math.inf, math.inf))
            limit = bound / length
            found[key] = Range(normal, low, min(high, limit)) if length > 0 else Range(normal, max(low, limit), high)
    return list(found.values())


def _extent(ranges: list[Range], index: int) -> Range:
    """Of one coordinate, by linear programming."""
    normals, lows, highs = map(numpy.array, zip(*ranges, strict=True))
    a, b = numpy.concatenate([normals, -normals]), numpy.concatenate([highs, -lows])
    axis = numpy.eye(1, a.shape[1], index)[0]
    least, most = (linprog(sign * axis, a[b < math.inf], b[b < math.inf], bounds=(None, None)) for sign in (1, -1))
    return Range(axis, least.fun if least.success else -math.inf, -most.fun if most.success else math.inf)


def windows(a: NDArray, b: NDArray, periods: dict[int, float]) -> list[dict[int, Range]]:
    """Rounds in which angles are unwrapped: each moves by the whole turns that bring it nearest its range's middle.

    Afterwards ``a @ x <= b`` holds if it did for any values of those angles. An angle that the constraints leave
    unbounded is in no round, and so is read as it is stored.
    """
    ranges = _ranges(a, b)
    rounds: list[dict[int, Range]] = []
    for normal, low, high in ranges:
        index, *others = normal.nonzero()[0].tolist()
        limit = low if high == math.inf else high
        if not others and high - low == math.inf and abs(limit) > _OVERHANG * periods.get(index, math.inf) / 2:
            raise ValueError(
                f"Coordinate {index} is an angle, stored within ±{periods[index] / 2:.6g}, and its only bound, "
                f"{limit:.6g}, lies beyond that. Give both ends of its range in one Polytope."
            )
    shared: set[int] = set()
    while ranges:
        # A range with an angle of its own can be met last, whatever the other angles are.
        uses = numpy.count_nonzero([part.normal for part in ranges], 0)
        last, rest = {}, []
        for part in ranges:
            turns = {k: abs(part.normal[k]) * periods[k] for k in part.normal.nonzero()[0].tolist() if k in periods}
            own = min((k for k in turns if uses[k] == 1), key=turns.__getitem__, default=None)
            width = part.high - part.low
            if own is None or width == math.inf or (own in shared and width > _OVERHANG * turns[own]):
                rest.append(part)
            else:
                last[own] = part
                shared.update(turns)
        if not last:
            break
        ranges, rounds = rest, [last, *rounds]
    extents = {k: _extent(ranges, k) for k in periods if any(part.normal[k] for part in ranges)}
    first = {k: extent for k, extent in extents.items() if extent.high - extent.low < math.inf}
    for k, (_, low, high) in first.items():
        if high - low > _OVERHANG * periods[k]:
            raise ValueError(
                f"Coordinate {k} is an angle of period {periods[k]:.6g}, but the polytope runs from {low:.6g} to "
                f"{high:.6g} in it, and so overlaps itself. Bound it to one period, or use a gw.Sublevel."
            )
    return [first, *rounds] if first else rounds
