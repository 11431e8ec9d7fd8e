"""Gradients of a minimum: of its value by the envelope theorem, and of its point by implicit differentiation."""

import functools
import math
from typing import Any

import scipy.optimize
import torch
from torch import Tensor

from torchgeowalk.gradients.attach import ESCAPED, dependence, first_order, refusal, zeroed
from torchgeowalk.gradients.trace import Trace, depends_on_escapes
from torchgeowalk.manifolds import linalg
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import Target

#: How many points ``attach`` evaluates for each problem.
EVALUATIONS = 5

_REACH = 1e-3  # of a long step: the least distance at which the slope is probed
_NEAR_WALL = 0.1  # of that distance: a wall so near may hold the minimum
_SMALL_SLOPE = 0.2  # of its change over that distance: a slope so small counts as zero
_IMBALANCE = 0.02  # the share of a slope that walls, or of a cotangent that curvature, may leave unexplained

_ROUGH = (
    "The minimum has no gradient here: the objective's slope does not vanish at it, nor balance a wall. It lies at a "
    "kink or at the edge of where the objective has values, or the run ended early, or autograd cannot follow the "
    "objective. Smooth it (logsumexp for max), state its domain as a gw.Sublevel, or detach the result."
)
_EDGE = "The minimum's point has no gradient on the region's boundary. Use its value, or detach the point."
_LOOSE = (
    "The minimum's point has no gradient here: the objective is flat or kinked in a direction that the result depends "
    "on. Use its value, or a function of the point that shares the objective's symmetries."
)


def parameters(target: Target, x: Tensor) -> list[Tensor]:
    """The tensors that require gradients, and that the target uses at ``x (problems, n, *shape)``. One evaluation."""
    trace = Trace()
    trace.run(lambda: target.values(x))
    return trace.sources + dependence(target.manifold, target.region, x).sources


