"""Finding walkers inside a region, spread by the reference law."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.manifolds.equations import scattered
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Ball
from torchgeowalk.regions.base import parts
from torchgeowalk.regions.presolve import deepest_point
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.adaptation import burn_in
from torchgeowalk.smc.moves import move, populate, tune_step
from torchgeowalk.smc.paths import stay
from torchgeowalk.smc.population import Population
from torchgeowalk.smc.rejection import exact_draws, valid
from torchgeowalk.smc.selection import first_kernel
from torchgeowalk.smc.splitting import multilevel_splitting, temper_penalty
from torchgeowalk.smc.surfaces import FAR_SCALES, NEAR_SCALES, RETURNED, surface_points
from torchgeowalk.smc.transition import step
from torchgeowalk.target import HOT, Reference, Target

WIDENING, MOST_WIDENINGS, WIDENING_DRAWS = 5, 12, 512  # of a reference law that misses the region: out to 1e9
MOST_DOUBLINGS = 40  # of the reach along an axis: a wall that is further off stands for none
LONG_BURN_IN = 5  # correlation times, for walkers that do not start from exact draws
COVARIANCE_WALKERS = 256  # a preconditioner cannot be learned from fewer
DISPERSING_STAGES, SPREADING = 8, 1.15  # starts are dispersed while a stage widens their variance by this factor
CHEAP_REJECTION = 16  # proposals for each draw, up to which rejection beats a walk
MOST_PROPOSALS, MOST_PROPOSED_NUMBERS = 2**21, 2**27  # in the search for an oracle's region: about a second's work
COSTLIER_FUNCTION = 8  # the search is so many times shorter if it must call the function too
PROJECTIONS, SURFACE_SEEDS = 32, 16  # random points projected on a manifold that has no draws; and those in a region
SCATTER_MOVES, SCATTER_ROUNDS = 5, 40  # accepted moves that part the walkers, and rounds of as many steps allowed


def hot_target(target: Target, init: Tensor | None) -> Target:
    """The target at infinite temperature, with a reference law if the uniform one is not at hand."""
    manifold, region = target.manifold, target.region
    target = target.plain().but(beta=torch.full_like(target.beta, HOT))
    in_ball = any(isinstance(part, Ball) for part in getattr(region, "sections", None) or parts(region))
    if manifold.log_volume not in (None, math.inf) or in_ball:
        return target
    seeds = _seeds(target) if init is None else init
    reference = Reference.around(manifold, seeds.expand(target.problems, *seeds.shape[1:]))
    if region is not None and not target.sampling and manifold.has_reference and has_flat_ends(target):
        reference = _widened_to_walls(target, reference)
    lost = init is None and region is not None and region.has_levels and not region.connected
    return target.but(reference=_widened_to_reach(target, reference) if lost and manifold.has_reference else reference)


def _widened_to_walls(target: Target, reference: Reference) -> Reference:
    """As wide as the region along each axis that it bounds on both sides: a minimum may lie anywhere inside."""
    manifold, center = target.manifold, reference.center
    if center.numel() * manifold.size > MOST_PROPOSED_NUMBERS // MOST_DOUBLINGS:
        return reference
    z = Randomness(0, center.dtype, center.device).normal(manifold.uniform_size)
    axes = torch.eye(manifold.free_size, dtype=center.dtype, device=center.device)
    scale, lengths = reference.scale, reference.scale.unsqueeze(-1)
    going = torch.ones_like(center, dtype=torch.bool).repeat(1, 2, 1, 1)
    for _ in range(MOST_DOUBLINGS):
        steps = (lengths * axes)[:, 0]
        free = center + torch.cat([steps, -steps], 1)
        going &= target.inside(manifold.assemble(free, z.expand(*free.shape[:-1], -1))).unsqueeze(2)
        if not going.any():
            break
        scale = torch.where(going.any(1, keepdim=True), lengths[..., 0], scale)
        lengths = 2 * lengths
    return replace(reference, scale=torch.where(going.any(1, keepdim=True), reference.scale, scale))


def _widened_to_reach(target: Target, reference: Reference) -> Reference:
    """The reference law, widened for as long as that brings its draws nearer to a region that they miss."""
    assert target.region is not None
    if not has_flat_ends(target):
        return reference
    random = Randomness(0, target.beta.dtype, target.beta.device)
    best = reference
    lowest = math.inf
    for _ in range(MOST_WIDENINGS):
        levels = target.region.levels(reference.draw(random, target.problems, 1, WIDENING_DRAWS)).amax(-1)
        level = float(levels.nan_to_num(math.inf).amin(-1).max())
        if level > lowest:
            break
        best, lowest = reference, level
        reference = replace(reference, scale=WIDENING * reference.scale)
        if level <= 0:
            break
    return best


def has_flat_ends(target: Target) -> bool:
    """Whether there are unbounded coordinates, and volume grows slowly enough in them for a Gaussian to be widened."""
    manifold = target.manifold
    return manifold.free_size > 0 and (manifold.curvature is None or manifold.curvature[0] >= 0)


def _seeds(target: Target) -> Tensor:
    """Points ``(problems or 1, k, *shape)`` that are likely to be inside."""
    manifold, region, beta = target.manifold, target.region, target.beta
    if (points := surface_points(target, SURFACE_SEEDS)) is not None:
        return points
    seeds = [] if region is None else region.hints()
    if region is not None and not seeds and (walls := region.walls()):
        seeds = [_deepest(target, *walls)]
    return torch.stack(seeds or [manifold.base_point(beta.dtype, beta.device)]).unsqueeze(0)


def _deepest(target: Target, normals: Tensor, offsets: Tensor) -> Tensor:
    """The centre of a largest ball in the polytope, by linear programming."""
    parametrization = target.manifold.parametrization()
    assert parametrization is not None
    q = deepest_point(*(part.double().cpu().numpy() for part in (normals, offsets)))
    return parametrization.lower(normals.new_tensor(q))[0]


def _no_interior(target: Target, remedy: str) -> ValueError:
    return ValueError(f"No interior was found in {target.region or target.manifold}. {remedy}")


def hot_population(
    context: Context,
    target: Target,
    islands: int,
    walkers: int,
    init: Tensor | None,
    kernel: Callable[[Tensor], Kernel],
) -> Population:
    """Walkers that follow the law of a ``hot_target``. ``kernel`` picks their kernel, given their points."""
    x, weighted = _points(context, target, islands, walkers, init)
    population = populate(context, target, kernel(x), x)
    if weighted is None:
        tune_step(context, population)
        weighted = burn_in(context, population, LONG_BURN_IN)
    population.weighted = weighted
    return population


def starting_points(context: Context, target: Target, islands: int, walkers: int, init: Tensor | None) -> Tensor:
    """Points ``(1, islands, walkers, *shape)`` spread over the region, found without the target's function."""
    target = hot_target(target.but(function=None), init)
    enough = walkers if target.region is None else max(walkers, math.ceil(COVARIANCE_WALKERS / islands))
    with context.uncounted():
        x, weighted = _points(context, target, islands, enough, init)
        return (_disperse(context, target, x) if weighted is None else x)[:, :, :walkers].contiguous()


