"""A Gaussian mixture that is fitted to a pilot run, as the known end of a path.

The path from such a law is short even when the region is a minute part of its manifold, where halving the volume at
each stage would take hundreds of noisy stages. The mixture has exact draws, so the estimate has no bias.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.kernels.global_moves import Flip, FunnelScaling, MixtureProposal, RadialScaling
from torchgeowalk.kernels.wall_scaling import WallScaling
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling import Samples
from torchgeowalk.smc import Population
from torchgeowalk.smc.population import ISLANDS
from torchgeowalk.smc.selection import first_kernel
from torchgeowalk.target import HOT, FittedReference, Mixture, Preconditioned, Reference, Target

FIT_DRAWS, DRAWS_PER_DIM = 2048, 64  # that the mixture is fitted to, at least
MANY_DIMS, SCORES_PER_DIM = 16, 16  # from which the noise of a fit lengthens the path; and gradients that remove it
STEIN_TOLERANCE, MOST_CORRECTION = 0.1, 2  # of the identity, which a cliff breaks; and of a variance, as a factor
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
            parametrization = parametrization.with_variant(_variant(parametrization, x.flatten(0, 1)))
        self.parametrization = parametrization
        self.kernel = (self.pilot.kernel if self.pilot else first_kernel(context, target, x[:, None])).preconditioned()
        self.target = target.but(
            beta=HOT * target.beta, motion=Preconditioned.round(parametrization, target.beta.flatten())
        )
        self.target = self.target.but(reference=self._fit())

    @property
    def _has_scores(self) -> bool:
        """Whether the target is smooth, has no walls and one mode, and so many dimensions that a fit is noisy."""
        plain = self.pilot is not None and not self.pilot.global_moves and self.pilot.kernel.uses_gradient
        return plain and self.target.region is None and not self.target.batch and self.target.manifold.dim >= MANY_DIMS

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
            if self._has_scores:
                q = q[:, :: max(1, q.shape[1] // max(FIT_DRAWS, SCORES_PER_DIM * parametrization.dim))]
                target = self.target.but(beta=torch.ones_like(self.target.beta))
                whole = _sharpened(whole, q, smc.evaluate(self.context, target, q[:, None], self.home, True).force)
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
        scalings = RadialScaling, FunnelScaling, WallScaling
        population.global_moves = tuple(move for move in moves if isinstance(move, scalings))
        if self.pilot is not None and self.pilot.centers is None and Flip() not in moves:
            return population
        return replace(population, centers=centers if centers.shape[1] > 1 and not target.batch else None)


def _variant(parametrization: Parametrization, x: Tensor) -> Any:
    many = parametrization.dim >= MANY_DIMS
    return parametrization.gaussian_variant(x) if many else parametrization.best_variant(x, single=True)


def _sharpened(gaussian: Mixture, q: Tensor, forces: Tensor | None) -> Mixture:
    """One Gaussian, with less of the noise of its fit. ``forces`` are the potential's gradients at ``q (1, n, size)``.

    By Stein's identity, their regression on the positions has the precision as its slope. For a Gaussian that has no
    noise at all, and otherwise it is weighed against the first fit by its residuals.
    """
    parametrization, root = gaussian.parametrization, gaussian.roots[0, 0].double()
    if forces is None or len(root) == 1 or q.shape[1] <= 4 * len(root):
        return gaussian
    z = parametrization.offset(gaussian.centers, q)[0].double() @ gaussian.inverse_roots[0, 0].double().mT
    g = forces[0, 0].double() @ root
    centered, pulls = z - z.mean(0), g - g.mean(0)
    products = centered.mT @ pulls / len(z)
    slope = torch.linalg.solve_ex(centered.mT @ centered / len(z), products)[0]
    if not (slope.isfinite().all() and abs(products.diagonal().mean() - 1) < STEIN_TOLERANCE):
        return gaussian
    trust = 1 / (1 + DRAWS_PER_DIM / SCORES_PER_DIM * (pulls - centered @ slope).square().mean())
    values, vectors = torch.linalg.eigh((slope + slope.mT) / 2)
    variances = 1 / (1 + trust * (values - 1)).clamp(1 / MOST_CORRECTION, MOST_CORRECTION)
    center = parametrization.move(gaussian.centers, (trust * root @ (z.mean(0) - g.mean(0))).to(q.dtype)[None, None])
    roots = (root @ torch.linalg.cholesky((1 + 1 / len(root)) * (vectors * variances) @ vectors.mT))[None, None]
    inverse = torch.linalg.solve_triangular(roots, linalg.eye(roots), upper=False)
    return replace(gaussian, centers=center, roots=roots.to(q.dtype), inverse_roots=inverse.to(q.dtype))
