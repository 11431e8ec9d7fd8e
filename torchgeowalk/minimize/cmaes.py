"""CMA-ES in the tangent space, and its two kinds of restart.

It is the matrix adaptation form, which needs no factorisation (Beyer and Sendhoff 2017, "Simplify your covariance
matrix adaptation evolution strategy"), with mirrored samples and negative weights. It compares values only within a
generation, so the objective may be noisy, or change between generations.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem, deviation
from torchgeowalk.minimize.solver import FIRST_STEP, Progress, Solver, State

DENSE = 160  # with more coordinates than this, only their scales are learned
GENERATIONS = 8  # in a step, since asking whether an island is done costs as much as a generation
YOUTH = 32  # generations in which a distribution may swell quickly, so that its width is capped in each
WIDEST = 0.9  # in extents, on a compact manifold: any wider, it sees no trend, and never narrows
# Caps on the rates of the rank-one and rank-mu updates. A faster rank-mu update would learn the ruggedness.
RANK_ONE_CAP, RANK_MU_CAP = 0.2, 0.1
DIAGONAL_NEGATIVE_CAP = 0.3  # a long sample with a negative weight must not collapse a scale
LARGEST_LOG_GROWTH = 0.7  # the step at most doubles in a generation

# When an island is done. Spreads are deviations of a generation's values.
PATIENCE = 60  # generations without a lower median, and as many more for each dimension per walker
SLACK = 5  # spreads by which a narrow island may still fall
HOPELESS = 50  # spreads above the best, from which it will not come back
FRUGAL_HOPELESS = 2000  # the same for small populations, which creep along valleys while they learn their shape
RESOLVED = 10  # spreads in the tolerance, for an island that only repeats a known value
NARROW = 2e-3  # of the spread over the region: an island this narrow has chosen its basin
TIED = 0.6  # the share of equal values at which ranks say nothing

# Populations
FEWEST_WALKERS = 5  # and 3 log(dim) more: Hansen's default, and the centre
GROWTH, MOST_GROWTHS = 2.5, 6  # of the population at a restart, and how often
SLOW_GROWTH = 0.3  # of a growth, while most islands agree
FEWEST_GENERATIONS = 40  # that the budget must allow, and 4 more for each dimension
WIDE_STEP = 0.7  # in extents: a distribution that covers the region
LOCAL_WALKERS, LOCAL_NUMBERS = 256, 2**16  # in a round of local restarts, and in its matrices
LOCAL_RANGE = 10  # the ratio of the longest first step of local restarts to the shortest


class _Rates(NamedTuple):
    #: By rank, ``(samples, 2)``: the weight in the new centre, and in the new matrix.
    weights: Tensor
    #: The evolution path's decay and gain, and its weights in the matrix and in the step size.
    decay: float
    gain: float
    rank_one: float
    growth: float
    #: What the matrix's weights add up to.
    total: float


@functools.lru_cache(64)
def _rates(samples: int, n: int, dtype: torch.dtype, device: torch.device) -> _Rates:
    """The defaults of Hansen's tutorial (arXiv:1604.00772), with faster rates for a diagonal matrix."""
    raw = [math.log((samples + 1) / 2 / rank) for rank in range(1, samples + 1)]
    good = sum(w for w in raw if w > 0)
    bad = -sum(w for w in raw if w < 0)
    parents = good**2 / sum(w * w for w in raw if w > 0)
    cumulation = (parents + 2) / (n + parents + 5)
    faster = 1 if n <= DENSE else (n + 2) / 3
    rank_one = min(RANK_ONE_CAP, faster * 2 / ((n + 1.3) ** 2 + parents))
    rank_mu = min(RANK_MU_CAP, faster * 2 * (parents - 1.75 + 1 / parents) / ((n + 2) ** 2 + parents))
    negative = min(rank_mu, 0.5 * samples / (samples + n) if n <= DENSE else DIAGONAL_NEGATIVE_CAP)
    weights = [[w / good, 0.5 * rank_mu * w / good] if w > 0 else [0, 0.5 * negative * w / bad] for w in raw]
    damping = 1 + cumulation + 2 * max(0, math.sqrt((parents - 1) / (n + 1)) - 1)
    # Mirrored samples partly cancel. This keeps the path's length unbiased when the ranks are random.
    gain = math.sqrt(parents / (1 - parents / samples) * cumulation * (2 - cumulation))
    total = 0.5 * (rank_one + rank_mu - negative)
    table = torch.tensor(weights, dtype=dtype, device=device)
    return _Rates(table, 1 - cumulation, gain, 0.5 * rank_one, cumulation / damping, total)


def step_size(state: State) -> Tensor:
    """The root mean square of each coordinate of a step, ``(islands,)``."""
    return torch.linalg.vector_norm(state["root"], dim=(1, 2)) / math.sqrt(state["root"].shape[-1])


