"""Convexity of a region and of an objective: known facts, and probes along geodesics."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.manifolds import Euclidean, Manifold, Sphere
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Ball, Polytope, Region
from torchgeowalk.target import Target
from torchgeowalk.theory.findings import Counterexample, Finding
from torchgeowalk.theory.parameters import convexity_radius

#: Each geodesic is examined at the ends of so many equal pieces.
PIECES = 32
#: In many dimensions a chord is far shorter than the region is wide, so lengths spread over this ratio, times dim.
LENGTH_RATIO = 100
LONG_EVERY = 8  # one path in so many goes beyond the injectivity radius, where it may close up without leaving
PARTNERS = 32  # points among which a far one is chosen; together they cost as much as one path
DETOUR = 0.99  # ends nearer than this share of a path's length have a shorter way between them, rounding aside
ROUNDING_MARGIN = 16  # times the measured rounding, before an excess counts against convexity
#: Shares of the objective's spread that are put down to error in exact geodesics, and in integrated ones.
EXACT_SLACK = 1e-6
INTEGRATED_SLACK = 1e-3


class Paths(NamedTuple):
    """Geodesics that start inside the region."""

    #: ``(n, PIECES + 1, *shape)``, and which of them are inside.
    points: Tensor
    inside: Tensor
    #: The same geodesics, computed from starts and velocities that differ by rounding error.
    twins: Tensor
    #: ``(n,)``: each one's length, and whether it is known to be the shortest way between its ends.
    length: Tensor
    shortest: Tensor


def draw_paths(target: Target, x: Tensor, random: Randomness) -> Paths:
    """From each of the points ``(n, *shape)``: a geodesic of random direction and length, and one to another point."""
    manifold, injectivity = target.manifold, target.manifold.injectivity_radius or 0.0
    other = x.roll(1, 0)
    apart = manifold.dist(x, other) if manifold.has_distance else manifold.norm(x, manifold.proju(x, other - x))
    width = 2 * apart.nan_to_num(math.nan, math.nan).nanmedian()
    reach = width * (LENGTH_RATIO * manifold.dim) ** -random.uniform(len(x))
    if 0 < injectivity < math.inf:
        reach[::LONG_EVERY] = injectivity * (1 + random.uniform(len(reach[::LONG_EVERY])))
    v = manifold.gaussian(x, random.normal(len(x), manifold.noise_size))
    v, shortest = v * manifold.per_point(reach / manifold.norm(x, v)), reach < injectivity
    if manifold.has_distance:
        other[::2] = _far_partners(manifold, x)[::2]
        joined = manifold.dist(x, other).isfinite()
        v, shortest = torch.cat([v, manifold.logmap(x[joined], other[joined])]), torch.cat([shortest, joined[joined]])
        x = torch.cat([x, x[joined]])
    near = manifold.projx(_blurred(manifold, x, random))
    turned = manifold.proju(near, _blurred(manifold, v, random))
    points, twins = _follow(manifold, torch.stack([x, near]), torch.stack([v, turned]))
    whole = manifold.flatten(points).isfinite().all(-1).all(-1)
    points = points[whole]
    return Paths(points, target.inside(points[None])[0], twins[whole], manifold.norm(x, v)[whole], shortest[whole])


def _far_partners(manifold: Manifold, x: Tensor) -> Tensor:
    """For each point, the farthest of several others. A barely concave region loses only its longest paths."""
    candidates = torch.stack([x.roll(shift, 0) for shift in range(1, PARTNERS + 1)])
    distances = manifold.dist(x.expand_as(candidates), candidates).nan_to_num(0, 0)
    return candidates[distances.argmax(0), torch.arange(len(x), device=x.device)]


def _blurred(manifold: Manifold, x: Tensor, random: Randomness) -> Tensor:
    """With errors in proportion to the largest coordinate, as matrix arithmetic makes them."""
    size = 4 * torch.finfo(random.dtype).eps * manifold.flatten(x).abs().amax(-1, keepdim=True)
    return x + manifold.unflatten(size * random.normal(len(x), manifold.size))


def _follow(manifold: Manifold, x: Tensor, v: Tensor) -> Tensor:
    """Piece by piece, so that an integrator covers each geodesic only once."""
    v, points = v / PIECES, [x]
    bound = float(manifold.norm(x, v).nan_to_num(0, 0).max())
    for _ in range(PIECES):
        x, v = manifold.geodesic(x, v, bound)
        points.append(x)
    return torch.stack(points, -1 - manifold.ndim)


def region_convexity(manifold: Manifold, region: Region | None, paths: Paths) -> Finding:
    """Whether two points of the interior are joined inside it by one geodesic, which is the shortest of all."""
    if reason := _known_convex(manifold, region):
        return Finding("holds", reason)
    stayed = paths.inside.cummin(-1).values
    returns = (paths.inside & ~stayed) & paths.shortest.unsqueeze(-1)
    if returns.any():
        path, back = returns.nonzero()[0].tolist()
        points = paths.points[path, [0, (int(stayed[path].sum()) + back) // 2, back]]
        reason = f"the shortest path between two of its points passes outside, through {checks.show(points[1])}."
        return Finding("fails", reason, Counterexample(points))
    if manifold.has_distance:
        distance = manifold.dist(paths.points[:, 0], paths.points[:, -1])
        detours = stayed[:, -1] & (paths.length > (manifold.injectivity_radius or math.inf))
        detours &= distance < DETOUR * paths.length
        if detours.any():
            path = int(detours.nonzero()[0])
            reason = (
                f"it holds a geodesic of length {paths.length[path]:.3g} whose ends are {distance[path]:.3g} apart."
            )
            return Finding("fails", reason, Counterexample(paths.points[path].clone()))
    if region is None and manifold.compact:
        return Finding("fails", "a compact manifold holds a closed geodesic, so two geodesics join some of its points.")
    if not paths.shortest.any():
        return Finding("unknown", f"{manifold} has no distance or injectivity radius to tell shortest paths by.")
    return Finding("not refuted", f"none of {int(paths.shortest.sum()):,} shortest paths left it and came back.")


def _known_convex(manifold: Manifold, region: Region | None) -> str | None:
    if region is None:
        return "one geodesic joins any two points." if manifold.injectivity_radius == math.inf else None
    if parts := getattr(region, "parts", None):
        known = all(_known_convex(manifold, part) for part in parts)
        return "it is an intersection of strongly convex regions." if known else None
    if isinstance(region, Ball) and region.radius <= (limit := convexity_radius(manifold)):
        return f"balls are strongly convex up to radius {limit:.4g}."
    if isinstance(region, Polytope) and isinstance(manifold, Euclidean):
        return "it is an intersection of half-spaces."
    if isinstance(region, Polytope) and isinstance(manifold, Sphere) and region.A.any() and (region.b <= 0).all():
        return "it is an intersection of caps, none larger than a hemisphere."
    return None


def objective_convexity(target: Target, objective: Function, paths: Paths) -> Finding:
    """Whether, along geodesics that stay in the region, no value lies above the mean of two at equal distances."""
    manifold, stayed = target.manifold, paths.inside.cummin(-1).values

    def evaluate(x: Tensor) -> Tensor:
        values = call("objective", objective, x, manifold.ndim)
        if values.is_complex():
            raise TypeError(f"objective must return real numbers, got {values.dtype}. Take .real or .abs().")
        return values if values.is_floating_point() else values.double()

    x = paths.points[stayed]
    found = evaluate(x)
    if not found.isfinite().all():
        bad = (~found.isfinite()).nonzero()[0]
        return Finding(
            "fails", f"it is {found[bad].item()} at {checks.show(x[bad][0])}.", Counterexample(x[bad], found[bad])
        )
    values = found.new_full(stayed.shape, math.nan).masked_scatter(stayed, found)
    # What rounding can do to the values: through the points, and inside a function that may work in float32.
    twins = paths.twins[stayed]
    twins = torch.where(manifold.per_point(target.inside(twins[None, None])[0, 0]), twins, x)
    changes = (evaluate(twins) - found).abs().nan_to_num(0, 0)
    noise = torch.zeros_like(values).masked_scatter(stayed, changes).amax(-1, keepdim=True) + changes.mean()
    size = values.abs().nan_to_num(0).amax(-1, keepdim=True)
    spread = values[:, 0].max() - values[:, 0].min()
    slack = EXACT_SLACK if manifold.exact else INTEGRATED_SLACK
    tolerance = ROUNDING_MARGIN * (noise + torch.finfo(found.dtype).eps * size) + slack * spread
    triples = 0
    for stride in (PIECES >> k for k in range(1, PIECES.bit_length())):
        excess = values[:, stride:-stride] - values[:, : -2 * stride] / 2 - values[:, 2 * stride :] / 2
        triples += int(excess.isfinite().sum())
        if (excess > tolerance).any():
            path, first = divmod(int((excess - tolerance).nan_to_num(-math.inf).argmax()), excess.shape[1])
            three = [first, first + stride, first + 2 * stride]
            reason = f"halfway along a geodesic it is {excess[path, first]:.3g} above the mean of the ends."
            return Finding("fails", reason, Counterexample(paths.points[path, three], values[path, three]))
    if not triples:
        return Finding("unknown", "no geodesic stayed in the region for long enough to probe it.")
    return Finding("not refuted", f"it was convex at {triples:,} midpoints of geodesics.")
