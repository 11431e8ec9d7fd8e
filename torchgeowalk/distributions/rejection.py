"""Rejection sampling whose work is fixed beforehand by the shapes, so that it never reads from the device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

#: From parameters ``(rows, k)`` and a number of tries: candidates ``(tries, rows, d)``, and which of them are accepted.
Proposal = Callable[[Tensor, int], tuple[Tensor, Tensor]]

#: Each round has a chance below exp(-this) of leaving a draw out. Even 1000 rounds stay below float64's rounding.
SURPRISE = 44.0
_LEAST_PROPOSALS = 4096  # in a round: with fewer, the time goes on starting each operation


def rejection_sample(propose: Proposal, parameters: Tensor, acceptance: float) -> Tensor:
    """One accepted candidate ``(rows, d)`` for each row of ``parameters``.

    Each candidate must be accepted with a probability of at least ``acceptance``, independently of the others. A round
    passes its failures to the next, which has room for as many as Bernstein's inequality allows. The last round has so
    few rows that each gets tries enough to be sure. A row that never accepts, as with a NaN parameter, gives NaN.
    """
    rows, rate = parameters.shape[0], -math.log1p(-acceptance)
    planned = _planned_size(rows)
    enough = math.ceil((SURPRISE + math.log(planned)) / rate)
    tries = min(enough, max(_LEAST_PROPOSALS // planned, math.ceil(math.log(2) / rate)))
    room = most_failures(planned, math.exp(-rate * tries))
    if room >= planned:
        tries = enough
    draws, accepted = _first_accepted(*propose(parameters, tries))
    failed = ~accepted
    draws = draws.masked_fill_(failed.unsqueeze(-1), math.nan)
    if tries == enough:
        return draws
    again = torch.nonzero_static(failed, size=room, fill_value=-1).squeeze(-1)  # spare room goes to a spare last row
    later = rejection_sample(propose, parameters.index_select(0, again.clamp_min(0)), acceptance)
    return torch.cat([draws, draws[:1]]).index_put_((again,), later)[:rows]


def most_failures(rows: int, chance: float) -> int:
    """A count that the failures of independent rows exceed with a probability below ``exp(-SURPRISE)``.

    None may fail with more than this ``chance``, which is at most a half.
    """
    variance = rows * chance * (1 - chance)
    return math.ceil(rows * chance + SURPRISE / 3 + math.sqrt(SURPRISE**2 / 9 + 2 * SURPRISE * variance))


def _planned_size(rows: int) -> int:
    """For the compiler, the next power of 2, so that one graph serves many sizes."""
    if not torch.compiler.is_compiling():
        return max(rows, 1)
    size = 1
    while size < rows:
        size *= 2
    return size


def _first_accepted(candidates: Tensor, accepted: Tensor) -> tuple[Tensor, Tensor]:
    if len(candidates) == 1:
        return candidates[0], accepted[0]
    found, first = accepted.to(candidates.dtype).max(0)  # Inductor cannot compile the maximum of these bools
    return candidates.gather(0, first[None, :, None].expand(1, -1, candidates.shape[-1]))[0], found > 0