def _fewest_walkers(problem: Problem) -> int:
    return FEWEST_WALKERS + int(3 * math.log(problem.manifold.dim))


def population(problem: Problem, growths: float = 0) -> int:
    """A call costs more than a walker, so this starts at twice the usual size, unless the budget is tight."""
    fewest, manifold = _fewest_walkers(problem), problem.manifold
    wanted = (1 if problem.frugal else 2) * fewest * GROWTH ** min(growths, MOST_GROWTHS)
    affordable = problem.remaining / (FEWEST_GENERATIONS + 4 * manifold.dim)
    return problem.walkers or int(max(fewest, min(wanted, affordable, problem.capacity(4 * manifold.size))))


@dataclass(frozen=True)
class CMAES(Solver):
    """Each generation scores an island's centre, as walker 0, and mirrored pairs around it.

    It restarts as IPOP-CMA-ES does (Auger and Hansen 2005), over the whole region with an ever larger population,
    which averages more of the ruggedness away.
    """

    phase = "cmaes"
    generations: int = GENERATIONS
    #: How often the population of a polish has grown.
    polish_growths: float = 0

    def init(self, problem: Problem, x: Tensor, step: float | Tensor, walkers: int | None = None) -> State:
        """``step`` may be ``(islands,)``."""
        flat, n = problem.manifold.flatten(x), problem.manifold.noise_size
        zero = flat.new_zeros(len(x), 1, n)
        root = zero + (step[:, None, None] if isinstance(step, Tensor) else step)
        widest = WIDEST * problem.extent if problem.manifold.compact else problem.manifold.longest_step
        return {
            "anchor": x,
            "shift": zero,
            "path": zero,
            "root": root[:, 0].diag_embed() if n <= DENSE else root,
            "median": flat.new_full((len(x),), math.inf),
            "lowest": flat.new_full((len(x), 1), math.inf),
            "idle": flat.new_zeros(len(x)),
            "walkers": max(walkers or population(problem, self.polish_growths), 3),
            "widest": widest,
            "generation": 0,
        }

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        archive, growths = problem.archive, memory.get("growths", 0)
        if rounds:
            large_enough = (2 * archive.agreeing(archive.best) > archive.islands.clamp_min(2)).all()
            growths += SLOW_GROWTH if large_enough else 1
        state = self.init(problem, problem.screen(1), WIDE_STEP * problem.extent, population(problem, growths))
        return state | {"memory": {"growths": growths}}

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        state, seen = dict(state), [state["lowest"]]
        for index in range(self.generations):
            if state["widest"] < math.inf and (index == 0 or state["generation"] < YOUTH):
                excess = (step_size(state) / state["widest"]).clamp_min(1)
                state["root"] = state["root"] / excess[:, None, None]
            points, values = _generation(problem, state)
            seen.append(values)
        state["lowest"] = torch.cat(seen, 1).amin(-1, keepdim=True)
        if state["generation"] % GENERATIONS == 0:
            median = values.median(-1)[0].to(state["median"].dtype)
            state["idle"] = torch.where(median < state["median"], 0, state["idle"] + GENERATIONS)
            state["median"] = torch.minimum(median, state["median"])
        lowest, best = values.min(-1)
        if problem.objective.noisy:  # the lowest value is luck, and the centre averages the noise away
            best = best.masked_fill(values[:, 0] < math.inf, 0)
        spread, step = deviation(values), step_size(state)
        # That of the Gibbs law, in a quadratic well, whose values would spread as widely.
        temperature = spread / math.sqrt(problem.manifold.dim / 2)
        done = self.done(problem, state, values, spread, step)
        progress = Progress(
            pick(points, best), lowest, SLACK * spread, done, temperature, {"values": values, "step": step}
        )
        if not problem.objective.noisy and done.any():
            progress = _credit_visits(problem, state["lowest"][:, 0], progress)
        elif "memory" in state and not (problem.objective.noisy or problem.frugal):
            narrow = (spread > 0) & (spread < NARROW * problem.per_island(problem.spread, len(spread)))
            if narrow.all():  # the basin is chosen, so there is no more ruggedness to average away
                state["walkers"] = min(state["walkers"], max(population(problem), 3))
                progress = progress._replace(narrow=True)
        return state, progress

    def done(self, problem: Problem, state: State, values: Tensor, spread: Tensor, step: Tensor) -> Tensor:
        """Which islands have converged, or are far above the best, or only repeat a value that is known."""
        best, ended, tolerance = problem.standings(len(values))
        lowest = values.amin(-1)
        follows = (lowest > ended - tolerance) | (lowest - SLACK * spread > best)
        hopeless = lowest - (FRUGAL_HOPELESS if problem.frugal else HOPELESS) * spread > best + tolerance
        ties = (values.sort(-1)[0].diff(dim=-1) == 0).sum(-1)
        rounded = (ties > TIED * state["walkers"]) & (state["idle"] > 0)
        pointless = (spread > 0) & (hopeless | (follows & (RESOLVED * spread < tolerance)))
        return converged(problem, state, values, step) | rounded | pointless


