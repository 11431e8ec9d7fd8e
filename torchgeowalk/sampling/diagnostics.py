"""Effective sample size and R-hat for many short chains.

The variance of the chains' means gives the ESS directly, with no autocorrelation to estimate. Islands give a second,
noisier estimate, which takes over when walkers of one island are more alike than chance allows.
"""

import math
from dataclasses import dataclass

import scipy.special
import torch
from torch import Tensor

from torchgeowalk.engine.mixing import statistics
from torchgeowalk.manifolds import Manifold


@dataclass(frozen=True)
class Diagnosis:
    """Each is the worst case over the energy, the manifold's features, their principal axes, and the squares of all."""

    ess: float
    #: Nested R-hat (Margossian and others, 2024), with islands as the groups of chains.
    rhat: float
    #: Effective samples for each walker, as if walkers were independent. Near 1, they do not mix.
    turnover: float
    islands_disagree: bool
    drifting: bool


def island_means(values: Tensor, island: Tensor) -> tuple[Tensor, Tensor]:
    """For ``values (walkers, ...)``: each island's mean, and its share of the walkers."""
    sizes = island.bincount().to(values.dtype).view(-1, *[1] * (values.ndim - 1))
    return values.new_zeros(len(sizes), *values.shape[1:]).index_add(0, island, values) / sizes, sizes / len(island)


def mean_variance(values: Tensor, island: Tensor) -> Tensor:
    """The variance of the mean of ``values (walkers, ...)``, from the scatter of the islands."""
    means, shares = island_means(values, island)
    return (shares * (means - values.mean(0)).square()).sum(0) / (len(means) - 1)


def _moments(manifold: Manifold, points: Tensor, energies: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each walker's means ``(walkers, k)`` over the first and second half of its draws, and the overall mean square."""
    zero = energies[-1, 0].nan_to_num(0, 0, 0)
    last = statistics(manifold, points[-1], energies[-1] - zero, 128)[:: max(1, points.shape[1] // 2048)]
    center = last.mean(0)
    spread = (last - center).square().mean(0).sqrt()
    gain = torch.where(spread > 16 * torch.finfo(last.dtype).eps * center.abs(), 1 / spread, 0)
    white = ((last - center) * gain).nan_to_num(0)
    axes = torch.linalg.eigh(white.mT @ white)[1][:, -2:]
    halves = last.new_zeros(2, points.shape[1], 2 * (len(center) + axes.shape[1]), dtype=torch.float64)
    square = halves.new_zeros(halves.shape[-1])
    middle, chunk = len(points) // 2, max(1, 2**18 // (points.shape[1] * len(center)))
    for half, (start, stop) in enumerate([(0, middle), (middle, len(points))]):
        for first in range(start, stop, chunk):
            rows = slice(first, min(first + chunk, stop))
            z = statistics(manifold, points[rows], energies[rows] - zero, 128).sub_(center).mul_(gain)
            z = torch.cat([z, z @ axes], -1).clamp_(-1e8, 1e8)
            z2 = z * z
            sums = torch.cat([z.sum(0), z2.sum(0)], -1)
            halves[half] += sums
            square += torch.cat([sums[:, z.shape[-1] :].sum(0), z2.mul_(z2).sum((0, 1))])
    return halves[0] / max(middle, 1), halves[1] / (len(points) - middle), square / points.shape[:2].numel()


def diagnose(manifold: Manifold, points: Tensor, energies: Tensor, island: Tensor) -> Diagnosis:
    """For ``points (draws, walkers, *shape)`` and their ``energies``."""
    draws, walkers = energies.shape
    early, late, square = _moments(manifold, points, energies)
    means = (early * (draws // 2) + late * (draws - draws // 2)) / draws
    variance = square - means.mean(0).square()
    live = variance > 1e-5 * square
    islands = int(island.max()) + 1
    if not live.any() or islands < 2:
        return Diagnosis(1.0, math.inf, 1 / walkers, False, False)
    means, variance, change = means[:, live], variance[live], (late - early)[:, live]
    by_walker, by_island = means.var(0) / walkers, mean_variance(means, island)
    chance = 1e-3 / len(variance)  # of a false alarm, for each statistic
    excess = by_island > by_walker * scipy.special.chdtri(islands - 1, chance) / (islands - 1)
    ess = (variance / torch.where(excess, by_island, by_walker)).min().clamp_max(draws * walkers)
    between = by_island * (islands - 1)
    rhat = (1 + by_island * islands / (variance - between).clamp_min(1e-12 * variance)).sqrt().max()
    limit = -scipy.special.stdtrit(walkers - 1, chance / 100)
    drifting = draws > 1 and bool((change.mean(0).abs() > limit * change.std(0) / math.sqrt(walkers)).any())
    turnover = (variance / by_walker).min() / walkers
    return Diagnosis(float(ess), float(rhat), float(turnover), bool(excess.any()), drifting)
