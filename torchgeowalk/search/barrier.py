"""Descent along the walls of a region, by an interior-point method."""

import math

import torch
from torch import Tensor

from torchgeowalk.functions import value_and_gradient
from torchgeowalk.manifolds import Euclidean
from torchgeowalk.manifolds.linalg import dot
from torchgeowalk.search.base import resolution
from torchgeowalk.search.descent import Descent
from torchgeowalk.search.objective import Objective

#: The most walls whose curvature is worked out, and the factor by which the barrier fades.
WALLS, FADE = 128, 0.03


class BarrierDescent(Descent):
    """Minimises the objective less ``weight * Σ log(-level)``, and lowers the weight as each walker settles.

    The region's levels must be differentiable. The barrier's curvature across the nearest walls follows from their
    normals. BFGS learns only the rest, so that a vertex where many walls meet costs no more steps than one wall.
    """

    def __init__(self, objective: Objective, x: Tensor, length: float, fixed: bool = False) -> None:
        super().__init__(objective, _off_the_walls(objective, x, 0.03 * length), length, fixed)
        steepness = torch.linalg.vector_norm(self.now["g"], dim=-1, keepdim=True).clamp_min(1e-30)
        self.now["weight"] = length * steepness / self.now["room"].shape[-1]

    def _score(self, x: Tensor, steps: Tensor | None) -> dict[str, Tensor]:
        found, region, manifold = super()._score(x, steps), self.objective.region, self.objective.manifold
        assert region is not None
        margin = torch.finfo(found["g"].dtype).eps ** 2  # so that a start on the boundary has a finite value
        room = (-region.levels(found["x"])).clamp_min(margin).unsqueeze(1)
        nearest = room.topk(min(room.shape[-1], 2 * manifold.dim, WALLS), largest=False)[1]
        rows = self._slopes(found["x"], room, nearest)
        wall = -room.log().sum(-1, keepdim=True)
        return found | {"room": room, "nearest": nearest, "wall": wall, "push": rows[:, :1], "normals": rows[:, 1:]}

    def _slopes(self, x: Tensor, room: Tensor, nearest: Tensor) -> Tensor:
        """For each point, the barrier's gradient, and then the normals of its nearest walls."""
        region, manifold = self.objective.region, self.objective.manifold
        assert region is not None
        if isinstance(manifold, Euclidean) and (walls := region.walls()):
            return torch.cat([(room.reciprocal() @ walls[0]).nan_to_num(0, 0, 0), walls[0][nearest[:, 0]]], 1)
        mix = room.new_zeros(len(room), nearest.shape[-1], room.shape[-1]).scatter_(-1, nearest.mT, 1)
        mix = torch.cat([1 / room, mix], 1)
        copies = x.unsqueeze(1).expand(*mix.shape[:2], *manifold.shape)  # one for each row
        slopes = value_and_gradient(lambda x: (region.levels(x) * mix).sum(-1), copies)[1]
        return manifold.components(copies, slopes).nan_to_num(0, 0, 0)

    def _merit(self, at: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        weight = self.now["weight"]
        return at["f"] + weight * at["wall"], torch.addcmul(at["g"], weight, at["push"])

    def _direction(self, g: Tensor) -> tuple[Tensor, Tensor]:
        now = self.now
        normals, room = now["normals"], now["room"].gather(-1, now["nearest"])
        # Woodbury's identity, for the learned Hessian plus normalsᵀ (weight / room²) normals.
        across = self.inverse.apply(normals)
        give = (room * room / now["weight"]).mT
        factors = torch.linalg.lu_factor_ex(torch.baddbmm(give.squeeze(-1).diag_embed(), across, normals.mT))[:2]
        self.pull, forces = g, torch.zeros_like(give)
        for _ in range(2):  # near a wall the first pass cancels nearly all of g, and the second mends its rounding
            forces = torch.linalg.lu_solve(*factors, across @ self.pull.mT - give * forces).nan_to_num(0, 0, 0)
            self.pull = self.pull - forces.mT @ normals
        p = self.inverse.apply(self.pull).nan_to_num_(0, 0, 0)
        closing = (-(p @ normals.mT) / room).amax(-1, keepdim=True)
        return p, torch.minimum(now["t"], 0.95 / closing.clamp_min(0.95))

    def _learn(self, trial: dict[str, Tensor], s: Tensor, y: Tensor, t: Tensor, ratio: Tensor, lower: Tensor) -> Tensor:
        now = self.now
        known = now["weight"] * (1 / trial["room"] - 1 / now["room"]).gather(-1, now["nearest"])
        y, expected = y - known @ now["normals"], -t * self.pull
        # Powell's damping: where the objective is linear or concave, the learned curvature fades instead.
        share = dot(s, y) / dot(s, expected)
        y = y + (0.2 - share).clamp_min(0) * expected
        teaches = (trial["f"] < math.inf) & (share < 1e6) & (dot(s, y) > 0)
        # Once the walls alone set the step, fading further would only magnify the rounding in Woodbury's identity.
        teaches &= (share > 0.2) | (dot(s, expected) > -0.01 * dot(s, self._merit(now)[1]))
        self.inverse.learn(s, y.nan_to_num_(0, 0, 0), torch.where(teaches, 1 / dot(s, y), 0))
        return (0.3 * t).masked_fill_(lower | (teaches & (share > 2)), 1)

    def _review(self, settled: Tensor, hope: Tensor, progress: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
        """Weaken the barrier of walkers that are near its minimum."""
        now = self.now
        weight = now["weight"].flatten()
        # The barrier is spent once it is lost in the value's rounding, or holds a walker only a rounding from a wall.
        force = torch.linalg.vector_norm(now["g"], dim=(1, 2)) * resolution(self.objective.manifold, now["x"])
        fade = (settled | (progress < weight)) & (weight > torch.maximum(floor, force).clamp_min(1e-30) / 8)
        now["weight"] = torch.where(fade, FADE * weight, weight).view(-1, 1, 1)
        now["t"], now["idle"] = (now[key].masked_fill(fade.view(-1, 1, 1), to) for key, to in (("t", 1), ("idle", 0)))
        return settled & ~fade, hope + 2 * now["nearest"].shape[-1] * weight


def _off_the_walls(objective: Objective, x: Tensor, length: float) -> Tensor:
    """Step back from walls that are much nearer than ``length``. Hard against a curved one, a walker would jam."""
    manifold, region = objective.manifold, objective.region
    assert region is not None
    margin = torch.finfo(manifold.flatten(x).dtype).eps

    def wall(x: Tensor) -> Tensor:
        return -(margin - region.levels(x)).log().sum(-1)

    for halvings in range(8):
        height, slope = value_and_gradient(wall, x)
        push = manifold.components(x, slope).nan_to_num(0, 0, 0)
        steepness = push.norm(dim=-1, keepdim=True).clamp_min(1e-30)
        close = steepness.squeeze(-1) * length > 10 * manifold.dim
        if not close.any():
            break
        y = manifold.walk(x, push * (-length / 2**halvings / steepness))[0]
        x = torch.where(manifold.per_point(close & objective.target.inside(y) & (wall(y) < height)), y, x)
    return x
