"""The basins of a ``Sublevel`` region's level, found by descents, and the shape of one, found along rays."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.calls import Call
from torchgeowalk.minimize import descend
from torchgeowalk.regions import Region, Sublevel
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.mode_seeds import mode_seeds
from torchgeowalk.sampling.modes import is_joined
from torchgeowalk.smc import ISLANDS
from torchgeowalk.smc.initialization import hot_target, starting_points
from torchgeowalk.smc.probes import has_normals
from torchgeowalk.smc.rejection import exact_draws
from torchgeowalk.smc.surfaces import farthest_apart, surface_points
from torchgeowalk.target import Reference, State, Target

LEAST_DIM = 24  # below this, walls cost little
DESCENTS, DESCENT_NUMBERS = (64, 256), 2**13  # from spread starts: the fewest and the most, and their coordinates
SCREENED, SCREENED_NUMBERS, STEEPEST = 2**14, 2**20, 16  # draws, of which the steepest may lead to a narrow basin
NEAREST = 1e-3  # of the reference law's width: the starts have every scale down to this
ITERATIONS_PER_DIM = 24  # of a descent at most: enough for kinks, and for axes that differ a millionfold
LAST_ITERATIONS, LEAST_FALL = 12, 1e-3  # in which one that ended outside shows that it is at no minimum
BISECTIONS, LENGTHS = 18, (1e-18, 1e18)  # of rays from the deepest point, which find the wall to 0.03%
SECANT = 0.02  # the log of the ratio of two lengths, between which a ray's slope is taken
BEYOND = 2.0, 100.0  # multiples of the way to the wall at which the density must have fallen faster than volume grows
PILOT_WALKERS, WALKERS_PER_DIM, FEWEST_EACH = 256, 3, 4  # from which a dense preconditioner is learned; in an island
PIECES = 16  # minima, far apart, that are handed to a run which keeps the wall


@dataclass(frozen=True)
class SoftWall:
    """The log density."""

    region: Region
    steepness: float

    def __call__(self, x: Tensor) -> Tensor:
        return (-self.steepness * self.region.levels(x)[..., 0]).nan_to_num(-math.inf, math.inf, -math.inf)


def deepest_points(call: Call) -> Tensor | None:
    """Where descents of the level end, ``(k, *shape)``, the lowest first. ``None`` if the wall must stay."""
    context, target, manifold = call.driver, call.target, call.target.manifold
    if not isinstance(target.region, Sublevel) or target.function or target.batch or manifold.dim < LEAST_DIM:
        return None
    count = min(max(DESCENT_NUMBERS // manifold.size, DESCENTS[0]), DESCENTS[1])
    x = _starts(context, target, count)
    x = (x if call.init is None else torch.cat([call.init[:, :: math.ceil(call.init.shape[1] / count)], x], 1))[:, None]
    if not has_normals(target, x):
        return None
    soft = soft_target(target, 1.0)
    if manifold.has_reference:
        draws = min(SCREENED, SCREENED_NUMBERS // manifold.size)
        x = torch.cat([x, mode_seeds(context, soft, hot_target(soft, None), draws, STEEPEST)[:, None]], 2)
    x, levels = descend(context, soft, x, ITERATIONS_PER_DIM * manifold.dim)
    if not (levels < 0).any() or (levels == -math.inf).any():
        return None
    wanted = levels < 0
    if (outside := ~wanted & levels.isfinite()).any():  # those that still fall may be on their way to another piece
        later = descend(context, soft, x[outside][None, None], LAST_ITERATIONS)[1]
        wanted[outside] = later.flatten() < (1 - LEAST_FALL) * levels[outside]
    x = x[wanted][levels[wanted].argsort()]
    return torch.cat([x, -x[:1][target.inside(-x[:1])]]) if manifold.antipodal else x


def _starts(context: Context, target: Target, count: int) -> Tensor:
    """Points ``(1, count, *shape)`` all over the manifold. From afar, only the flattest piece would be seen."""
    if (x := surface_points(target, count)) is not None:
        return x
    hot = hot_target(target, None).but(region=None)
    if not target.manifold.has_reference:
        return starting_points(context, hot, 1, count, None)[0]
    if not isinstance(hot.reference, Reference):
        return exact_draws(context, hot, count, math.inf).points
    scale = hot.reference.scale * NEAREST ** context.random.uniform(count, 1)
    return replace(hot.reference, scale=scale).draw(context.random, 1, 1, count)[:, 0]


def soft_target(target: Target, steepness: float) -> Target:
    assert target.region is not None
    return target.but(region=None, function=SoftWall(target.region, steepness))


def starting_at(call: Call, minima: Tensor | None) -> Call:
    """The call with starts in each piece that was found, for a run that keeps the wall."""
    if minima is None:
        return call
    manifold, inside = call.target.manifold, call.target.inside(minima)
    x = manifold.unflatten(farthest_apart(manifold.flatten(minima)[None], inside[None], PIECES))
    return replace(call, init=x if call.init is None else torch.cat([call.init, x], 1))


def survey_basin(call: Call, minima: Tensor) -> tuple[Tensor, float] | None:
    """Where rays from the deepest point meet the wall, as walkers, and how fast the log volume grows with the level.

    ``None`` if the minima are in separate basins, or the level does not rise enough to hold the walkers.
    """
    context, manifold, unit = call.driver, call.target.manifold, soft_target(call.target, 1.0)
    each = max(FEWEST_EACH, math.ceil((call.walkers or max(PILOT_WALKERS, WALKERS_PER_DIM * manifold.dim)) / ISLANDS))
    center = minima[0].expand(1, ISLANDS, each, *manifold.shape)
    directions = context.random.normal(1, ISLANDS, each, manifold.noise_size) / math.sqrt(manifold.dim)

    def along(lengths: Tensor) -> State:
        x, log_jacobian = manifold.walk(center, lengths.unsqueeze(-1) * directions)
        reached = unit.inside(x) & torch.as_tensor(log_jacobian, device=x.device).isfinite()
        state = smc.evaluate(context, unit, torch.where(manifold.per_point(reached), x, center))
        return state._replace(energy=torch.where(reached, state.energy, math.inf))

    longest = min(manifold.injectivity_radius or math.inf, LENGTHS[1])
    inner, outer = (torch.full_like(directions[..., 0], length) for length in (LENGTHS[0], longest))
    depth = -along(inner).energy
    for _ in range(BISECTIONS):
        middle = inner.sqrt() * outer.sqrt()
        inside = along(middle).energy <= 0
        inner, outer = torch.where(inside, middle, inner), torch.where(inside, outer, middle)
    wall, before = along(inner), along(inner * math.exp(-SECANT))
    powers = ((wall.energy + depth) / (before.energy + depth)).log() / SECANT
    steepness = float((_growth(manifold.dim, manifold.curvature, inner) / (powers * depth)).nanmedian())
    if not (0 < steepness < math.inf and outer.median() < longest):
        return None
    for multiple in () if manifold.compact else BEYOND:
        if steepness * along(multiple * inner).energy.median() < manifold.dim * math.log(multiple):
            return None
    return (wall.point, steepness) if _in_one_basin(context, soft_target(call.target, steepness), minima) else None


def _growth(dim: int, curvature: tuple[float, float] | None, radius: Tensor) -> Tensor:
    """Roughly, the power of its radius as which a ball's volume grows."""
    if curvature is None or curvature[0] != curvature[1] or not curvature[0]:
        return torch.full_like(radius, dim)
    angle = radius * math.sqrt(abs(curvature[0]))
    return dim * angle / (angle.tan() if curvature[0] > 0 else angle.tanh())


def _in_one_basin(context: Context, soft: Target, minima: Tensor) -> bool:
    energies = smc.evaluate(context, soft, minima[None, None]).energy[0]
    if soft.manifold.interpolate(minima[0], minima[0], energies[0, 0] * 0) is not None:
        return bool(is_joined(context, soft, minima[0], minima[None], energies).all())
    # With no paths to test, descents must agree on the point: to far less than the way to the wall.
    return bool(energies.max() - energies.min() < 1)
