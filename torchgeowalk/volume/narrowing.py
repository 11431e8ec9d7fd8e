"""The path where no Gaussian can be fitted: from the target down to a tiny one around one of its points.

The manifold is flat across that Gaussian to a part in ten thousand, so its normaliser is known. Going this way keeps
the weights bounded; going outwards, their tails are too heavy to average.
"""

import math
from dataclasses import replace

import torch

from torchgeowalk import smc
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.warm_up import WarmUp
from torchgeowalk.smc import Population, take, tune_step
from torchgeowalk.target import HOT, Target
from torchgeowalk.target.reference import Bump, Unnormalised

FLAT_SHARE = 0.01  # of a walk's step, which is short against the curvature, the density and the region
NORMALISING_DRAWS, LEAST_DRAWS = (
    2**16,
    1024,
)  # find the Gaussian's share inside to 0.4%; and for each problem of a batch
DECORRELATING_DRAWS = 6  # that part copies of the pilot's walkers


class NarrowEnd:
    backwards = True

    def __init__(self, context: Context, target: Target, warm: WarmUp) -> None:
        self.context = context
        self.warm = warm
        manifold = target.manifold
        state = self.warm.population.state
        walkers = smc.populate(context, target, GeodesicWalk(), state.point)
        tune_step(context, walkers)
        step = walkers.tuning["step"] * (1 if manifold.flat else FLAT_SHARE)
        home = take(state.point.flatten(1, 2)[:, None], state.energy.flatten(1).argmin(-1).view(-1, 1, 1))
        # How far the coordinates move for a unit step along each tangent axis.
        basis = torch.eye(manifold.noise_size, dtype=step.dtype, device=step.device).expand(len(home), 1, -1, -1)
        frame = manifold.gaussian(home.expand(*basis.shape[:3], *manifold.shape), basis)
        axes, stretches, _ = torch.linalg.svd(manifold.flatten(frame), full_matrices=False)
        axes, stretches = axes[..., : manifold.dim], stretches[..., None, : manifold.dim]
        width = step.unsqueeze(-1) * stretches[..., -1:]
        z = context.random.normal(len(home), 1, NORMALISING_DRAWS // len(home) + LEAST_DRAWS, manifold.dim)
        x = manifold.walk(home.expand(*z.shape[:3], *manifold.shape), (z * width / stretches) @ axes.mT)[0]
        inside = smc.evaluate(context, target, x, home).energy.isfinite().double().mean(-1)
        self.log_bump = (math.sqrt(2 * math.pi) * width / stretches).log().sum((-1, -2)) + inside.log()
        bump = Bump(manifold, manifold.flatten(home)[:, 0], width[:, 0])
        self.target = target.but(function=bump, reference=Unnormalised(target), beta=HOT * target.beta)

    def start(self, walkers: int) -> Population:
        context, pilot = self.context, self.warm.population
        index = torch.arange(walkers, device=pilot.state.energy.device) % pilot.size[2]
        fresh = replace(pilot, state=pilot.state.map(lambda field: field[:, :, index]))
        smc.move(context, fresh, DECORRELATING_DRAWS * self.warm.thin)
        population = smc.populate(context, self.target, pilot.kernel, fresh.state.point)
        return replace(population, tuning=pilot.tuning, log_mass=-self.log_bump)
