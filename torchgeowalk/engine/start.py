"""Finding walkers inside a region, spread by the reference law."""

import math
from collections.abc import Callable

import scipy.optimize
import torch
from torch import Tensor

from torchgeowalk.engine.choice import first_kernel, tune_step
from torchgeowalk.engine.engine import Engine
from torchgeowalk.engine.mixing import advance, report, settle
from torchgeowalk.engine.population import Population
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.manifolds import Euclidean
from torchgeowalk.regions import Ball
from torchgeowalk.target import HOT, Reference, Target


def hot_target(target: Target, init: Tensor | None) -> Target:
    """The target at infinite temperature, with a reference law if the uniform one is not at hand."""
    manifold, region = target.manifold, target.region
    target = target.plain().but(beta=torch.full_like(target.beta, HOT))
    if manifold.log_volume not in (None, math.inf) or any(
        isinstance(p, Ball) for p in getattr(region, "parts", [region])
    ):
        return target
    return target.but(reference=Reference.around(manifold, _seeds(target) if init is None else init))


def _seeds(target: Target) -> Tensor:
    """Points ``(1, k, *shape)`` that are likely to be inside."""
    manifold, region, beta = target.manifold, target.region, target.beta
    seeds = [] if region is None else region.hints()
    if region is not None and (walls := region.walls()):
        seeds = [_deepest(target, *walls)]
    return torch.stack(seeds or [manifold.base_point(beta.dtype, beta.device)]).unsqueeze(0)


def _deepest(target: Target, normals: Tensor, offsets: Tensor) -> Tensor:
    """The centre of a largest ball in the polytope, by linear programming."""
    flat, n = isinstance(target.manifold, Euclidean), normals.shape[1]
    table = torch.cat([normals, normals.norm(dim=-1, keepdim=True)], -1).double().cpu().numpy()
    bounds = [(None, None) if flat else (-1, 1)] * n + [(0, 1 + float(offsets.abs().max()))]
    solution = scipy.optimize.linprog([0] * n + [-1], table, offsets.double().cpu().numpy(), bounds=bounds)
    if not solution.success or solution.x[-1] <= 0:
        raise _no_interior(target, "Its constraints leave no room between them; remove one, or loosen b.")
    return target.manifold.projx(target.manifold.unflatten(normals.new_tensor(solution.x[:n])))


def _no_interior(target: Target, remedy: str) -> ValueError:
    return ValueError(f"No interior was found in {target.region or target.manifold}. {remedy}")


def _propose(engine: Engine, target: Target, count: int) -> tuple[Tensor, Tensor] | None:
    """Points ``(1, 1, count, *shape)`` and a mask of those that are draws of the reference law, if it has any."""
    manifold, random = target.manifold, engine.random
    if target.reference is None and target.region is not None and (drawn := target.region.propose(random, 1, 1, count)):
        return drawn
    if target.reference is not None and manifold.has_reference:
        x = target.reference.draw(random, 1, 1, count)
        return x, target.reference.energy(x).isfinite()
    if target.reference is None and manifold.compact:
        x = manifold.uniform(random.normal(1, 1, count, manifold.uniform_size))
        return x, torch.ones(1, 1, count, dtype=torch.bool, device=x.device)
    return None


