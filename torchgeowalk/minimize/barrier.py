"""BFGS along the walls of a region, by an interior-point method."""

import math

import torch
from torch import Tensor

from torchgeowalk.functions import value_and_gradient
from torchgeowalk.manifolds.linalg import dot
from torchgeowalk.minimize.bfgs import BACKTRACK, BFGS, step_lengths
from torchgeowalk.minimize.inverse_hessian import InverseHessian
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import State
from torchgeowalk.numerics import TINY

WALLS = 128  # the most whose curvature is worked out
FADE = 0.03  # of the barrier's weight, each time that an island settles
LOOSE = 0.1  # of the learned curvature: if no wall adds more, none holds the island, and the weight fades twice as fast
SPENT = 1 / 8  # roundings: a lighter barrier no longer moves the minimum
TO_THE_WALL = 0.95  # the most of the way that a trial goes
DAMPING = 0.2  # Powell's: the learned curvature falls to no less than this share in a trial
POLE = 1e6  # times the expected curvature: a trial that met more teaches nothing
WALLS_ALONE = 0.01  # with less of the slope left to the learned curvature, the walls alone set the step
# A start steps back this share of its first step, halved up to so often, from a wall that is so many times nearer
# than that for each dimension.
RETREAT, RETREATS, TOO_NEAR = 0.03, 8, 10