def attach(target: Target, x: Tensor, value: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The minimisers ``(problems, *shape)`` and minima ``(problems,)``, with gradients in what the target closes over.

    ``target`` holds the user's live region, and ``size`` is the length, for each problem, of a long step.
    """
    manifold, trace = target.manifold, Trace()
    space, objective = dependence(manifold, target.region, x[:, None]), functools.partial(target.values, x[:, None])
    lagrangian = trace.run(objective)[:, 0]

    def refused(reason: str) -> tuple[Tensor, Tensor]:
        zero = refusal(value, reason, trace.sources + space.sources)
        return x + zero.to(x.dtype), value + zero

    if space.obstacle:
        return refused(space.obstacle)
    if trace.lost and depends_on_escapes(objective, lagrangian[:, None]):
        return refused(ESCAPED.format("The objective"))
    c = manifold.flatten(x).new_zeros(len(x), manifold.noise_size, requires_grad=True)

    def moved(step: Tensor) -> Tensor:
        return x + zeroed(manifold.walk(x, step)[0])  # to the bit, so that it is inside the region

    try:
        slope = _slope(target.values(moved(c)[:, None]), c, create_graph=True)
    except (RuntimeError, TypeError):  # NumPy code, or an operator with no derivative
        slope = None
    if slope is None or not slope.isfinite().all():
        return refused(_ROUGH)
    g, reach = slope.detach(), (size * max(math.sqrt(math.sqrt(torch.finfo(c.dtype).eps)), _REACH))[:, None]

    # Two steps in opposite directions show how fast the slope changes, and one downhill shows whether a wall is there.
    z = Randomness(0, g.dtype, g.device).normal(*g.shape)
    steps = torch.stack([z, -z, -g], 1)
    steps = steps * (reach[:, None] / linalg.norm(steps))
    with torch.no_grad():
        around = manifold.walk(x[:, None].expand(-1, 3, *manifold.shape), steps)[0]
        inside = target.inside(around)
        touching = torch.zeros_like(inside[:, 0])
        for part in space.moving:
            touching |= ~part.contains(around).all(1)
    around = torch.where(manifold.per_point(inside), around, x[:, None]).requires_grad_()
    slopes = _slope(target.values(around), around)
    assert slopes is not None
    changes = (manifold.components(around.detach(), slopes) - g[:, None]).nan_to_num(0, 0, 0)
    small = _SMALL_SLOPE * changes.norm(dim=-1).amax(-1)

    region, force = target.region, torch.zeros_like(g)
    if region is not None and region.has_levels and (walls := _walls(target, moved(c), c, g, _NEAR_WALL * reach)):
        multipliers, force = walls
        terms = multipliers * region.levels(x[:, None])[:, 0]
        lagrangian = lagrangian + torch.where(multipliers > 0, terms, 0).sum(-1)
    held = force.norm(dim=-1) > small
    balanced = (g + force).norm(dim=-1) <= small + _IMBALANCE * held * g.norm(dim=-1)
    # A fixed wall needs no multiplier, even an oracle's; but where it meets a moving wall, that one's is unknown.
    blocked = ~balanced & ~inside[:, 2] & ~touching & ~(held & bool(space.moving))
    if not (balanced | blocked).all():
        return refused(_ROUGH)
    result = value + first_order(lagrangian, "a minimum").to(value.dtype)
    if (held | blocked).any():
        return refused(_EDGE)[0], result
    secant = (changes[:, 0] - changes[:, 1], steps[:, 0] * inside[:, :2].sum(-1, keepdim=True))
    point = moved(first_order(_Newton.apply(slope, (slope, c, *secant)), "a minimum"))
    return point if region is None else region.slide(point), result


def _slope(values: Tensor, x: Tensor, create_graph: bool = False) -> Tensor | None:
    if not values.requires_grad:
        return None
    return torch.autograd.grad(values.sum(), x, retain_graph=True, create_graph=create_graph, allow_unused=True)[0]


def _walls(target: Target, x: Tensor, c: Tensor, g: Tensor, near: Tensor) -> tuple[Tensor, Tensor] | None:
    """The Lagrange multipliers ``(problems, m)`` of the walls that are ``near``, and their force.

    ``None`` if the levels have no gradient.
    """
    assert target.region is not None
    try:
        levels = target.region.levels(x[:, None])[:, 0]
        # Generically no more walls meet than there are dimensions.
        highest, index = levels.topk(min(levels.shape[-1], 4 * target.manifold.dim), -1)
        rows = [_slope(level, c) for level in highest.unbind(-1)]
    except (RuntimeError, TypeError):
        return None
    if rows[0] is None:
        return None
    normals = torch.stack(rows, -1).nan_to_num(0, 0, 0)  # type: ignore[arg-type]
    normals = normals * (-highest.detach() <= near * normals.norm(dim=1)).unsqueeze(1)
    pairs = zip(normals.double().cpu().numpy(), g.double().cpu().numpy(), strict=True)
    weights = g.new_tensor([scipy.optimize.nnls(matrix, -slope)[0].tolist() for matrix, slope in pairs])
    return torch.zeros_like(levels).scatter(-1, index, weights), (normals @ weights.unsqueeze(-1)).squeeze(-1)


class _Newton(torch.autograd.Function):
    """Zero, with the derivative of the Newton step ``-H⁻¹ slope``. The Hessian is formed only in ``backward``."""

    @staticmethod
    def forward(context: Any, slope: Tensor, evidence: tuple[Tensor, ...]) -> Tensor:
        context.evidence = evidence
        return torch.zeros_like(slope)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        slope, c, change, step = context.evidence
        with torch.enable_grad():
            rows = [_slope(part, c) for part in slope.unbind(-1)]
        hessian = torch.stack([torch.zeros_like(slope) if row is None else row for row in rows], -1)
        curvatures, axes = torch.linalg.eigh((hessian + hessian.mT).nan_to_num(0, 0, 0) / 2)
        firm = curvatures > 3 * math.sqrt(torch.finfo(slope.dtype).eps) * curvatures[:, -1:].abs()
        along = (cotangent.unsqueeze(1) @ axes).squeeze(1)
        loose = (along * ~firm).norm(dim=-1) > _IMBALANCE * along.norm(dim=-1)
        # Autograd is blind to a kink on which it returns a slope of zero. The slopes on either side are not.
        kinked = (change - (hessian @ step.unsqueeze(-1)).squeeze(-1)).norm(dim=-1) > 0.5 * change.norm(dim=-1)
        if (loose | (kinked & along.any(-1))).any():
            raise ValueError(_LOOSE)
        return -(axes @ torch.where(firm, along / curvatures, 0).unsqueeze(-1)).squeeze(-1), None
