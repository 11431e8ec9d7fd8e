"""Effective sample size and R-hat for many short chains.

The variance of the chains' means gives the ESS directly, with no autocorrelation to estimate. Islands give a second,
noisier estimate, which takes over when walkers of one island are more alike than chance allows.
"""

import math
from dataclasses import dataclass

import scipy.special
import torch
from torch import Tensor

from torchgeowalk.engine.mixing import standardiser, statistics
from torchgeowalk.manifolds import Manifold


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


def _moments(manifold: Manifold, points: Tensor, energies: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each walker's means ``(walkers, problems, k)`` over each half of its draws, and the overall mean squares."""
    draws, problems, walkers = energies.shape
    zero, every = energies[-1, :, :1].nan_to_num(0, 0, 0), max(1, walkers // 1024)
    few = slice(-math.ceil(64 / walkers), None), slice(None), slice(None, None, every)
    last = statistics(manifold, points[few], energies[few] - zero, 128).transpose(0, 1).flatten(1, 2)
    center, gain = standardiser(last)
    white = ((last - center) * gain).nan_to_num(0)
    axes = torch.linalg.eigh(white.mT @ white)[1][..., -2:]
    width = last.shape[-1] + axes.shape[-1]
    halves, squares = last.new_zeros(2, problems, walkers, 2 * width), last.new_zeros(problems, walkers, width)
    middle, chunk = draws // 2, max(1, 2**17 // (problems * walkers * width))
    for half, (start, stop) in zip(halves, [(0, middle), (middle, draws)], strict=True):
        for first in range(start, stop, chunk):
            rows = slice(first, min(first + chunk, stop))
            z = statistics(manifold, points[rows], energies[rows] - zero, 128).sub_(center).mul_(gain)
            z = torch.cat([z, z @ axes], -1).clamp_(-1e8, 1e8)
            for total in (half[..., :width], half[..., width:], squares):
                total += z.sum(0) if len(z) > 1 else z[0]
                z.mul_(z)
    square = torch.cat([halves.sum(0)[..., width:], squares], -1).mean(1, dtype=torch.float64) / draws
    early, late = halves.double().transpose(1, 2)
    return early / max(middle, 1), late / (draws - middle), square


def diagnose(manifold: Manifold, points: Tensor, energies: Tensor, island: Tensor) -> Diagnosis:
    """For ``points (draws, problems, walkers, *shape)`` and their ``energies``."""
    draws, problems, walkers = energies.shape
    early, late, square = (part.to(island.device) for part in _moments(manifold, points, energies))
    means = (early * (draws // 2) + late * (draws - draws // 2)) / draws
    variance = square - means.mean(0).square()
    live = variance > 1e-4 * square
    islands = int(island.max()) + 1
    judged = live.any(-1) & (islands > 1)

    def worst(values: Tensor) -> Tensor:
        return torch.where(judged, torch.where(live, values, 0).amax(-1), math.inf)

    by_walker, by_island = _variance(means) / walkers, mean_variance(means, island)
    chance = 1e-3 / (variance.numel())  # of a false alarm, for each statistic
    excess = live & (by_island > by_walker * scipy.special.chdtri(islands - 1, chance) / max(islands - 1, 1))
    ess = (1 / worst(torch.where(excess, by_island, by_walker) / variance)).clamp(1, draws * walkers)
    within = (variance - by_island * (islands - 1)).clamp_min(1e-12 * variance)
    rhat = (1 + worst(by_island * islands / within)).sqrt()
    change, limit = late - early, -scipy.special.stdtrit(walkers - 1, chance / 100)
    drifting = (live & (change.mean(0).square() * walkers > limit**2 * _variance(change))).any(-1) & (draws > 1)
    return Diagnosis(ess, rhat, 1 / worst(by_walker * walkers / variance), excess.any(-1), drifting)


def _variance(values: Tensor) -> Tensor:
    return (values - values.mean(0)).square().sum(0) / (len(values) - 1)
