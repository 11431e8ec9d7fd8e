"""Finding a density's separate modes, and fitting the moves that cross between them.

Tempering alone starves a narrow mode: while it is hot, the mode's share is that of its small volume, and by the time
its height counts, no walker can get in. A search by descent finds such a mode, and jumps then give it its weight.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, Population, take
from torchgeowalk.engine.choice import tune_step
from torchgeowalk.engine.mixing import advance
from torchgeowalk.engine.probes import has_gradient
from torchgeowalk.engine.start import scatter
from torchgeowalk.kernels.global_moves import MixtureProposal
from torchgeowalk.manifolds import SpecialUnitary
from torchgeowalk.sampling.scouts import scouts
from torchgeowalk.search.descent import descend
from torchgeowalk.search.footholds import find_footholds, wander
from torchgeowalk.target import Mixture, Preconditioned, Target

MOST_MODES = 32


def lost_modes(engine: Engine, population: Population, hot: Target, init: Tensor | None) -> Tensor:
    """For each problem of a batch, whether a peak above most walkers is cut off from the nearest of them."""
    target, state = population.target.plain(), population.state
    walkers, manifold = state.point.flatten(1, 2), target.manifold
    starts = [walkers[:, :1], *([] if init is None else [init[:, :: math.ceil(init.shape[1] / 16)]])]
    if (footholds := find_footholds(engine, target, init)) is not None:
        starts.append(footholds[:, :16])
    sloped = _is_sloped(engine, population)
    draws = max(256, min(4096, 2**21 // (target.problems * manifold.size)))
    x = torch.cat([*starts, *([scouts(engine, target, hot, draws, 3)] if sloped else [])], 1)[:, None]
    x, energies = descend(engine, target, x, 18, 0.02) if sloped else (x, engine.evaluate(target, x).energy)

    def cut_off(x: Tensor, heights: Tensor, others: slice) -> Tensor:
        nearest = torch.cdist(manifold.features(x), manifold.features(walkers[:, others])).argmin(-1)[:, None]
        ends, tops = (take(field[:, None, others], nearest)[:, 0] for field in (walkers, levels))
        return ~_joined(engine, target, x, ends, torch.maximum(heights, tops))

    levels = state.energy.flatten(1)
    lost = cut_off(x[:, 0], energies[:, 0], slice(None)) & (energies[:, 0] <= levels.median(-1, keepdim=True).values)
    # Where the law is thin and curved, walkers seem cut off from each other too, and the test says nothing.
    return lost.any(-1) & ~cut_off(walkers[:, :24], levels[:, :24], slice(24, None)).any(-1)


def find_modes(
    engine: Engine, population: Population, hot: Target, init: Tensor | None, draws: int, even: bool
) -> tuple[Tensor, bool, Tensor]:
    """One point ``(k, *shape)`` in each mode, whether any of them holds no walker, and every peak that was seen."""
    target = population.target.plain()
    walkers = population.state.point.flatten(0, 2)
    walkers = walkers[:: max(1, len(walkers) // 64)]
    x = torch.cat([walkers, *([] if init is None else [init[0, :: max(1, init.shape[1] // 32)]])])
    sloped = _is_sloped(engine, population)
    if sloped:
        x = torch.cat([x, scouts(engine, target, hot, draws, 48)[0]])
    if (footholds := find_footholds(engine, target, init)) is not None:
        x = torch.cat([x, wander(engine, target, footholds, 64)[0]])
    energies = engine.evaluate(target, x[None, None]).energy[0, 0]
    x, energies = x[energies.isfinite()], energies[energies.isfinite()]
    starts, dim = energies[: len(walkers)], target.manifold.dim
    if sloped:
        ends, energies = descend(engine, target, x[None, None], 30, tolerance=0.02)
        x, energies = ends[0, 0], energies[0, 0]
    held = torch.arange(len(x), device=x.device) < len(walkers)
    # A mode whose very peak is well below every walker would need to be vastly wider to matter.
    left = held | (energies < starts.max() + 5 + 2 * dim)
    modes: list[Tensor] = []
    missed = False
    while left.any() and len(modes) < MOST_MODES:
        index = left.nonzero()[:, 0]
        peak = index[energies[index].argmin()]
        joined = _joined(engine, target, x[peak], x[None, index], energies[None, index])[0]
        if even:
            joined |= _joined(engine, target, -x[peak], x[None, index], energies[None, index])[0]
        members = index[joined | (index == peak)]
        residents = members[held[members]]
        modes.append(x[peak])
        missed |= not len(residents)
        # Walkers lie some dim / 2 below their peak. If all lie further, it may be a spike that they have not entered.
        if len(residents) and starts[residents].min() > energies[peak] + dim / 2 + 5:
            modes.append(walkers[residents[0]])
            missed = True
        left[members] = False
    return torch.stack(modes), missed, x


def _is_sloped(engine: Engine, population: Population) -> bool:
    """The slope may be 0 at every walker, as on a background, and yet lead to a spike from elsewhere."""
    target, x = population.target, population.state.point
    return target.function is not None and (population.kernel.uses_gradient or has_gradient(engine, target, x, True))


def _joined(engine: Engine, target: Target, peak: Tensor, x: Tensor, energies: Tensor) -> Tensor:
    """Whether the way from ``peak`` to each of the higher points ``x (problems, n, *shape)`` crosses no ridge."""
    manifold, parametrization, peak, x = target.manifold, target.parametrization, peak.expand_as(x)[:, None], x[:, None]
    assert parametrization is not None
    shares = energies.new_tensor([0.15, 0.35, 0.5, 0.75], dtype=target.beta.dtype).view(4, 1)
    # Where lifts have a basis or a phase at random, a line between two of them would stray.
    if manifold.has_distance and (manifold.quotient or isinstance(manifold, SpecialUnitary)):
        way = manifold.expmap(peak, manifold.per_point(shares) * manifold.logmap(peak, x))
    else:
        start, end = parametrization.lift(peak, engine.random), parametrization.lift(x, engine.random)
        way = parametrization.lower(
            parametrization.move(start.expand(-1, 4, -1, -1), shares.unsqueeze(-1) * parametrization.offset(start, end))
        )[0]
    heights = engine.evaluate(target, way, fallback=x.expand_as(way)).energy
    return heights.amax(1) <= energies + 2


@dataclass(frozen=True)
class Modes:
    #: One Gaussian for each mode, along the axis of problems.
    gaussians: Mixture
    #: A rough share of the mass for each.
    shares: Tensor
    #: The log density under its Gaussian that nine in ten of a mode's own walkers exceed.
    floors: Tensor

    def jump(self) -> MixtureProposal:
        keep = self.shares > 1e-7
        return MixtureProposal(self.gaussians.merged(keep, (0.8 * self.shares[keep] + 0.2 / keep.sum()).log()))

    def starved(self, q: Tensor) -> int:
        """How many modes hold far fewer of the positions ``(n, size)`` than their share."""
        held = (self.gaussians.log_density(q.expand(len(self.shares), -1, -1)) > self.floors).float().mean(-1)
        return int(((self.shares > 0.02 + 16 / len(q)) & (held < self.shares / 40)).sum())


def fit_modes(engine: Engine, population: Population, modes: Tensor) -> Modes:
    """Sample around each of the points ``(k, *shape)`` for a short while, and fit what is found."""
    target = population.target
    assert isinstance(target.motion, Preconditioned)
    parametrization, k, before = target.motion.parametrization, len(modes), engine.evaluations
    walkers = max(4 * parametrization.dim, min(max(128, parametrization.dim**2 // 2), 8192 // k))
    # Each mode is a problem of its own, with its own tuning.
    target = target.but(beta=target.beta.expand(k, 1, 1))
    x = scatter(engine, target.plain(), modes[:, None, None].expand(k, 1, walkers, *modes.shape[1:]))
    local = engine.populate(target, population.kernel, x)
    tune_step(engine, local)
    positions = []
    for _ in range(7):
        advance(engine, local)
        positions.append(local.state.position[:, 0])
    q = torch.cat(positions[3:], 1)
    gaussians = Mixture.fit(parametrization, q)
    # Each mode's mass, by importance sampling from its Gaussian.
    trial, direct = gaussians.draw(
        engine.random.normal(k, 1, 256, parametrization.dim), engine.random.uniform(k, 1, 256)
    )
    potential = local.target.potential(engine.evaluate(local.target, trial, local.state.point[:, :, :1]))
    log_weights = torch.where(direct, -potential - gaussians.log_density(trial), -math.inf)
    engine.evaluations += (k - 1) * (engine.evaluations - before)  # it counted one mode's
    shares = log_weights.nan_to_num(-1e30, -1e30, -1e30).flatten(1).logsumexp(-1).softmax(0).to(q.dtype)
    return Modes(gaussians, shares, gaussians.log_density(q).quantile(0.1, dim=-1, keepdim=True))