class BarrierBFGS(BFGS):
    """Minimises the objective less ``weight * Σ log(-level)``, and lowers the weight as each island settles.

    The region's levels must be differentiable. The barrier's curvature across the nearest walls follows from their
    normals. BFGS learns only the rest, so that a vertex where many walls meet costs no more steps than one wall.
    """

    def init(self, problem: Problem, x: Tensor, step: float | Tensor, given: State | None = None) -> State:
        length = step_lengths(problem, x, step)
        state = super().init(problem, _off_the_walls(problem, x, RETREAT * length), step, given)
        slope = torch.linalg.vector_norm(state["g"], dim=-1, keepdim=True).clamp_min(TINY)
        return state | {"weight": length.unsqueeze(-1) * slope / state["room"].shape[-1]}

    def score(self, problem: Problem, state: State, steps: Tensor | None) -> State:
        scored = super().score(problem, state, steps)
        assert problem.region is not None
        margin = torch.finfo(scored["g"].dtype).eps ** 2  # so that a start on the boundary has a finite value
        room = (-problem.region.levels(scored["x"])).clamp_min(margin).unsqueeze(1)
        nearest = room.topk(min(room.shape[-1], 2 * problem.manifold.dim, WALLS), largest=False)[1]
        rows = problem.objective.scaled(_slopes(problem, scored["x"], room, nearest))
        wall = -room.log().sum(-1, keepdim=True)
        return scored | {"room": room, "nearest": nearest, "wall": wall, "push": rows[:, :1], "normals": rows[:, 1:]}

    def merit(self, state: State, scored: State) -> tuple[Tensor, Tensor]:
        weight = state["weight"]
        return scored["f"] + weight * scored["wall"], torch.addcmul(scored["g"], weight, scored["push"])

    def direction(self, state: State, inverse: InverseHessian, g: Tensor) -> tuple[Tensor, Tensor]:
        normals, room = state["normals"], state["room"].gather(-1, state["nearest"])
        # Woodbury's identity, for the learned Hessian plus normalsᵀ (weight / room²) normals.
        across = inverse.apply(normals)
        give = (room * room / state["weight"]).mT
        factors = torch.linalg.lu_factor_ex(torch.baddbmm(give.squeeze(-1).diag_embed(), across, normals.mT))[:2]
        state["grip"] = ((across * normals).sum(-1) / give.squeeze(-1)).amax(-1)
        pull, forces = g, torch.zeros_like(give)
        for _ in range(2):  # near a wall the first pass cancels nearly all of g, and the second mends its rounding
            forces = torch.linalg.lu_solve(*factors, across @ pull.mT - give * forces).nan_to_num(0, 0, 0)
            pull = pull - forces.mT @ normals
        state["pull"] = pull
        direction = inverse.apply(pull).nan_to_num_(0, 0, 0)
        closing = (-(direction @ normals.mT) / room).amax(-1, keepdim=True)
        return direction, torch.minimum(state["t"], TO_THE_WALL / closing.clamp_min(TO_THE_WALL))

    def learn(
        self, state: State, inverse: InverseHessian, trial: State, s: Tensor, y: Tensor, t: Tensor, bend: Tensor,
        lower: Tensor,
    ) -> Tensor:  # fmt: skip
        known = state["weight"] * (1 / trial["room"] - 1 / state["room"]).gather(-1, state["nearest"])
        y = y - known @ state["normals"]
        expected = -t * state["pull"]
        # Powell's damping: where the objective is linear or concave, the learned curvature fades instead.
        share = dot(s, y) / dot(s, expected)
        y = y + (DAMPING - share).clamp_min(0) * expected
        teaches = (trial["f"] < math.inf) & (share < POLE) & (dot(s, y) > 0)
        # Once the walls alone set the step, fading further would only magnify the rounding in Woodbury's identity.
        teaches &= (share > DAMPING) | (dot(s, expected) > -WALLS_ALONE * dot(s, self.merit(state, state)[1]))
        inverse.learn(s, y.nan_to_num_(0, 0, 0), torch.where(teaches, 1 / dot(s, y), 0))
        return (BACKTRACK * t).masked_fill_(lower | (teaches & (share > 2)), 1)

    def review(
        self, problem: Problem, state: State, settled: Tensor, outlook: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Weakens the barrier of islands that are near its minimum."""
        weight, f = state["weight"].flatten(), state["f"].flatten()
        # The barrier is spent once it is lost in the value's rounding, or holds an island a rounding from a wall.
        force = torch.linalg.vector_norm(state["g"], dim=(1, 2)) * problem.resolution(state["x"])
        rounding = torch.maximum(torch.finfo(f.dtype).eps * f.abs(), force).clamp_min(TINY)
        loose = state["grip"] < LOOSE
        fade = (settled | (gain < weight) | loose) & (weight > SPENT * rounding)
        state["weight"] = torch.where(fade, torch.where(loose, FADE**2, FADE) * weight, weight).view(-1, 1, 1)
        state["t"] = state["t"].masked_fill(fade.view(-1, 1, 1), 1)
        state["idle"] = state["idle"].masked_fill(fade, 0)
        return settled & ~fade, outlook + 2 * state["nearest"].shape[-1] * weight


def _slopes(problem: Problem, x: Tensor, room: Tensor, nearest: Tensor) -> Tensor:
    """For each point, the barrier's gradient, and then the normals of its nearest walls."""
    region, manifold = problem.region, problem.manifold
    assert region is not None
    walls = region.walls()
    if walls and getattr(manifold, "flat", False):  # the normals are the same everywhere
        return torch.cat([(room.reciprocal() @ walls[0]).nan_to_num(0, 0, 0), walls[0][nearest[:, 0]]], 1)
    mix = room.new_zeros(len(room), nearest.shape[-1], room.shape[-1]).scatter_(-1, nearest.mT, 1)
    mix = torch.cat([1 / room, mix], 1)
    copies = x.unsqueeze(1).expand(*mix.shape[:2], *manifold.shape)  # one for each row
    slopes = value_and_gradient(lambda x: (region.levels(x) * mix).sum(-1), copies)[1]
    return manifold.components(copies, slopes).nan_to_num(0, 0, 0)


def _off_the_walls(problem: Problem, x: Tensor, length: Tensor) -> Tensor:
    """Step back from walls that are much nearer than ``length``. Hard against a curved one, an island would jam."""
    manifold, region = problem.manifold, problem.region
    assert region is not None
    margin = torch.finfo(manifold.flatten(x).dtype).eps

    def wall(x: Tensor) -> Tensor:
        return -(margin - region.levels(x)).log().sum(-1)

    for halvings in range(RETREATS):
        height, slope = value_and_gradient(wall, x)
        push = problem.objective.scaled(manifold.components(x, slope)).nan_to_num(0, 0, 0)
        steepness = push.norm(dim=-1, keepdim=True).clamp_min(TINY)
        close = (steepness * length).squeeze(-1) > TOO_NEAR * manifold.dim
        if not close.any():
            break
        y = manifold.retract(x, problem.objective.scaled(push * (-length / 2**halvings / steepness)))
        x = torch.where(manifold.per_point(close & problem.objective.target.inside(y) & (wall(y) < height)), y, x)
    return x
