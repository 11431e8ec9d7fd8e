"""Points of every size on an unbounded space, and the descents from them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.manifolds import Manifold, linalg
from torchgeowalk.minimize.bfgs import descent_paths
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.failures import raise_at
from torchgeowalk.sampling.modes import is_joined
from torchgeowalk.smc.moves import values
from torchgeowalk.target import Target
from torchgeowalk.target.evaluation import FAILURES

SCALES = 1e-2, 1e4  # of the first starts. Descents lead beyond these, and later starts take the modes' own units
BANDS, BAND_POINTS = 8, 16  # bands of scale, each of which gives its own starts, and the points tried in each
RETRIES, WIDER = 3, 10.0  # if none has mass: further tries, each with four times the points over a wider range
ITERATIONS, ITERATIONS_PER_DIM, MOST_ITERATIONS = 60, 6, 300  # of a descent; Newton's method finishes it
TOLERANCE = 0.01  # nats that a descent may leave ungained
UNSEEN_NUMBERS = 2**12  # taken as the cost of a function that torch cannot follow, which may loop over its points
DEPTH, DEPTH_PER_DIM = 50, 10  # nats below the highest peak, which a width e¹⁰ times as great would not make up


def flat_coordinates(manifold: Manifold) -> list[bool]:
    """Which of the free coordinates are those of a vector space, and so may have any unit and origin."""
    if manifold.flat or not hasattr(manifold, "parts"):
        return [manifold.flat] * manifold.free_size
    return [flag for part in manifold.parts for flag in flat_coordinates(part)] * manifold.copies


def log_spaced(random: Randomness, count: int, low: float, high: float) -> Tensor:
    """A column of rising scales."""
    return torch.logspace(math.log10(low), math.log10(high), count, dtype=random.dtype, device=random.device)[:, None]


def of_every_size(random: Randomness, manifold: Manifold, given: Tensor, count: int, low: float, high: float) -> Tensor:
    """Points at rising scales, half around the origin and half around the ``given`` ones ``(k, *shape)``."""
    flat = torch.tensor(flat_coordinates(manifold), device=random.device)
    scales = log_spaced(random, count, low, high)
    offsets = torch.where(flat, scales, scales.clamp_max(1)) * random.normal(count, manifold.free_size)
    centers = manifold.free(given)[0][random.integers(len(given), count)] * (random.uniform(count, 1) < 0.5)
    return manifold.assemble(centers + offsets, random.normal(count, manifold.uniform_size))


def first_starts(context: Context, target: Target, init: Tensor | None, count: int) -> Tensor:
    """About ``count`` points ``(k, *shape)`` with mass, around the origin and ``init``, the highest band first."""
    manifold, random, (low, high) = target.manifold, context.random, SCALES
    given = manifold.base_point(random.dtype, random.device)[None] if init is None else init[0]
    for attempt in range(RETRIES + 1):
        size = BANDS * BAND_POINTS * 4**attempt
        x = of_every_size(random, manifold, given, size, low / WIDER**attempt, high * WIDER**attempt)
        # Every second point of a band is taken as it comes, since the highest may all lie in one basin.
        energies = energies_at(context, target.but(finest=4**attempt), x, given[0]).view(BANDS, -1)
        order = torch.stack([energies.argsort(), (~energies.isfinite()).byte().argsort(stable=True)], -1).flatten(1)
        order = (order + energies.shape[1] * torch.arange(BANDS, device=x.device)[:, None])[energies.amin(-1).argsort()]
        order = order.T.flatten()
        order = order[energies.flatten()[order].isfinite()][:count]
        if init is not None:
            given = given[energies_at(context, target, given, given[0]).isfinite()]
            if len(given):
                return x[order] if len(order) else given[:count]
            given = init[0]
        if len(order):
            return x[order]
        _raise_if_broken(context, target, x)
    raise_at(context, target, given[0], "and has no finite value at any point tried. Give an init where it has one")


def energies_at(context: Context, target: Target, x: Tensor, stand_in: Tensor) -> Tensor:
    x = torch.where(target.manifold.per_point(target.inside(x)), x, stand_in)
    return smc.evaluate(context, target.plain(), x[None, None]).energy[0, 0]


def _raise_if_broken(context: Context, target: Target, x: Tensor) -> None:
    """A function that raises at every point has a fault of its own, which the user should see as it is."""
    if not target.fails(x[None, None, :BAND_POINTS]).all():
        return
    try:
        values(context, target, x[None, None])
    except FAILURES as error:
        error.add_note(
            "log_prob failed at every point tried. If it works only in part of the space, give an init there."
        )
        raise


class Descents(NamedTuple):
    #: Along the way, ``(stages, starts, *shape)``, and their energies. The last stage holds the ends.
    paths: Tensor
    energies: Tensor
    #: For each start, the index of the lowest end that no ridge parts from its own; -1 if it was not worth asking.
    basins: Tensor


def descend_from(context: Context, target: Target, x: Tensor, given: int, most: int, best: float) -> Descents:
    """Tell at most ``most`` basins apart, beside those of the first ``given`` starts. ``best`` is the lowest so far."""
    plain, dim = target.plain(), target.manifold.dim
    iterations = min(ITERATIONS + ITERATIONS_PER_DIM * dim, MOST_ITERATIONS)
    paths, energies = descent_paths(context, plain, x, iterations, TOLERANCE)
    ends, heights = paths[-1], energies[-1]
    index = torch.arange(len(x), device=x.device)
    basins = torch.full_like(index, -1)
    left = (index < given) | (heights < min(best, float(heights.min())) + DEPTH + DEPTH_PER_DIM * dim)
    left &= heights.isfinite()
    while left.any():
        others = index[left]
        peak = others[heights[others].argmin()]
        joined = is_joined(context, plain, ends[peak], ends[None, others], heights[None, others])[0]
        basins[others[joined | (others == peak)]] = peak
        most -= 1
        left &= (basins < 0) & ((index < given) | (most > 0))
    return Descents(paths, energies, basins)


def with_differences(context: Context, target: Target) -> Target:
    """For the search alone, on a flat space: the target with central differences as the gradient of its function."""
    manifold, plain = target.manifold, target.plain()

    def log_prob(x: Tensor) -> Tensor:
        flat = manifold.flatten(x.detach())
        values = -plain.evaluate(x.detach()[None, None]).energy[0, 0]
        if not x.requires_grad:
            return values
        steps = torch.finfo(flat.dtype).eps ** (1 / 3) * flat.abs().clamp_min(SCALES[0])
        around = flat[:, None] + torch.cat([torch.diag_embed(steps), -torch.diag_embed(steps)], 1)
        ahead, behind = smc.evaluate(context, plain, manifold.unflatten(around)[None]).energy[0].chunk(2, -1)
        slopes = linalg.finite_part((behind - ahead) / (2 * steps))
        return values + (slopes * (manifold.flatten(x) - flat)).sum(-1)

    numbers = max(target.footprint.numbers, UNSEEN_NUMBERS)
    return target.but(function=log_prob, footprint=target.footprint._replace(numbers=numbers))