def _disperse(context: Context, target: Target, x: Tensor) -> Tensor:
    """Starts need to be spread, and not to be uniform."""
    population = populate(context, target, first_kernel(context, target, x), x)
    population.steps = 1 if population.kernel.uses_gradient else 2 * population.steps
    for _ in range(DISPERSING_STAGES):
        before = _spread(population)
        step(context, population, stay)
        if population.kernel.uses_gradient and (_spread(population) < SPREADING * before).all():
            break
    return population.state.point


def _spread(population: Population) -> Tensor:
    return population.target.manifold.features(population.state.point).flatten(1, 2).var(1).sum(-1)


def _points(
    context: Context, target: Target, islands: int, walkers: int, init: Tensor | None
) -> tuple[Tensor, bool | None]:
    """Starts, and whether they follow the reference law: ``None`` if they still need a burn-in."""
    manifold, region, count = target.manifold, target.region, islands * walkers
    guided = region is not None and region.has_levels and not isinstance(target.level, Tensor)
    most = min(MOST_PROPOSALS, MOST_PROPOSED_NUMBERS // (manifold.size * target.problems))
    patience = CHEAP_REJECTION * count
    if not guided:
        patience = max(patience, most // (2 if target.function is None else COSTLIER_FUNCTION))
    found = exact_draws(context, target, count, patience, 0 if guided or init is not None else most)
    if found.least == count:
        return found.points.unflatten(1, (islands, walkers)), True
    if guided and (starts := surface_points(target, islands)) is not None:
        found = valid(context, target, starts)
        found = found if init is None else valid(context, target, init[:, : islands // 2]) + found
        if found.least:
            return _one_start_each(context, target, found.spread(max(islands, found.least))[:, :islands], walkers), None
    if region is not None and guided and not region.connected:
        outcome = _enter(context, target, islands, walkers, init)
        if outcome is not None:
            found = valid(context, target, outcome[0].flatten(1, 2))
            if found.least == count:
                return outcome
    connected = region is not None and region.connected
    if found.least < islands or connected:
        # A user's start may be next to a vertex, so a known centre is better.
        if init is None or guided:
            found = valid(context, target, _seeds(target)) + found
        if init is not None and not (connected and found.least):
            found = valid(context, target, init) + found
        if not (manifold.exact or manifold.has_reference):
            found += valid(context, target, projections(context, target))
    if not found.least:
        which = f" for problem {int(found.counts.argmin())}" if target.batch else ""
        if target.function is not None and (init is not None or region is None):
            raise ValueError(f"log_prob was -inf at every point tried{which}. Give an init where it is finite.")
        raise _no_interior(target, f"If it has one{which}, give a point inside as init.")
    return _one_start_each(context, target, found.spread(islands), walkers), None


def _one_start_each(context: Context, target: Target, starts: Tensor, walkers: int) -> Tensor:
    """Each island starts from one point, so that islands disagree if walkers cannot cross between the points."""
    return scatter(context, target, starts.unsqueeze(2).expand(-1, -1, walkers, *target.manifold.shape))


def any_points(context: Context, target: Target, init: Tensor | None) -> Tensor:
    """Points ``(problems, k, *shape)`` with mass, found at once, for a run that had no time to start."""
    hot = hot_target(target, init)
    found = valid(context, hot, _seeds(hot) if init is None else init) + exact_draws(
        context, hot, PROJECTIONS, PROJECTIONS
    )
    if not found.least:
        raise ValueError("max_seconds ran out before any point of the region was found. Raise it, or give init.")
    return found.spread(found.least)


def projections(context: Context, target: Target) -> Tensor:
    """On a manifold with no draws, points that may lie in each of its pieces."""
    manifold, random = target.manifold, context.random

    def projected(low: float, high: float) -> tuple[Tensor, Tensor]:
        flat = scattered(random, low, high, PROJECTIONS, manifold.size)
        x = manifold.projx(manifold.unflatten(flat))
        return x, manifold.flatten(x).norm(dim=-1) < RETURNED * flat.norm(dim=-1)

    near, (far, returned) = projected(*NEAR_SCALES)[0], projected(*FAR_SCALES)
    return torch.cat([near, far[returned]]).unsqueeze(0)


def scatter(context: Context, target: Target, x: Tensor) -> Tensor:
    """Part walkers that start at one point for each island, so that a preconditioner can be learned from them."""
    population = populate(context, target, GeodesicWalk(), x.contiguous(), alone=True)
    eps, moves = torch.finfo(target.beta.dtype).eps, torch.zeros_like(population.state.energy)
    for _ in range(SCATTER_ROUNDS):
        moves += SCATTER_MOVES * move(context, population, SCATTER_MOVES, tune=True).acceptance
        if moves.mean(-1).min() > SCATTER_MOVES:
            break
    if (population.state.point - x).abs().max() <= eps * eps + 4 * eps * x.abs().mean():
        raise _no_interior(
            target,
            "Walkers cannot move from the start. Give an init off the boundary, or use dtype=torch.float64 if the "
            "region is too thin for this precision. For a surface, use gw.LevelSet.",
        )
    return population.state.point


def _enter(
    context: Context, target: Target, islands: int, walkers: int, init: Tensor | None
) -> tuple[Tensor, bool] | None:
    """Points inside, from points spread over the region with its levels relaxed, and whether they follow the law."""
    loose = target.but(function=None, level=torch.full_like(target.beta, torch.finfo(target.beta.dtype).max))
    # Relaxed this far, only the region's oracles, if any, constrain the walkers.
    x, weighted = _points(context, loose, islands, walkers, init)
    population = populate(context, loose, first_kernel(context, loose, x), x)
    population.weighted = burn_in(context, population) if weighted is None else weighted
    return temper_penalty(context, population) or multilevel_splitting(context, population)