def _credit_visits(problem: Problem, lowest: Tensor, progress: Progress) -> Progress:
    """An island that has had the value of the best known minimum agrees with it, even if it drifted off a plateau."""
    _, ended, tolerance = problem.standings(len(lowest))
    visited = ((lowest - ended).abs() <= tolerance) & (progress.values > ended + tolerance)
    known = problem.per_island(problem.archive.entries["points"][:, 0], len(lowest))
    points = torch.where(problem.manifold.per_point(visited), known, progress.points)
    return progress._replace(points=points, values=torch.where(visited, lowest, progress.values))


def converged(problem: Problem, state: State, values: Tensor, step: Tensor) -> Tensor:
    """Which islands have nothing more to gain."""
    lowest = values.amin(-1)
    flat = values.amax(-1) - lowest <= 4 * torch.finfo(values.dtype).eps * lowest.abs()
    moving = (step > problem.resolution(state["anchor"]) / 2) & (step < math.inf)
    return flat | ~moving | (state["idle"] > PATIENCE * (1 + problem.manifold.dim / state["walkers"]))


def _generation(problem: Problem, state: State) -> tuple[Tensor, Tensor]:
    """Replaces the entries of ``state``. Returns the points ``(islands, walkers, *shape)`` and their values."""
    anchor, root, walkers = state["anchor"], state["root"], state["walkers"]
    islands, n, shape = len(root), root.shape[-1], problem.manifold.shape
    rates = _rates(walkers - 1, n, root.dtype, root.device)

    # The centre is a step away from the last one, like the samples, so that one retraction serves them all.
    z = problem.random.normal(islands, walkers // 2, n)
    z = torch.cat([z, -z if walkers % 2 else -z[:, 1:]], 1)
    offsets = torch.bmm(z, root) if n <= DENSE else z * root
    steps = torch.cat([state["shift"], state["shift"] + offsets], 1)
    starts = anchor.expand(walkers, *shape) if islands == 1 else anchor.repeat_interleave(walkers, 0)
    points, values = problem.objective(starts, steps.view(-1, n))[:2]
    points = points.reshape(islands, walkers, *shape)
    values = values.view(islands, walkers)

    in_centre, in_matrix = rates.weights[_ranks(problem, points[:, 1:], values[:, 1:])].unsqueeze(1).unbind(-1)
    path = torch.baddbmm(state["path"], in_centre, z, beta=rates.decay, alpha=rates.gain)
    if n <= DENSE:
        change = torch.baddbmm(torch.bmm(z.mT * in_matrix, z), path.mT, path, alpha=rates.rank_one)
        root = torch.baddbmm(root, change, root, beta=1 - rates.total)
    else:
        root = root * (torch.bmm(in_matrix, z * z) + rates.rank_one * path * path - rates.total).exp()
    length = torch.linalg.vector_norm(path, dim=-1, keepdim=True)
    growth = length.mul_(rates.growth / math.sqrt(n - 0.4)).sub_(rates.growth)  # E|N(0, I)|² is about n - 0.4
    state["root"] = root * growth.clamp_max_(LARGEST_LOG_GROWTH).exp_()
    state.update(anchor=points[:, 0], shift=torch.bmm(in_centre, offsets), path=path)
    state["generation"] += 1
    return points, values


def _ranks(problem: Problem, points: Tensor, values: Tensor) -> Tensor:
    """Walkers outside the region come last, the furthest out last of all."""
    if problem.region is None or not problem.region.has_levels:
        return values.argsort(-1).argsort(-1)
    order = problem.region.levels(points).amax(-1).argsort(-1)
    return order.gather(-1, values.gather(-1, order).argsort(dim=-1, stable=True)).argsort(-1)


class LocalCMAES(CMAES):
    """Many small populations from screened starts, as in BIPOP-CMA-ES, for basins that no trend leads to."""

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        count = 4 * 2 ** min(rounds, MOST_GROWTHS)
        return self.scatter(problem, count, problem.walkers or LOCAL_WALKERS)

    def scatter(self, problem: Problem, count: int, total: float) -> State:
        """Up to ``count`` islands for each problem, with up to ``total`` walkers."""
        walkers = min(population(problem), _fewest_walkers(problem) + 1)
        numbers = problem.manifold.noise_size**2
        count = int(max(1, min(count, total // walkers, LOCAL_NUMBERS // numbers, problem.capacity(4 * numbers))))
        steps = FIRST_STEP * problem.extent * LOCAL_RANGE ** -problem.random.uniform(problem.problems * count)
        return self.init(problem, problem.screen(count), steps, walkers)
