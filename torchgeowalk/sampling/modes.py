"""Finding a density's separate modes, and fitting the moves that cross between them.

Tempering alone starves a narrow mode: while it is hot, the mode's share is that of its small volume, and by the time
its height counts, no walker can get in. A search by descent finds such a mode, and jumps then give it its weight.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels.global_moves import MixtureProposal
from torchgeowalk.minimize import descend
from torchgeowalk.minimize.feasible import feasible_starts, spread_starts
from torchgeowalk.numerics import HUGE
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.costs import affordable
from torchgeowalk.sampling.mode_seeds import far_apart, mode_seeds
from torchgeowalk.smc import Population, take
from torchgeowalk.smc.adaptation import adaptive_step
from torchgeowalk.smc.initialization import scatter
from torchgeowalk.smc.probes import is_differentiable
from torchgeowalk.target import Mixture, Preconditioned, Target

MOST_MODES, FEW_DIMS = 32, 16  # that get a Gaussian each; twice as many in so few dimensions, where fits are cheap
SCREENED_DIMS = 256  # in more, a random point is in no narrow basin, and only the modes of ``init`` are looked for
MOST_FIT_NUMBERS = 2**22  # in the covariances of all modes, each of which needs some dim² walkers
MORE_ROUNDS, HARDER = 3, 2  # of a search that keeps finding modes, and how many times the usual limits each may take
GIVEN_STARTS = 128  # of the user's points, at most
DRAWS_PER_WALKER, DRAWS_PER_SAMPLE = 32, 8  # of the reference law are screened, so the search costs what warm-up does
DRAWS_RANGE = 2**15, 2**18  # the most that the walkers, and that the effective samples, can call for
MOST_NUMBERS = 2**20  # in all those draws
SCREEN_WORK = 2**26  # numbers that a costly function computes for them
STARTS, SEEDS = 64, 48  # descents from each of the walkers, init and a region's pieces; and the steepest draws kept
ITERATIONS, TOLERANCE = 30, 0.02  # a descent need only tell the basin, and the peak's height in nats
BATCH_DRAWS_RANGE, BATCH_STARTS, BATCH_ITERATIONS = (256, 4096), 16, 18  # the same, for each problem of a batch
NEGLIGIBLE = 5  # nats by which a peak may lie below every walker, beyond what its width could make up
RIDGE = 2  # nats by which a path must dip for its ends to be separate modes
PATH_POINTS = 0.15, 0.35, 0.5, 0.75  # shares of the way from a peak, closer near it, where a narrow mode ends
FIT_WALKERS = 128, 8192  # at least for each mode, and at most for all
FIT_STAGES = 7  # of which the first three are burn-in
WEIGHING_DRAWS = 256  # give each mode's share to a factor of 2, which is all that a proposal needs
LEAST_SHARE, EVEN_SHARE = 1e-7, 0.2  # modes below the first are dropped; the second is spread evenly, in case
OUTLYING = 0.1  # the share of a mode's own walkers that are not counted as in it
STARVED_RATIO, VISIBLE_SHARE, VISIBLE_WALKERS = 40, 0.02, 16  # a mode that should hold so many, and has so few


def can_search(target: Target, init: Tensor | None) -> bool:
    """Whether the target may have several modes, and they can be looked for."""
    parametrization = target.manifold.parametrization()
    convex = target.function is None and (target.region is None or target.region.connected)
    reachable = bool(target.batch) or init is not None or target.manifold.dim <= SCREENED_DIMS
    return parametrization is not None and not convex and reachable


def lost_modes(context: Context, population: Population, hot: Target, init: Tensor | None, leads: Tensor) -> Tensor:
    """For each problem of a batch, whether a peak above most walkers is cut off from the nearest of them."""
    target, state = population.target.plain(), population.state
    manifold = target.manifold
    walkers, levels = state.point.flatten(1, 2), state.energy.flatten(1)
    starts = [leads]
    if init is not None:
        starts.append(init[:, :: math.ceil(init.shape[1] / BATCH_STARTS)])
    if (feasible := feasible_starts(context, target, init)) is not None:
        starts.append(feasible[:, :BATCH_STARTS])
    if is_sloped(context, population):
        least, most = BATCH_DRAWS_RANGE
        draws = max(least, min(most, 2 * MOST_NUMBERS // (target.problems * manifold.size)))
        x = torch.cat([*starts, mode_seeds(context, target, hot, draws, 3)], 1)[:, None]
        x, energies = descend(context, target, x, BATCH_ITERATIONS, TOLERANCE)
    else:
        x = torch.cat(starts, 1)[:, None]
        energies = smc.evaluate(context, target, x).energy
    lost = _cut_off(context, target, x[:, 0], energies[:, 0], walkers, levels)
    lost &= energies[:, 0] <= levels.median(-1, keepdim=True).values
    # Where the law is thin and curved, walkers seem cut off from each other too, and the test says nothing.
    some = 3 * BATCH_STARTS // 2
    apart = _cut_off(context, target, walkers[:, :some], levels[:, :some], walkers[:, some:], levels[:, some:])
    return lost.any(-1) & ~apart.any(-1)


def _cut_off(context: Context, target: Target, x: Tensor, heights: Tensor, walkers: Tensor, levels: Tensor) -> Tensor:
    """Whether a ridge parts each point ``(problems, k, *shape)`` from the nearest walker. Both come with energies."""
    nearest = torch.cdist(target.manifold.features(x), target.manifold.features(walkers)).argmin(-1)[:, None]
    ends, tops = (take(field[:, None], nearest)[:, 0] for field in (walkers, levels))
    return ~is_joined(context, target, x, ends, torch.maximum(heights, tops))


def any_deserted(context: Context, population: Population, peaks: Tensor) -> bool:
    """Whether one of the ``peaks (k, *shape)`` is above most walkers, and cut off from the nearest of them.

    Tempering favours no mode over its equals, so where it has weighed them, only a peak above all walkers counts.
    """
    if not len(peaks):
        return False
    target, walkers, levels = population.target.plain(), population.state.point, population.state.energy.flatten(1)
    heights = smc.evaluate(context, target, peaks[None, None]).energy[:, 0]
    deserted = _cut_off(context, target, peaks[None], heights, walkers.flatten(1, 2), levels)
    return bool((deserted & (heights <= (levels.min() - RIDGE if population.weighted else levels.median()))).any())


class Found(NamedTuple):
    #: One point ``(k, *shape)`` in each mode, and every peak that was seen.
    modes: Tensor
    peaks: Tensor
    #: The peaks in further modes, if there were too many.
    surplus: Tensor
    #: Whether some mode holds no walker, and whether the last of several rounds still found new ones.
    missed: bool
    growing: bool = False


def find_modes(
    context: Context, population: Population, hot: Target, init: Tensor | None, leads: Tensor, ess: float, even: bool
) -> Found:
    """By descents from the walkers, ``init``, the ``leads (1, k, *shape)``, a region's pieces and screened draws."""
    target, manifold = population.target.plain(), population.target.manifold
    starts = [leads[0]] if init is None else [leads[0], far_apart(manifold, init[0], GIVEN_STARTS)]
    if (feasible := feasible_starts(context, target, init)) is not None:
        starts.append(spread_starts(context, target, feasible, STARTS)[0])
    sloped = is_sloped(context, population)
    if not sloped or manifold.dim > SCREENED_DIMS:
        return _basins(context, population, torch.cat(starts), sloped, even)
    most = int(MOST_NUMBERS / manifold.size)
    draws = max(map(min, (DRAWS_PER_WALKER * population.walkers, DRAWS_PER_SAMPLE * ess), DRAWS_RANGE))
    seeds = mode_seeds(context, target, hot, affordable(target, SCREEN_WORK, (0, int(min(draws, most)))), SEEDS)[0]
    found = _basins(context, population, torch.cat([*starts, seeds]), sloped, even)
    # Where tempering has lost one mode, there may well be narrower ones, so the search goes on, and harder.
    for _ in range(MORE_ROUNDS):
        if len(found.surplus) or not found.missed:
            return found
        seeds = mode_seeds(context, target, hot, affordable(target, HARDER * SCREEN_WORK, (0, HARDER * most)), SEEDS)[0]
        known, found = len(found.modes), _basins(context, population, torch.cat([found.modes, seeds]), sloped, even)
        if len(found.modes) <= known:
            return found
    return found._replace(growing=True)


