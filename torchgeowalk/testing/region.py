"""Everything that the kernels assume of a region."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import defects, linalg
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Region
from torchgeowalk.testing.manifold import some_points
from torchgeowalk.testing.verdicts import LEAST_DRAWS, Judge

#: The share of points on which two ways to test membership may differ, by rounding at the boundary.
_DISAGREEMENT = 2e-3
_CHORD_DISAGREEMENT = 2e-2  # likewise, since chords that graze the boundary are ill-conditioned
_MARGIN = 1e-3  # of a chord's length: how far beyond its ends the region must have ended
_SHIFT = 1e-2  # of its length: how much its ends may differ, seen from two of its points
_SINGLES = 64  # points that are also tested one at a time
_STEPS = (1e-4, 2.0)  # the lengths of the steps that find points on both sides of the boundary
_MOVES = 20  # of a walk, enough for a wrong law to shift


def check_region(
    region: Region,
    init: Any = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: torch.device | str | None = None,
    draws: int = 4000,
    seed: int = 0,
) -> None:
    """Test that ``region`` is a set with an interior, and that all it offers describes that same set.

    Membership must depend on the point alone: not on chance, on the rest of the batch, or on a basis or phase. Levels,
    walls, chords and proposals are tested where there are any.

    Args:
        region: A ``Region``.
        init: Points ``(..., *shape)`` inside it, which a small region needs.
        dtype: Of the points.
        device: Where the test runs; by default torch's.
        draws: The number of points in each test.
        seed: Of its private generator.

    Raises:
        AssertionError: Naming the property that failed.

    Example:
        >>> import torchgeowalk as gw
        >>> check_region(gw.Ball(gw.Sphere(3), [0, 0, 1], radius=0.5))
    """
    if not isinstance(region, Region):
        raise TypeError(f"region must be a gw.Region, got {region!r}.")
    draws = checks.count("draws", draws, LEAST_DRAWS)
    judge, random = (
        Judge(region, defects.tolerance(dtype)),
        Randomness(seed, dtype, torch.device(device or torch.get_default_device())),
    )
    region = region.prepared(dtype, random.device, None)
    manifold = region.manifold
    x = _probes(region, init, random, judge, draws)
    inside = region.contains(x)

    def agree(name: str, other: Tensor, rows: slice = slice(None)) -> None:
        share = float((other != inside[rows]).float().mean())
        judge.require(name, share <= _DISAGREEMENT, f"membership changed for {share:.1%} of the points")

    agree("determinism", region.contains(x))
    agree("independence of the batch", region.contains(x.flip(0)).flip(0))
    agree(
        "independence of the batch",
        torch.cat([region.contains(point) for point in x[:_SINGLES].split(1)]),
        slice(_SINGLES),
    )
    if manifold.quotient:
        other = manifold.regauge(x, random.normal(len(x), manifold.uniform_size))
        agree("invariance under a change of basis or phase", region.contains(other))
    if region.has_levels:
        agree("levels", (region.levels(x).amax(-1) <= 0) & (inside if region.has_oracle else True))
    if walls := region.walls():
        parametrization = manifold.parametrization()
        q = parametrization.lift(x, random) if parametrization else manifold.flatten(x)
        agree("walls", (q @ walls[0].mT <= walls[1]).all(-1))
    _check_chords(region, x[inside], random, judge)
    _check_proposals(region, random, judge, draws)


def _probes(region: Region, init: Any, random: Randomness, judge: Judge, draws: int) -> Tensor:
    """Points on both sides of the boundary: steps of every length from points inside."""
    manifold = region.manifold
    given = [] if init is None else [manifold.accept("init", checks.tensor("init", init))]
    known = [manifold.cast(x, random.dtype, random.device).reshape(-1, *manifold.shape) for x in given + region.hints()]
    x = torch.cat([*known, some_points(manifold, random, draws)])
    shortest, longest = _STEPS
    for _ in range(2):
        x = x[region.contains(x)]
        judge.require("interior", len(x) > 0, "none was found; if the region is small, give a point of it as init")
        z = random.normal(draws, manifold.noise_size) * shortest * (longest / shortest) ** random.uniform(draws, 1)
        x = manifold.walk(x[random.integers(len(x), draws)], z / math.sqrt(manifold.dim))[0]
    return x


def _check_chords(region: Region, x: Tensor, random: Randomness, judge: Judge) -> None:
    manifold = region.manifold
    v = defects.unit_vectors(manifold, x, random.normal(len(x), manifold.noise_size))
    if not (chord := region.chord(x, v)):
        return
    low, high = chord

    def mostly(holds: Tensor, fault: str) -> None:
        judge.require("chords", (~holds).float().mean() <= _CHORD_DISAGREEMENT, fault)

    def follow(time: Tensor) -> tuple[Tensor, Tensor]:
        y, w = manifold.geodesic(x, manifold.per_point(time) * v, float(time.abs().max()))
        return y, w / manifold.per_point(time)

    mostly((low <= 0) & (high >= 0), "they do not hold their own starts")
    bounded = (high - low).isfinite()
    low, high = low.nan_to_num(-1, -1, -1), high.nan_to_num(1, 1, 1)
    margin = _MARGIN * (high - low)
    for end in (low - margin, high + margin):
        mostly(~(bounded & region.contains(follow(end)[0])), "the region goes on beyond their ends")
    time = low + (high - low) * random.uniform(len(x))
    y, w = follow(time)
    other_low, other_high = region.chord(y, w) or chord
    same = torch.maximum((other_low + time - low).abs(), (other_high + time - high).abs()) <= _SHIFT * (high - low)
    mostly(same | ~(bounded & region.contains(y)), "another point of a chord sees a different one")


def _check_proposals(region: Region, random: Randomness, judge: Judge, draws: int) -> None:
    manifold = region.manifold
    if not (proposed := region.propose(random, 4 * draws)):
        return
    x = y = proposed[0][proposed[1] & region.contains(proposed[0])]
    if len(x) < LEAST_DRAWS:
        return
    step = linalg.norm(manifold.flatten(x).std(0)) / manifold.dim
    for _ in range(_MOVES):
        moved = manifold.walk(y, step * random.normal(len(x), manifold.noise_size))[0]
        y = torch.where(manifold.per_point(region.contains(moved)), moved, y)
    judge.same_law("uniformity of proposals", manifold.features(x), manifold.features(y))
