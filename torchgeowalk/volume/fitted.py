"""The bridge from a Gaussian mixture that is fitted to a pilot run.

The path from such a law is short even when the region is a minute part of its manifold, where halving the volume at
each stage would take hundreds of noisy stages. The mixture has exact draws, so the estimate has no bias.
"""

import math
from dataclasses import replace

import torch

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import first_kernel
from torchgeowalk.kernels.crossings import Flip, Jump
from torchgeowalk.manifolds.covers import Cover
from torchgeowalk.sampling import Samples
from torchgeowalk.sampling.run import ISLANDS
from torchgeowalk.target import HOT, FittedReference, Mixture, Reference, Shaped, Target
from torchgeowalk.volume.bridge import Bridge


class FittedBridge(Bridge):
    def __init__(self, engine: Engine, target: Target, pilot: Samples, cover: Cover) -> None:
        super().__init__(engine)
        self.cover, self.pilot = cover, pilot.warm and pilot.warm.population
        x = (pilot.points if pilot.batch else pilot.points[None]).flatten(1, 2)
        enough = max(2048 // math.isqrt(len(x)), 64 * target.manifold.dim)
        self.points = x = x[:, :: max(1, x.shape[1] // enough)].to(target.beta.device)
        self.home = x[:, None, :1]
        self.kernel = (self.pilot.kernel if self.pilot else first_kernel(engine, target, x[:, None])).in_cover()
        self.target = target.but(beta=HOT * target.beta, motion=Shaped.round(cover, target.beta.flatten()))
        self.target = self.target.but(reference=self._fit())

    def _fit(self) -> FittedReference:
        cover, random, crossings = self.cover, self.engine.random, self.pilot.crossings if self.pilot else ()
        mixture = next((crossing.mixture for crossing in crossings if isinstance(crossing, Jump)), None)
        if mixture is None:
            q = cover.lift(self.points, random)
            if Flip() in crossings:
                q = q * (q @ torch.linalg.svd(q, full_matrices=False).Vh[:, :1].mT).sign()
            mixture = Mixture.fit(cover, q)
        mixture = mixture.mirrored() if Flip() in crossings else mixture
        reference = FittedReference(mixture, Reference.around(self.target.manifold, self.points))
        for _ in range(40):  # between many walls, a Gaussian of the region's own spread is nearly all outside
            q, counts = reference.draw(random, self.target.problems, 1, 128)
            rare = (counts & self.engine.evaluate(self.target, q, self.home).energy.isfinite()).float().mean(
                (1, 2)
            ) < 0.3
            if not rare.any():
                break
            reference = replace(reference, mixture=reference.mixture.scaled(torch.where(rare, 0.85, 1).to(q.dtype)))
        return reference

    def start(self, walkers: int) -> Population:
        engine, target, kernel = self.engine, self.target, self.kernel
        assert isinstance(target.reference, FittedReference)
        q, counts = target.reference.draw(engine.random, target.problems, ISLANDS, walkers)
        x, base = self.cover.lower(q)
        counts &= target.inside(x) & torch.as_tensor(base).isfinite()
        q = torch.where(counts.unsqueeze(-1), q, self.cover.lift(self.home, engine.random))
        state = engine.evaluate(target, q, self.home)
        state = state._replace(energy=torch.where(counts, state.energy, math.inf))
        population = engine.adopt(target, kernel, state)
        centers = target.reference.mixture.centers
        return replace(population, centers=centers if centers.shape[1] > 1 and not target.batch else None)