def exact_draws(engine: Engine, target: Target, count: int, patience: float, search: float = 0) -> Tensor:
    """Up to ``count`` draws ``(k, *shape)`` of the reference law where the target has mass, by rejection.

    It gives up once more than ``patience`` proposals would be needed, but tries ``search`` while it has found none.
    """
    manifold, beta = target.manifold, target.beta
    found, have, tried = [manifold.cast(beta.new_zeros(0, *manifold.shape), beta.dtype, beta.device)], 0, 0
    largest = max(count, 2**21 // manifold.size)
    while have < count and not (tried and engine.out_of_time):
        needed = tried * count / (have + 3 * math.sqrt(have) + 3)
        if needed > patience and (have or tried >= search):
            break
        size = (
            count if not tried else min(largest, 4 * tried, math.ceil(1.2 * (count - have + 4) * tried / max(have, 1)))
        )
        drawn = _propose(engine, target, size)
        if drawn is None:
            break
        x = _valid(engine, target, drawn[0][drawn[1]])
        found.append(x)
        have, tried = have + len(x), tried + size
    return torch.cat(found)[:count]


def _valid(engine: Engine, target: Target, x: Tensor) -> Tensor:
    """Those of the points ``(k, *shape)`` that are inside, and have mass."""
    if len(x):
        x = x[target.inside(x[None, None])[0, 0]]
    if len(x) and target.function is not None:
        x = x[engine.evaluate(target, x[None, None]).energy[0, 0].isfinite()]
    return x


def hot_population(
    engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None, kernel: Callable[[Tensor], Kernel]
) -> Population:
    """Walkers that follow the law of a ``hot_target``. ``kernel`` picks their kernel, given their points."""
    x, weighted = _points(engine, target, islands, walkers, init)
    population = engine.populate(target, kernel(x), x)
    if weighted is None:
        tune_step(engine, population)
        weighted = settle(engine, population, folds=5)
    population.weighted = weighted
    return population


def starting_points(engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None) -> Tensor:
    """Points ``(1, islands, walkers, *shape)`` spread over the region, found without the target's function."""
    evaluations, observers, stages, engine.observers = engine.evaluations, engine.observers, engine.stages, []
    target = hot_target(target.but(function=None), init)
    # A shape cannot be learned from a handful of walkers.
    enough = walkers if target.region is None else max(walkers, math.ceil(256 / islands))
    x, weighted = _points(engine, target, islands, enough, init)
    if weighted is None:
        population = engine.populate(target, first_kernel(engine, target, x), x)
        for _ in range(6):
            advance(engine, population)
        x = population.state.point
    engine.evaluations, engine.observers, engine.stages = evaluations, observers, stages
    return x[:, :, :walkers].contiguous()


def _points(
    engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None
) -> tuple[Tensor, bool | None]:
    """Starts, and whether they follow the reference law: ``None`` if they still need a burn-in."""
    manifold, region, count = target.manifold, target.region, islands * walkers
    guided = region is not None and region.has_levels and not isinstance(target.level, Tensor)
    most = min(2**21, 2**27 // manifold.size)
    patience = 16 * count if guided else max(16 * count, most // 2 if target.function is None else most // 8)
    found = exact_draws(engine, target, count, patience, 0 if guided or init is not None else most)
    if len(found) == count:
        return found.reshape(1, islands, walkers, *manifold.shape), True
    if region is not None and guided and not region.connected:
        outcome = _close_in(engine, target, islands, walkers, init)
        if outcome is not None:
            x, weighted = outcome
            found = _valid(engine, target, x.flatten(0, 2))
            if len(found) == count:
                return x, weighted
    if len(found) < islands or (region is not None and region.connected):
        # A user's start may be next to a vertex, so a known centre is better.
        seeds = _valid(engine, target, _seeds(target)[0]) if init is None or guided else found[:0]
        if init is not None and not (len(seeds) and region is not None and region.connected):
            seeds = torch.cat([seeds, _valid(engine, target, init[0])])
        found = torch.cat([seeds, found, _valid(engine, target, _projections(engine, target))])
    if not len(found):
        if target.function is not None and (init is not None or region is None):
            raise ValueError(f"log_prob was -inf at every point tried on {region or manifold}. Give an init with mass.")
        raise _no_interior(target, "If it has one, give a point inside as init.")
    # Each island starts from one point, so that islands disagree if walkers cannot cross between the points.
    chosen = found[torch.arange(islands, device=found.device) * len(found) // islands]
    return scatter(engine, target, chosen[None, :, None].expand(1, islands, walkers, *manifold.shape)), None


def _projections(engine: Engine, target: Target) -> Tensor:
    """On a manifold with no draws, points that may lie in each of its pieces."""
    manifold, random = target.manifold, engine.random
    x = manifold.unflatten(random.normal(32, manifold.size) * 10 ** (2 * random.uniform(32, 1) - 1))
    return x[:0] if manifold.exact or manifold.has_reference else manifold.projx(x)


def scatter(engine: Engine, target: Target, x: Tensor) -> Tensor:
    """Part walkers that start at one point for each island, so that a shape can be learned from them."""
    manifold = target.manifold
    population = engine.populate(target, GeodesicWalk(), x.contiguous(), alone=True)
    eps, moves = torch.finfo(target.beta.dtype).eps, torch.zeros_like(population.state.energy)
    for _ in range(40):
        moves += 5 * engine.move(population, 5, tune=True, compile=False).acceptance
        if moves.mean(-1).min() > 4 or engine.out_of_time:
            break
    state = population.state
    if not engine.out_of_time and (state.point - x).abs().max() <= eps * eps + 4 * eps * x.abs().mean():
        raise _no_interior(
            target,
            "Walkers cannot move from the start. Give an init off the boundary, or use dtype=torch.float64 if the "
            "region is too thin for this precision. For a surface, use gw.LevelSet.",
        )
    # Next to a vertex, steps are tiny. But there the region is a cone, so distances from the start can be doubled.
    for _ in range(0 if target.region is None or target.beta.max() > HOT * 2 or not manifold.exact else 60):
        further = engine.evaluate(population.target, manifold.projx(2 * state.point - x), fallback=state.point)
        fits = population.target.rise(state, further) < 0.1
        if fits.float().mean() < 0.3 or (further.point - x).abs().max() > 1:
            break
        state = further.where(fits, state)
    return state.point


def _close_in(
    engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None
) -> tuple[Tensor, bool] | None:
    """Descend on the violation: lower the allowed level by stages, keeping the half of the walkers below it.

    Separate pieces of the region keep their true shares. Returns ``None`` if the level does not reach 0.
    """
    region = target.region
    assert region is not None
    loose = target.but(function=None, level=torch.full_like(target.beta, torch.finfo(target.beta.dtype).max))
    # Relaxed this far, only the region's oracles, if any, constrain the walkers.
    x, weighted = _points(engine, loose, islands, walkers, init)
    population = engine.populate(loose, first_kernel(engine, loose, x), x)
    population.weighted = bool(weighted)
    if weighted is None:
        population.weighted = settle(engine, population)
    first = last = float(region.levels(x).amax(-1).median())
    eps, stalled, limit = torch.finfo(target.beta.dtype).eps, 0, engine.work + 60

    def lower_level(population: Population) -> tuple[Target, Tensor]:
        levels = region.levels(population.state.point).amax(-1)
        level = levels.median().clamp_min(0).expand(1, 1, 1).clone()
        below = levels <= level
        if not below.any(-1).all():  # an island with no walker left takes another's, and is no longer independent
            alive, own = below.any(-1)[0], torch.arange(islands, device=below.device)
            donors = torch.where(alive, own, own[alive][own % int(alive.sum())])
            population.state, below = population.state.map(lambda field: field[:, donors]), below[:, donors]
            population.weighted = False
        return population.target.but(level=level), below.to(levels.dtype).log()

    while stalled < 8 and engine.work < limit and not engine.out_of_time:
        report(engine, population, "finding the region", advance(engine, population, lower_level)[0])
        level = float(population.target.level)
        if level == 0:
            x = population.state.point
            return (x, population.weighted) if region.levels(x).amax(-1).median() < 0 or first <= 0 else None
        stalled = stalled + 1 if level > last * (1 - 1e-4) or level < first * eps * eps else 0
        last = level
    return None
