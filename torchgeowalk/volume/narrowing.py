"""The bridge where no Gaussian can be fitted: from the target down to a tiny one around one of its points.

The manifold is flat across that Gaussian to a part in ten thousand, so its normaliser is known. Going this way keeps
the weights bounded; going outwards, their tails are too heavy to average.
"""

import math
from dataclasses import replace

import torch

from torchgeowalk.engine import Engine, Population, take
from torchgeowalk.engine.choice import tune_step
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.manifolds import Euclidean
from torchgeowalk.sampling import Samples
from torchgeowalk.target import HOT, Target
from torchgeowalk.target.reference import Bump, Unnormalised
from torchgeowalk.volume.bridge import Bridge


class NarrowingBridge(Bridge):
    backwards = True

    def __init__(self, engine: Engine, target: Target, pilot: Samples) -> None:
        super().__init__(engine)
        assert pilot.warm is not None
        self.warm, manifold = pilot.warm, target.manifold
        state = self.warm.population.state
        walkers = engine.populate(target, GeodesicWalk(), state.point)
        tune_step(engine, walkers)
        # A walk's step is short against the curvature, the density and the region. Flat space needs no margin.
        step = walkers.tuning["step"] * (1 if isinstance(manifold, Euclidean) else 0.01)
        home = take(state.point.flatten(1, 2)[:, None], state.energy.flatten(1).argmin(-1).view(-1, 1, 1))
        # How far the coordinates move for a unit step along each tangent axis.
        basis = torch.eye(manifold.noise_size, dtype=step.dtype, device=step.device).expand(len(home), 1, -1, -1)
        frame = manifold.gaussian(home.expand(*basis.shape[:3], *manifold.shape), basis)
        axes, stretches, _ = torch.linalg.svd(manifold.flatten(frame), full_matrices=False)
        axes, stretches = axes[..., : manifold.dim], stretches[..., None, : manifold.dim]
        width = step.unsqueeze(-1) * stretches[..., -1:]
        z = engine.random.normal(len(home), 1, 2**16 // len(home) + 1024, manifold.dim)
        x = manifold.walk(home.expand(*z.shape[:3], *manifold.shape), (z * width / stretches) @ axes.mT)[0]
        inside = engine.evaluate(target, x, home).energy.isfinite().double().mean(-1)
        self.log_bump = (math.sqrt(2 * math.pi) * width / stretches).log().sum((-1, -2)) + inside.log()
        bump = Bump(manifold, manifold.flatten(home)[:, 0], width[:, 0])
        self.target = target.but(function=bump, reference=Unnormalised(target), beta=HOT * target.beta)

    def start(self, walkers: int) -> Population:
        engine, pilot = self.engine, self.warm.population
        index = torch.arange(walkers, device=pilot.state.energy.device) % pilot.size[2]
        fresh = replace(pilot, state=pilot.state.map(lambda field: field[:, :, index]))
        engine.move(fresh, 6 * self.warm.thin)
        population = engine.populate(self.target, pilot.kernel, fresh.state.point)
        return replace(population, tuning=pilot.tuning, log_mass=-self.log_bump)
