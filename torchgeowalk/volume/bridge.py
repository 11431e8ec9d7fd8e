"""Estimates of a normalising constant, by tempering to the target from a reference law that resembles it.

A pilot run finds the target. The path from a law fitted to its draws is short even when the region is a minute part
of its manifold, where halving the volume at each stage would take hundreds of noisy stages. The reference is
normalised and has exact draws, so the product of an island's mean weights estimates the constant without bias.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import first_kernel, tune_step
from torchgeowalk.engine.mixing import report, stay
from torchgeowalk.kernels.base import Kernel, Tuning
from torchgeowalk.kernels.crossings import Flip, Jump
from torchgeowalk.sampling import Samples
from torchgeowalk.sampling.run import ISLANDS
from torchgeowalk.sampling.tempering import cool, cooling_stage, finish, towards
from torchgeowalk.target import HOT, FittedReference, Mixture, Reference, Shaped, Target


class Bridge:
    """Each call of ``cross`` gives a new, independent set of islands."""

    def __init__(self, engine: Engine, target: Target, pilot: Samples) -> None:
        self.engine, self.pilot = engine, pilot.warm and pilot.warm.population
        x = (pilot.points if pilot.batch else pilot.points[None]).flatten(1, 2)
        self.points = x = x[:, :: max(1, x.shape[1] // max(2048 // math.isqrt(len(x)), 64 * target.manifold.dim))].to(
            target.beta.device
        )
        self.stages: list[tuple[Target, Tuning, int]] = []
        self.home = x[:, None, :1]
        self.kernel: Kernel = self.pilot.kernel if self.pilot else first_kernel(engine, target, x[:, None])
        self.target = target.but(beta=torch.full_like(target.beta, HOT))
        self.cover = target.manifold.cover()
        if self.cover is not None:
            self.kernel = self.kernel.in_cover()
            self.target = self.target.but(motion=Shaped.round(self.cover, target.beta.flatten()))
            self.target = self.target.but(reference=self._fit())

    def _fit(self) -> FittedReference:
        cover, random, crossings = self.cover, self.engine.random, self.pilot.crossings if self.pilot else ()
        assert cover is not None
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

    def _start_in_cover(self, walkers: int) -> Population:
        engine, target, kernel = self.engine, self.target, self.kernel
        assert isinstance(target.reference, FittedReference) and self.cover is not None
        q, counts = target.reference.draw(engine.random, target.problems, ISLANDS, walkers)
        x, base = self.cover.lower(q)
        counts &= target.inside(x) & torch.as_tensor(base).isfinite()
        q = torch.where(counts.unsqueeze(-1), q, self.cover.lift(self.home, engine.random))
        state = engine.evaluate(target, q, self.home)
        state = state._replace(energy=torch.where(counts, state.energy, math.inf))
        population = engine.adopt(target, kernel, state)
        centers = target.reference.mixture.centers
        return replace(population, centers=centers if centers.shape[1] > 1 and not target.batch else None)

    def _start_at_point(self, walkers: int) -> Population:
        """With no cover: a Gaussian so narrow that the manifold is flat across it, to a part in ten thousand."""
        engine, manifold, home = self.engine, self.target.manifold, self.home
        assert self.pilot is not None
        basis = torch.eye(manifold.noise_size, dtype=self.target.beta.dtype, device=home.device)
        frame = manifold.gaussian(home.expand(-1, 1, len(basis), *manifold.shape), basis.expand(len(home), 1, -1, -1))
        left, stretches, _ = torch.linalg.svd(manifold.flatten(frame), full_matrices=False)
        left, stretches = left[..., : manifold.dim], stretches[..., None, : manifold.dim]
        width = 0.01 * self.pilot.tuning["step"].unsqueeze(-1) * stretches[..., -1:]
        z = engine.random.normal(len(home), ISLANDS, walkers, manifold.dim)
        x = manifold.walk(home.expand(-1, ISLANDS, walkers, *manifold.shape), (z * width / stretches) @ left.mT)[0]
        center = manifold.flatten(home)
        target = self.target.but(reference=Reference(manifold, center, width.expand_as(center), ambient=True))
        inside = target.inside(x)
        population = engine.populate(target, self.kernel, torch.where(manifold.per_point(inside), x, home))
        population.tuning["step"] = 0.01 * self.pilot.tuning["step"]
        population.state = population.state._replace(energy=torch.where(inside, population.state.energy, math.inf))
        # The reference is normalised in the coordinates' space. This is its integral over the manifold.
        across = (manifold.dim - manifold.size) * (width * math.sqrt(2 * math.pi)).log()
        population.log_mass = (across[..., 0] - stretches.log().sum(-1)).squeeze(-1).double()
        return population

    def _start(self, walkers: int) -> Population:
        return self._start_at_point(walkers) if self.cover is None else self._start_in_cover(walkers)

    def rehearse(self, walkers: int) -> list[tuple[Target, Tuning, int]]:
        """Choose the path and each stage's tuning. Walkers that chose their own would give a biased estimate."""
        engine, population = self.engine, self._start(walkers)
        while len(self.stages) < 5000 and not engine.out_of_time:
            # This path widens, so its weights have heavy tails. With long steps or short stages, rare walkers would
            # carry much of the mean, and nearly every island would come out too low together.
            step = cool(population, 0.85 if self.stages or self.cover is None else 0.7)
            if step[0].beta.min() == 1:
                break
            engine.reweight(population, *step)
            if not self.stages:
                engine.retarget(population, stay)
                tune_step(engine, population)
            cooling_stage(engine, population, stay)
            self.stages.append((population.target, population.tuning, 3 * population.steps // 2))
        return self.stages

    def cross(self, walkers: int) -> tuple[Tensor, Population]:
        """Each island's log estimate ``(problems, islands)``, and the walkers at the target."""
        engine = self.engine
        done, population = engine.journal.carry("crossing", lambda: (0, self._start(walkers)))
        efforts = sum(steps * self.kernel.effort(tuning) for _, tuning, steps in self.stages)
        engine.compiler.expect(engine.compiler.estimate(efforts, population.state.position.numel()))
        for target, population.tuning, steps in self.stages[done:]:
            engine.reweight(population, target, towards(population, target.beta)[1])
            if self.kernel.uses_gradient:
                population.state = engine.evaluate(target, population.state.position, self.home, gradient=True)
            report(engine, population, "tempering", engine.move(population, steps))
            engine.checked(target, population.state)
            if engine.out_of_time:
                break
            done += 1
            engine.journal.mark("crossing", (done, population))
        engine.reweight(population, *finish(population))
        return torch.as_tensor(population.log_mass), population
