"""The bridge from a Gaussian mixture that is fitted to a pilot run.

The path from such a law is short even when the region is a minute part of its manifold, where halving the volume at
each stage would take hundreds of noisy stages. The mixture has exact draws, so the estimate has no bias.
"""

import math
from dataclasses import replace

import torch

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import first_kernel
from torchgeowalk.engine.population import ISLANDS
from torchgeowalk.kernels.global_moves import Flip, MixtureProposal, RadialScaling
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.sampling import Samples
from torchgeowalk.target import HOT, FittedReference, Mixture, Preconditioned, Reference, Target
from torchgeowalk.volume.bridge import Bridge


class FittedBridge(Bridge):
    #: Whether a fair share of the mixture lies in the region. In a thin curved one, it does not.
    fits = True

    def __init__(self, engine: Engine, target: Target, pilot: Samples, parametrization: Parametrization) -> None:
        super().__init__(engine)
        self.pilot = pilot.warm and pilot.warm.population
        x = (pilot.points if pilot.batch else pilot.points[None]).flatten(1, 2)
        enough = max(2048 // math.isqrt(len(x)), 64 * target.manifold.dim)
        self.points = x = x[:, :: max(1, x.shape[1] // enough)].to(target.beta.device)
        self.home = x[:, None, :1]
        if not (self.pilot and self.pilot.global_moves):
            parametrization = parametrization.with_variant(parametrization.best_variant(x.flatten(0, 1), single=True))
        self.parametrization = parametrization
        self.kernel = (self.pilot.kernel if self.pilot else first_kernel(engine, target, x[:, None])).preconditioned()
        self.target = target.but(
            beta=HOT * target.beta, motion=Preconditioned.round(parametrization, target.beta.flatten())
        )
        self.target = self.target.but(reference=self._fit())

    def _fit(self) -> FittedReference:
        parametrization, random, global_moves = (
            self.parametrization,
            self.engine.random,
            self.pilot.global_moves if self.pilot else (),
        )
        mixture = next((crossing.mixture for crossing in global_moves if isinstance(crossing, MixtureProposal)), None)
        if mixture is None:
            q = parametrization.lift(self.points, random)
            if Flip() in global_moves:
                q = q * (q @ torch.linalg.svd(q, full_matrices=False).Vh[:, :1].mT).sign()
            mixture = Mixture.fit(parametrization, q)
        mixture = mixture.mirrored() if Flip() in global_moves else mixture
        reference = FittedReference(mixture, Reference.around(self.target.manifold, self.points))
        best, most = torch.ones_like(self.target.beta.flatten()), torch.zeros_like(self.target.beta.flatten())
        for factor in (0.85**power for power in range(12)):
            # Between many walls, a Gaussian of the region's own spread is nearly all outside.
            trial = replace(reference, mixture=mixture.scaled(torch.full_like(best, factor)))
            q, counts = trial.draw(random, self.target.problems, 1, 128)
            inside = (counts & self.engine.evaluate(self.target, q, self.home).energy.isfinite()).to(best).mean((1, 2))
            better = (most < 0.3) & (inside > most + 0.03 * (most > 0))
            best, most = torch.where(better, factor, best), torch.where(better, inside, most)
            if most.min() >= 0.3:
                break
        self.fits = bool(most.min() >= 0.15)
        return replace(reference, mixture=mixture.scaled(best))

    def start(self, walkers: int) -> Population:
        engine, target, kernel = self.engine, self.target, self.kernel
        assert isinstance(target.reference, FittedReference)
        q, counts = target.reference.draw(engine.random, target.problems, ISLANDS, walkers)
        x, base = self.parametrization.lower(q)
        counts &= target.inside(x) & torch.as_tensor(base).isfinite()
        q = torch.where(counts.unsqueeze(-1), q, self.parametrization.lift(self.home, engine.random))
        state = engine.evaluate(target, q, self.home)
        state = state._replace(energy=torch.where(counts, state.energy, math.inf))
        population = engine.adopt(target, kernel, state)
        centers = target.reference.mixture.centers
        population.global_moves = (
            tuple(c for c in self.pilot.global_moves if isinstance(c, RadialScaling)) if self.pilot else ()
        )
        return replace(population, centers=centers if centers.shape[1] > 1 and not target.batch else None)
