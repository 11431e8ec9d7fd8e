"""Effective sample size and R-hat for many short chains.

The variance of the chains' means gives the ESS directly, with no autocorrelation to estimate. Islands give a second,
noisier estimate, which takes over when walkers of one island are more alike than chance allows.
"""

import math
from dataclasses import dataclass

import scipy.special
import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.smc.autocorrelation import (
    LARGEST_SCORE,
    MANY_FEATURES,
    WATCHED_WALKERS,
    compressor,
    standardiser,
    statistics,
)

LEAST_SCALING_DRAWS = 64  # from which statistics are standardised
CACHED_NUMBERS, DEVICE_NUMBERS = 2**19, 2**25  # of statistics at a time, on a CPU and on an accelerator
LIVE_SHARE = 1e-4  # a statistic whose variance is a smaller share of its mean square is constant, but for rounding
FALSE_ALARM, FALSE_DRIFT = (
    1e-3,
    1e-5,
)  # the chances that a sound run's islands seem to differ, and that it seems to drift


@dataclass(frozen=True)
class Diagnosis:
    """For each problem, the worst case over the energy, the features, their principal axes, and the squares of all."""

    ess: Tensor
    #: Nested R-hat (Margossian and others, 2024), with islands as the groups of chains.
    rhat: Tensor
    #: Effective samples for each walker, as if walkers were independent. Near 1, they do not mix.
    turnover: Tensor
    islands_disagree: Tensor
    drifting: Tensor


def mean_variance(values: Tensor, island: Tensor) -> Tensor:
    """The variance of the mean of ``values (walkers, ...)``, from the scatter of the islands."""
    sizes = island.bincount().to(values.dtype).view(-1, *[1] * (values.ndim - 1))
    means = values.new_zeros(len(sizes), *values.shape[1:]).index_add(0, island, values) / sizes
    return (sizes / len(island) * (means - values.mean(0)).square()).sum(0) / (len(means) - 1)


def _moments(manifold: Manifold, points: Tensor, energies: Tensor, heavy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each walker's means ``(walkers, problems, k)`` over each half of its draws, and the overall mean squares."""
    draws, problems, walkers = energies.shape
    zero, every = energies[-1, :, :1].nan_to_num(0, 0, 0), max(1, walkers // WATCHED_WALKERS)
    few = slice(-math.ceil(LEAST_SCALING_DRAWS / walkers), None), slice(None), slice(None, None, every)
    last = statistics(manifold, points[few], energies[few] - zero, MANY_FEATURES).transpose(0, 1).flatten(1, 2)
    compress = compressor(last) if heavy else lambda values: values
    last = compress(last)
    center, gain = standardiser(last)
    white = ((last - center) * gain).nan_to_num(0, 0, 0).clamp(-LARGEST_SCORE, LARGEST_SCORE)
    axes = torch.linalg.eigh(white.mT @ white)[1][..., -2:]
    middle, sums = draws // 2, []
    halves = torch.arange(draws, device=last.device) >= middle
    halves = torch.stack([~halves, halves]).to(last.dtype)
    # Each walker's draws lie together in memory, and a few walkers' statistics fit in the cache.
    chunk = max(1, (CACHED_NUMBERS if last.is_cpu else DEVICE_NUMBERS) // (problems * draws * last.shape[-1]))
    for x, energy in zip(points.movedim(0, 2).split(chunk, 1), energies.movedim(0, 2).split(chunk, 1), strict=True):
        z = (
            compress(statistics(manifold, x, energy - zero.unsqueeze(-1), MANY_FEATURES))
            .sub_(center[:, None])
            .mul_(gain[:, None])
        )
        z = torch.cat([z, (z.flatten(1, 2) @ axes).unflatten(1, z.shape[1:3])], -1).clamp_(
            -LARGEST_SCORE, LARGEST_SCORE
        )
        sums.append(torch.cat([halves @ z, halves @ z.square_(), halves @ z.square_()], -1))
    early, late = torch.cat(sums, 1).double().permute(2, 1, 0, 3)
    width = early.shape[-1] // 3
    square = (early + late)[..., width:].mean(0) / draws
    return early[..., : 2 * width] / max(middle, 1), late[..., : 2 * width] / (draws - middle), square


def diagnose(manifold: Manifold, points: Tensor, energies: Tensor, island: Tensor, heavy: bool = False) -> Diagnosis:
    """For ``points (draws, problems, walkers, *shape)`` and their ``energies``. ``heavy`` tails are compressed."""
    draws, problems, walkers = energies.shape
    early, late, square = (part.to(island.device) for part in _moments(manifold, points, energies, heavy))
    means = (early * (draws // 2) + late * (draws - draws // 2)) / draws
    variance = square - means.mean(0).square()
    live = variance > LIVE_SHARE * square
    islands = int(island.max()) + 1
    judged = live.any(-1) & (islands > 1)

    def worst(values: Tensor) -> Tensor:
        return torch.where(judged, torch.where(live, values, 0).amax(-1), math.inf)

    by_walker, by_island = _variance(means) / walkers, mean_variance(means, island)
    chance = FALSE_ALARM / variance.numel()
    excess = live & (by_island > by_walker * scipy.special.chdtri(islands - 1, chance) / max(islands - 1, 1))
    ess = (1 / worst(torch.where(excess, by_island, by_walker) / variance)).clamp(1, draws * walkers)
    within = (variance - by_island * (islands - 1)).clamp_min(torch.finfo(variance.dtype).eps * variance)
    rhat = (1 + worst(by_island * islands / within)).sqrt()
    change = late - early
    limit = -scipy.special.stdtrit(walkers - 1, FALSE_DRIFT / variance.numel())
    drifting = (live & (change.mean(0).square() * walkers > limit**2 * _variance(change))).any(-1) & (draws > 1)
    return Diagnosis(ess, rhat, 1 / worst(by_walker * walkers / variance), excess.any(-1), drifting)


def _variance(values: Tensor) -> Tensor:
    return (values - values.mean(0)).square().sum(0) / (len(values) - 1)