def _basins(context: Context, population: Population, starts: Tensor, sloped: bool, even: bool) -> Found:
    """Those of some walkers and of the ``starts (k, *shape)``."""
    target, dim = population.target.plain(), population.target.manifold.dim
    walkers = population.state.point.flatten(0, 2)[:: max(1, population.walkers // STARTS)]
    x = torch.cat([walkers, starts])
    energies = smc.evaluate(context, target, x[None, None]).energy[0, 0]
    x, energies = x[energies.isfinite()], energies[energies.isfinite()]
    levels = energies[: len(walkers)]
    if sloped:
        x, energies = (part[0, 0] for part in descend(context, target, x[None, None], ITERATIONS, TOLERANCE))
    from_walker = torch.arange(len(x), device=x.device) < len(walkers)
    left = from_walker | (energies < levels.max() + NEGLIGIBLE + 2 * dim)
    modes: list[Tensor] = []
    missed = False
    while left.any() and len(modes) < MOST_MODES * (2 if dim <= FEW_DIMS else 1):
        index = left.nonzero()[:, 0]
        peak = index[energies[index].argmin()]
        joined = is_joined(context, target, x[peak], x[None, index], energies[None, index])[0]
        if even:
            joined |= is_joined(context, target, -x[peak], x[None, index], energies[None, index])[0]
        members = index[joined | (index == peak)]
        residents = members[from_walker[members]]
        modes.append(x[peak])
        missed |= not len(residents)
        # Walkers lie some dim / 2 below their peak. If all lie further, it may be a spike that they have not entered.
        if len(residents) and levels[residents].min() > energies[peak] + dim / 2 + NEGLIGIBLE:
            modes.append(walkers[residents[0]])
            missed = True
        left[members] = False
    return Found(torch.stack(modes), x, x[left], missed)


def is_sloped(context: Context, population: Population) -> bool:
    if population.target.function is None:
        return False
    return population.kernel.uses_gradient or is_differentiable(context, population.target, population.state.point)


def is_joined(context: Context, target: Target, peak: Tensor, x: Tensor, energies: Tensor) -> Tensor:
    """Whether the way from ``peak`` to each of the higher points ``x (problems, n, *shape)`` crosses no ridge."""
    shares = target.beta.new_tensor(PATH_POINTS).view(1, -1, 1).expand(len(x), -1, x.shape[1])
    end = x[:, None].expand(*shares.shape, *target.manifold.shape)
    way = target.manifold.interpolate(peak.expand_as(x)[:, None].expand_as(end), end, shares)
    assert way is not None
    exists = target.manifold.flatten(way).isfinite().all(-1)  # no path joins two components
    heights = smc.evaluate(context, target, torch.where(target.manifold.per_point(exists), way, end), end).energy
    return exists.all(1) & (heights.amax(1) <= energies + RIDGE)


@dataclass(frozen=True)
class Modes:
    #: One Gaussian for each mode, along the axis of problems.
    gaussians: Mixture
    #: A rough share of the mass for each.
    shares: Tensor
    #: The log density under its Gaussian that most of a mode's own walkers exceed.
    floors: Tensor

    def proposal(self) -> MixtureProposal:
        keep = self.shares > LEAST_SHARE
        weights = (1 - EVEN_SHARE) * self.shares[keep] + EVEN_SHARE / keep.sum()
        return MixtureProposal(self.gaussians.merged(keep, weights.log()))

    def starved(self, q: Tensor) -> int:
        """How many modes hold far fewer of the positions ``(n, size)`` than their share."""
        q = q[:: math.ceil(2 * len(q) / FIT_WALKERS[1])]
        held = (self.gaussians.log_density(q.expand(len(self.shares), -1, -1)) > self.floors).float().mean(-1)
        visible = self.shares > VISIBLE_SHARE + VISIBLE_WALKERS / len(q)
        return int((visible & (held < self.shares / STARVED_RATIO)).sum())


def starvation(modes: int) -> list[verdict.Doubt]:
    message = f"{modes} modes hold almost no walkers, though they seem to have mass. Sample each in its own region."
    return verdict.doubts((modes > 0, message))


def fit_modes(context: Context, population: Population, modes: Tensor) -> Modes:
    """Sample around each of the points ``(k, *shape)`` for a short while, and fit what is found."""
    assert isinstance(population.target.motion, Preconditioned)
    parametrization, k = population.target.motion.parametrization, len(modes)
    least, most = FIT_WALKERS
    walkers = max(4 * parametrization.dim, min(max(least, parametrization.dim**2 // 2), most // k))
    # Each mode is a problem of its own, with its own tuning.
    target = population.target.but(beta=population.target.beta.expand(k, 1, 1))
    x = scatter(context, target.plain(), modes[:, None, None].expand(k, 1, walkers, *modes.shape[1:]))
    local = smc.populate(context, target, population.kernel, x)
    smc.tune_step(context, local)
    positions = []
    for _ in range(FIT_STAGES):
        adaptive_step(context, local)
        positions.append(local.state.position[:, 0])
    q = torch.cat(positions[3:], 1)
    gaussians = Mixture.fit(parametrization, q)
    # Each mode's mass, by importance sampling from its Gaussian.
    z = context.random.normal(k, 1, WEIGHING_DRAWS, parametrization.dim)
    trial, direct = gaussians.draw(z, context.random.uniform(k, 1, WEIGHING_DRAWS))
    potential = local.target.potential(smc.evaluate(context, local.target, trial, local.state.point[:, :, :1]))
    log_weights = torch.where(direct, -potential - gaussians.log_density(trial), -math.inf)
    shares = log_weights.nan_to_num(-HUGE, -HUGE, -HUGE).flatten(1).logsumexp(-1).softmax(0).to(q.dtype)
    return Modes(gaussians, shares, gaussians.log_density(q).quantile(OUTLYING, dim=-1, keepdim=True))
