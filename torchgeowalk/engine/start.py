"""Finding walkers inside a region, spread by the reference law."""

import math
from collections.abc import Callable
from dataclasses import replace

import scipy.optimize
import torch
from torch import Tensor

from torchgeowalk.engine.choice import first_kernel, tune_step
from torchgeowalk.engine.closing import lower_level, penalise
from torchgeowalk.engine.draws import exact_draws, valid
from torchgeowalk.engine.engine import Engine
from torchgeowalk.engine.mixing import settle, stay
from torchgeowalk.engine.population import Population
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.manifolds import Euclidean
from torchgeowalk.randomness import Randomness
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
    seeds = _seeds(target) if init is None else init
    reference = Reference.around(manifold, seeds.expand(target.problems, *seeds.shape[1:]))
    lost = init is None and region is not None and region.has_levels and not region.connected
    return target.but(reference=_reaching(target, reference) if lost and manifold.has_reference else reference)


def _reaching(target: Target, reference: Reference) -> Reference:
    """The reference law, widened for as long as that brings its draws nearer to a region that they miss."""
    assert target.region is not None
    random, best, lowest = Randomness(0, target.beta.dtype, target.beta.device), reference, math.inf
    for _ in range(12 if (target.manifold.curvature or (0,))[0] >= 0 and target.manifold.free_size else 0):
        levels = target.region.levels(reference.draw(random, target.problems, 1, 512)).amax(-1)
        level = float(levels.nan_to_num(math.inf).amin(-1).max())
        if level > lowest:
            break
        best, lowest, reference = reference, level, replace(reference, scale=5 * reference.scale)
        if level <= 0:
            break
    return best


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


def hot_population(
    engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None, kernel: Callable[[Tensor], Kernel]
) -> Population:
    """Walkers that follow the law of a ``hot_target``. ``kernel`` picks their kernel, given their points."""
    x, weighted = _points(engine, target, islands, walkers, init)
    engine.journal.witness(x)
    population = engine.populate(target, kernel(x), x)
    if weighted is None:
        tune_step(engine, population)
        weighted = settle(engine, population, folds=5)
    population.weighted = weighted
    return population


def starting_points(engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None) -> Tensor:
    """Points ``(1, islands, walkers, *shape)`` spread over the region, found without the target's function."""
    target = hot_target(target.but(function=None), init)
    # A shape cannot be learned from a handful of walkers.
    enough = walkers if target.region is None else max(walkers, math.ceil(256 / islands))
    with engine.aside():
        x, weighted = _points(engine, target, islands, enough, init)
        return (_disperse(engine, target, x) if weighted is None else x)[:, :, :walkers].contiguous()


def _disperse(engine: Engine, target: Target, x: Tensor) -> Tensor:
    """Starts need to be spread, and not to be uniform."""
    population = engine.populate(target, first_kernel(engine, target, x), x)
    population.steps = 1 if population.kernel.uses_gradient else 2 * population.steps
    for _ in range(8):
        before = _spread(population)
        engine.stage(population, stay)
        if population.kernel.uses_gradient and (_spread(population) < 1.15 * before).all():
            break
    return population.state.point


def _spread(population: Population) -> Tensor:
    return population.target.manifold.features(population.state.point).flatten(1, 2).var(1).sum(-1)


def _points(
    engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None
) -> tuple[Tensor, bool | None]:
    """Starts, and whether they follow the reference law: ``None`` if they still need a burn-in."""
    manifold, region, count = target.manifold, target.region, islands * walkers
    guided = region is not None and region.has_levels and not isinstance(target.level, Tensor)
    most = min(2**21, 2**27 // (manifold.size * target.problems))
    patience = 16 * count if guided else max(16 * count, most // 2 if target.function is None else most // 8)
    found = exact_draws(engine, target, count, patience, 0 if guided or init is not None else most)
    if found.least == count:
        return found.points.unflatten(1, (islands, walkers)), True
    if region is not None and guided and not region.connected:
        outcome = _close_in(engine, target, islands, walkers, init)
        if outcome is not None:
            found = valid(engine, target, outcome[0].flatten(1, 2))
            if found.least == count:
                return outcome
    connected = region is not None and region.connected
    if found.least < islands or connected:
        # A user's start may be next to a vertex, so a known centre is better.
        if init is None or guided:
            found = valid(engine, target, _seeds(target)) + found
        if init is not None and not (connected and found.least):
            found = valid(engine, target, init) + found
        if not (manifold.exact or manifold.has_reference):
            found += valid(engine, target, _projections(engine, target))
    if not found.least and engine.out_of_time:
        raise ValueError("max_seconds ran out before any point of the region was found. Raise it, or give init.")
    if not found.least:
        which = f" for problem {int(found.counts.argmin())}" if target.batch else ""
        if target.function is not None and (init is not None or region is None):
            raise ValueError(f"log_prob was -inf at every point tried{which}. Give an init where it is finite.")
        raise _no_interior(target, f"If it has one{which}, give a point inside as init.")
    # Each island starts from one point, so that islands disagree if walkers cannot cross between the points.
    return scatter(engine, target, found.spread(islands).unsqueeze(2).expand(-1, -1, walkers, *manifold.shape)), None


def _projections(engine: Engine, target: Target) -> Tensor:
    """On a manifold with no draws, points that may lie in each of its pieces."""
    manifold, random = target.manifold, engine.random
    x = manifold.unflatten(random.normal(32, manifold.size) * 10 ** (2 * random.uniform(32, 1) - 1))
    return manifold.projx(x).unsqueeze(0)


def scatter(engine: Engine, target: Target, x: Tensor) -> Tensor:
    """Part walkers that start at one point for each island, so that a shape can be learned from them."""
    population = engine.populate(target, GeodesicWalk(), x.contiguous(), alone=True)
    eps, moves = torch.finfo(target.beta.dtype).eps, torch.zeros_like(population.state.energy)
    for _ in range(40):
        moves += 5 * engine.move(population, 5, tune=True, compile=False).acceptance
        if moves.mean(-1).min() > 5 or engine.out_of_time:
            break
    if not engine.out_of_time and (population.state.point - x).abs().max() <= eps * eps + 4 * eps * x.abs().mean():
        raise _no_interior(
            target,
            "Walkers cannot move from the start. Give an init off the boundary, or use dtype=torch.float64 if the "
            "region is too thin for this precision. For a surface, use gw.LevelSet.",
        )
    return population.state.point


def _close_in(
    engine: Engine, target: Target, islands: int, walkers: int, init: Tensor | None
) -> tuple[Tensor, bool] | None:
    """Points inside, from points spread over the region with its levels relaxed, and whether they follow the law."""
    loose = target.but(function=None, level=torch.full_like(target.beta, torch.finfo(target.beta.dtype).max))
    # Relaxed this far, only the region's oracles, if any, constrain the walkers.
    x, weighted = _points(engine, loose, islands, walkers, init)
    population = engine.populate(loose, first_kernel(engine, loose, x), x)
    population.weighted = settle(engine, population) if weighted is None else weighted
    return penalise(engine, population) or lower_level(engine, population)
