"""BFGS without gradients. On a smooth objective it needs a fraction of the evaluations of CMA-ES."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.minimize.barrier import BarrierBFGS
from torchgeowalk.minimize.bfgs import BFGS
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import Progress, State

NEWTON_SHARE = 1e-3  # of the Newton step's length is the length of a difference, and so is its relative error
VALUE_ROUNDINGS, POINT_ROUNDINGS = 4, 30  # that a difference must outweigh: in the curvature's units, and the point's
LONGEST = 1e-3  # in extents
FAILURES = 12  # trials with no gain, after which the differences are taken to have met a kink or noise


@dataclass(frozen=True)
class DifferenceBFGS(BFGS):
    """Takes forward differences along the columns of the inverse Hessian's root.

    Those directions are conjugate, so a stiff one does not spoil the slopes of the others, as it would along the axes.
    """

    def score(self, problem: Problem, state: State, steps: Tensor | None) -> State:
        objective, manifold, n = problem.objective, problem.manifold, problem.manifold.noise_size
        x = state["x"] if steps is None else manifold.retract(state["x"], objective.scaled(steps))
        eps, shortest = torch.finfo(problem.random.dtype).eps, POINT_ROUNDINGS * problem.resolution(x)[:, None]
        if "root" in state:
            directions, newton = state["root"].mT, (state["g"] @ state["root"]).norm(dim=-1)
            share = (NEWTON_SHARE * newton).maximum(VALUE_ROUNDINGS * (eps * state["f"][:, 0].abs()).sqrt())
            lengths = share.to(directions) * directions.norm(dim=-1)
        else:
            directions = torch.eye(n, dtype=shortest.dtype, device=x.device).expand(len(x), n, n)
            lengths = (math.sqrt(eps) * problem.size_at(x))[:, None].expand(-1, n)
        lengths = lengths.clamp_max(LONGEST * problem.extent)
        if problem.barrier and problem.region is not None:
            lengths = lengths.minimum(-problem.region.levels(x).amax(-1, keepdim=True) / 2)
        lengths, directions = lengths.maximum(shortest), torch.nn.functional.normalize(directions, dim=-1, eps=0)
        offsets = torch.nn.functional.pad(lengths.unsqueeze(-1) * directions, (0, 0, 1, 0))
        scored = objective(x.repeat_interleave(n + 1, 0), offsets.flatten(0, 1))
        values = scored.values.view(len(x), n + 1)
        slopes = ((values[:, 1:] - values[:, :1]) / lengths).nan_to_num(0, 0, 0).to(directions)
        g = torch.linalg.solve_ex(directions, slopes)[0].nan_to_num(0, 0, 0)
        return {"x": scored.points[:: n + 1], "f": values[:, :1, None], "g": g.unsqueeze(1)}

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        state, progress = super().step(problem, state)
        stuck = state["idle"] >= FAILURES
        return state, progress._replace(done=progress.done | stuck)


class BarrierDifferenceBFGS(BarrierBFGS, DifferenceBFGS):
    """The same, along the walls of a region."""
