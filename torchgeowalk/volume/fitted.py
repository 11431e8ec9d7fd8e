"""A Gaussian mixture that is fitted to a pilot run, as the known end of a path.

The path from such a law is short even when the region is a minute part of its manifold, where halving the volume at
each stage would take hundreds of noisy stages. The mixture has exact draws, so the estimate has no bias.
"""

import math
from dataclasses import replace

import torch

from torchgeowalk import smc
from torchgeowalk.kernels.global_moves import Flip, FunnelScaling, MixtureProposal, RadialScaling
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling import Samples
from torchgeowalk.smc import Population
from torchgeowalk.smc.population import ISLANDS
from torchgeowalk.smc.selection import first_kernel
from torchgeowalk.target import HOT, FittedReference, Mixture, Preconditioned, Reference, Target

FIT_DRAWS, DRAWS_PER_DIM = 2048, 64  # that the mixture is fitted to, at least
SHRINKING, MOST_SHRINKINGS, TRIAL_DRAWS = 0.85, 12, 128  # of a mixture that lies mostly outside the region
GOOD_SHARE, FAIR_SHARE, REAL_GAIN = 0.3, 0.15, 0.03  # of its draws inside: enough, the least that serves, and a gain


class FittedEnd:
    backwards = False
    #: Whether a fair share of the mixture lies in the region. In a thin curved one, it does not.
    fits = True

    def __init__(self, context: Context, target: Target, pilot: Samples, parametrization: Parametrization) -> None:
        self.context = context
        self.pilot = None if pilot.warm is None else pilot.warm.population
        x = (pilot.points if pilot.batch else pilot.points[None]).flatten(1, 2)
        enough = max(FIT_DRAWS // math.isqrt(len(x)), DRAWS_PER_DIM * target.manifold.dim)
        self.points = x = x[:, :: max(1, x.shape[1] // enough)].to(target.beta.device)
        self.home = x[:, None, :1]
        if not (self.pilot and self.pilot.global_moves):
            parametrization = parametrization.with_variant(parametrization.best_variant(x.flatten(0, 1), single=True))
        self.parametrization = parametrization
        self.kernel = (self.pilot.kernel if self.pilot else first_kernel(context, target, x[:, None])).preconditioned()
        self.target = target.but(
            beta=HOT * target.beta, motion=Preconditioned.round(parametrization, target.beta.flatten())
        )
        self.target = self.target.but(reference=self._fit())

    def _fit(self) -> FittedReference:
        parametrization, random, global_moves = (
            self.parametrization,
            self.context.random,
            self.pilot.global_moves if self.pilot else (),
        )
        mixture = next((move.mixture for move in global_moves if isinstance(move, MixtureProposal)), None)
        if mixture is None or (self.pilot is not None and self.pilot.centers is None):  # there is only one mode
            q = parametrization.lift(self.points, random)
            if Flip() in global_moves:
                q = q * (q @ torch.linalg.svd(q, full_matrices=False).Vh[:, :1].mT).sign()
            whole = Mixture.fit(parametrization, q)
            mixture = whole.blended(mixture) if mixture and mixture.roots.shape[2:] == whole.roots.shape[2:] else whole
        mixture = mixture.mirrored() if Flip() in global_moves else mixture
        law = Reference.heavy_around if self.pilot and self.pilot.has_heavy_tails else Reference.around
        reference = FittedReference(mixture, law(self.target.manifold, self.points))
        best, most = torch.ones_like(self.target.beta.flatten()), torch.zeros_like(self.target.beta.flatten())
        for factor in (SHRINKING**power for power in range(MOST_SHRINKINGS)):
            # Between many walls, a Gaussian of the region's own spread is nearly all outside.
            trial = replace(reference, mixture=mixture.scaled(torch.full_like(best, factor)))
            q, counts = trial.draw(random, self.target.problems, 1, TRIAL_DRAWS)
            inside = (
                (counts & smc.evaluate(self.context, self.target, q, self.home).energy.isfinite()).to(best).mean((1, 2))
            )
            better = (most < GOOD_SHARE) & (inside > most + REAL_GAIN * (most > 0))
            best, most = torch.where(better, factor, best), torch.where(better, inside, most)
            if most.min() >= GOOD_SHARE:
                break
        self.fits = bool(most.min() >= FAIR_SHARE)
        return replace(reference, mixture=mixture.scaled(best))

    def start(self, walkers: int) -> Population:
        context, target, kernel = self.context, self.target, self.kernel
        assert isinstance(target.reference, FittedReference)
        q, counts = target.reference.draw(context.random, target.problems, ISLANDS, walkers)
        x, base = self.parametrization.lower(q)
        counts &= target.inside(x) & torch.as_tensor(base, device=x.device).isfinite()
        q = torch.where(counts.unsqueeze(-1), q, self.parametrization.lift(self.home, context.random))
        state = smc.evaluate(context, target, q, self.home)
        state = state._replace(energy=torch.where(counts, state.energy, math.inf))
        population = smc.adopt(target, kernel, state)
        centers, moves = target.reference.mixture.centers, self.pilot.global_moves if self.pilot else ()
        population.global_moves = tuple(move for move in moves if isinstance(move, RadialScaling | FunnelScaling))
        if self.pilot is not None and self.pilot.centers is None and Flip() not in moves:
            return population
        return replace(population, centers=centers if centers.shape[1] > 1 and not target.batch else None)
