"""A move between the pieces of a ``LevelSet``, or of a region of one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.manifolds import LevelSet
from torchgeowalk.manifolds.level_set import Normals
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import State, Target


@dataclass(frozen=True, repr=False, eq=False)
class SurfaceJump(Kernel):
    """Propose a Gaussian point of a random anchor's tangent plane, projected on the surface along its normals.

    The way back is through one anchor near the walker, drawn at random, and the move is refused unless that anchor's
    projection leads to the walker. So the anchors set only the rate of mixing, and pieces end with their true weights.
    """

    #: Points ``(k, n)`` of the surface, and the deviations ``(k,)`` of their Gaussians.
    anchors: Tensor
    widths: Tensor

    def __repr__(self) -> str:
        return f"SurfaceJump({len(self.anchors)} anchors)"

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        picks = random.integers(len(self.anchors), *size), random.uniform(*size, 1)
        return *super().noise(target, tuning, random, *size), *picks

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform, ahead, pick = noise
        surface, x = target.manifold, state.position
        assert isinstance(surface, LevelSet)
        log_shares = self._log_shares(surface, x)
        behind = (log_shares.exp().cumsum(-1)[..., :-1] < pick).sum(-1)
        start, end = self.anchors[behind], self.anchors[ahead]
        at_start, at_end = surface.normals(start), surface.normals(end)
        back, forth = surface.tangent(at_start, x - start), surface.tangent(at_end, z * self.widths[ahead, None])
        y, settled = surface.project_along(at_end, end + forth, end)
        at_y = surface.normals(y)
        sound = (settled & at_y.others_hold & surface.leads_to(at_start, start + back, x, start)).squeeze(-1)

        def log_odds(log_shares: Tensor, index: Tensor, offset: Tensor, anchor: Normals, point: Normals) -> Tensor:
            """The log of the chance that a point picks this anchor, over the density that the anchor gives it."""
            width = self.widths[index]
            gaussian = -0.5 * offset.square().sum(-1) / width**2 - surface.dim * width.log()
            return log_shares.take_along_dim(index.unsqueeze(-1), -1)[..., 0] - gaussian - anchor.log_cosine(point)

        log_hastings = log_odds(self._log_shares(surface, y), ahead, forth, at_end, at_y)
        log_hastings = log_hastings - log_odds(log_shares, behind, back, at_start, surface.normals(x))
        proposal = target.evaluate(torch.where(sound.unsqueeze(-1), y, x), x, gradient=state.force is not None)
        log_ratio = torch.where(sound, log_hastings - target.rise(state, proposal), -math.inf)
        state, accepted = metropolis(state, proposal, log_ratio, uniform.log())
        return state, Info(accepted)

    def _log_shares(self, surface: LevelSet, x: Tensor) -> Tensor:
        center = self.anchors.mean(0)  # distances come from products, which lose digits far from the origin
        distances = torch.cdist((x - center).flatten(0, -2), self.anchors - center).unflatten(0, x.shape[:-1])
        return (-0.5 * (distances / self.widths).square() - surface.dim * self.widths.log()).log_softmax(-1)
