"""The one loop: path, reweight, resample, move, tune."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.engine.journal import Journal
from torchgeowalk.engine.noise import CompiledNoise
from torchgeowalk.engine.population import Population, resample
from torchgeowalk.kernels import Info, Kernel
from torchgeowalk.kernels.base import Noise, Tuning
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.compiler import Compiler
from torchgeowalk.runtime.report import Observer, Report
from torchgeowalk.target import FittedReference, Geodesics, Motion, Preconditioned, State, Target, fit_preconditioner

#: Picks the next target, and gives the log weights that take the walkers there (``None`` if they are all equal).
Path = Callable[[Population], tuple[Target, Tensor | None]]

#: How many frozen steps one compiled call takes, to spread its overhead.
FUSED = 8


def _by_coordinate(q: Tensor) -> Tensor:
    return q.mT.contiguous().mT


def _steps(kernel: Kernel, target: Target, state: State, tuning: Tuning, noise: Noise) -> tuple[State, Info]:
    total: Any = 0
    divergent = None
    for index in range(len(noise[0])):
        state, info = kernel.step(target, state, tuning, tuple(part[index] for part in noise))
        total = total + info.acceptance.to(target.beta.dtype)
        divergent = info.divergent  # only dynamics diverge, and their steps are not fused
    return state, Info(total, divergent)


class Engine:
    """Advances populations, and keeps a run's random numbers, counts, clock and observers."""

    def __init__(
        self,
        random: Randomness,
        compile: bool | str = "auto",
        max_seconds: float | None = None,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.random, self.compiler, self.observers = (
            random,
            Compiler(compile, random.device.type == "cuda"),
            list(observers),
        )
        self.deadline = math.inf if max_seconds is None else time.monotonic() + max_seconds
        #: Points at which the function was evaluated, for one problem. With no function, points that were proposed.
        self.evaluations = 0
        self.stages = 0
        self.journal = Journal()

    @property
    def work(self) -> float:
        """Seconds of moves so far, estimated from counts alone, so that a seed reproduces every choice."""
        return self.compiler.spent

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For work that never calls the user's function, and so is neither counted nor reported."""
        evaluations, stages, observers, self.observers = self.evaluations, self.stages, self.observers, []
        try:
            yield
        finally:
            self.evaluations, self.stages, self.observers = evaluations, stages, observers

    def evaluate(self, target: Target, q: Tensor, fallback: Tensor | None = None, gradient: bool = False) -> State:
        """``target.evaluate``, counted and checked."""
        self.evaluations += q.shape[1] * q.shape[2]
        return self.checked(target, target.evaluate(q, fallback, gradient))

    def checked(self, target: Target, state: State) -> State:
        if target.sampling and target.function is not None and (state.energy == -math.inf).any():
            point = state.point[state.energy == -math.inf][0]
            raise ValueError(
                f"log_prob is NaN or +inf at x = {checks.show(point)}. Return -inf where there is no mass, or "
                f"pass a region that leaves such points out. If log_prob only overflows, use dtype=torch.float64."
            )
        return state

    def populate(self, target: Target, kernel: Kernel, x: Tensor, alone: bool = False) -> Population:
        """Walkers at points ``(problems, islands, walkers, *shape)`` inside the region.

        With ``alone``, each island tunes its own step.
        """
        kernel.check(target)
        manifold, parametrization = target.manifold, target.parametrization
        suits = parametrization is not None and (parametrization.preferred or not manifold.exact)
        motion: Motion = Geodesics(manifold)
        if parametrization is not None and (suits if kernel.shaped is None else kernel.shaped):
            motion = Preconditioned.round(parametrization, target.beta.new_ones(target.problems))
        target = target.but(motion=motion)
        state = self.evaluate(target, motion.lift(x, self.random), x, gradient=kernel.uses_gradient)
        population = self.adopt(target, kernel, state, alone)
        self.reshape(population)
        return population

    def adopt(self, target: Target, kernel: Kernel, state: State, alone: bool = False) -> Population:
        """A population of walkers that are evaluated already, with a first guess at their tuning."""
        dim = target.manifold.dim
        guess = min(target.motion.longest_step, dim ** (-0.25 if kernel.uses_gradient else -0.5))
        step = target.beta.new_full((target.problems, state.energy.shape[1] if alone else 1, 1), guess)
        return Population(
            target, kernel, state, kernel.start(target, step), 2 if kernel.uses_gradient else 2 * min(dim + 1, 50)
        )

    def reshape(self, population: Population) -> None:
        """Learn the target's shape from the walkers."""
        target, state = population.target, population.state
        if isinstance(target.motion, Preconditioned):
            parametrization = target.motion.parametrization
            every = max(1, population.size[1] * population.size[2] // max(1024, 16 * parametrization.dim))
            q = state.position.flatten(1, 2)[:, ::every]
            modes = population.centers
            centers = parametrization.center(q) if modes is None else modes[0, torch.cdist(q, modes).argmin(-1)]
            offsets = parametrization.offset(centers, q)
            forces = None if state.force is None else state.force.flatten(1, 2)[:, ::every]
            population.target = target.but(motion=fit_preconditioner(target.motion, offsets, forces))
        few = state.map(lambda field: field[:, :, : math.ceil(256 / field.shape[1])])
        population.tuning = population.kernel.plan(population.target, few, population.tuning)

    def move(self, population: Population, steps: int, tune: bool = False, compile: bool = True) -> Info:
        """Take steps, and return each walker's mean acceptance and count of divergences."""
        kernel, target, state, tuning = population.kernel, population.target, population.state, population.tuning
        size = population.size
        self.compiler.spend(Compiler.estimate(steps * kernel.effort(tuning), state.position.numel()))
        compile = compile and self.compiler.active and not target.manifold.is_complex
        jit = self.compiler if compile else lambda function: function
        random = CompiledNoise(self.random, jit) if compile and state.energy.is_cpu else self.random
        accepted, divergent, taken = torch.zeros_like(state.energy), None, 0
        crossed, interval = 0, 1 if kernel.uses_gradient else max(FUSED, target.manifold.dim)
        whole = compile and not kernel.compiles_in_pieces(tuning)
        fused = FUSED if whole and not (tune or kernel.uses_gradient) else 1
        # Points too short to fill a vector register are stored by coordinate, so that it can span walkers instead.
        across = whole and state.position.ndim == 4 and state.position.shape[-1] <= 4 and not kernel.uses_gradient
        while taken < steps:
            count = fused if steps - taken >= fused else 1
            noise = kernel.noise(target, tuning, random, count, *size)
            if whole:
                state = state._replace(position=_by_coordinate(state.position)) if across else state
                state, info = jit(_steps)(kernel, target, state, tuning, noise)
            else:
                state, info = kernel.step(target, state, tuning, tuple(part[0] for part in noise), jit)
            self.evaluations += count * kernel.cost(tuning) * size[1] * size[2]
            taken += count
            accepted += info.acceptance
            if info.divergent is not None:
                divergent = info.divergent.int() if divergent is None else divergent + info.divergent
            if tune:
                tuning = kernel.tune(target, tuning, info)
            if taken == steps or taken - crossed >= interval:
                crossed = taken
                for crossing in population.global_moves:
                    if taken < steps and crossing.suffices_once:
                        continue
                    noise = crossing.noise(target, {}, random, 1, *size)
                    state = jit(_steps)(crossing, target, state, {}, noise)[0]
                    self.evaluations += size[1] * size[2]
            if self.out_of_time:
                break
        population.state, population.tuning = state, tuning
        return Info(accepted / max(taken, 1), divergent)

    def reweight(self, population: Population, target: Target, log_weights: Tensor | None) -> None:
        """Take the walkers to another target by their weights, and resample."""
        state = population.state
        if log_weights is not None:
            population.log_mass = population.log_mass + log_weights.logsumexp(-1) - math.log(population.size[2])
            state = resample(state, log_weights, self.random.uniform(*population.size[:2], 1))
        population.target, population.state = target, state if target.reference else state._replace(reference=None)

    def retarget(self, population: Population, path: Path) -> None:
        """The first half of a stage: follow the path, reweight, resample, and learn the new shape."""
        self.reweight(population, *path(population))
        target, state, gradient = population.target, population.state, population.kernel.uses_gradient
        # A fresh lift is an exact Gibbs move. Without it, walkers that are far from equilibrium can sink towards a
        # parametrization's apex, where their points seem to mix and do not. A fitted reference gives the lifts another law.
        relift = state.base is not None and not isinstance(target.reference, FittedReference)
        if relift or gradient:
            position = target.motion.lift(state.point, self.random) if relift else state.position
            population.state = self.evaluate(target, position, state.point, gradient)
        self.reshape(population)

    def stage(self, population: Population, path: Path, tune: bool = True) -> Info:
        self.retarget(population, path)
        return self.move(population, population.steps, tune)

    def report(self, phase: str, temperature: Tensor | float, **fields: Tensor | None) -> None:
        """End a stage, and tell the observers. ``fields`` are those of ``Report``."""
        for observer in self.observers:
            observer(Report(self.stages, phase, self.evaluations, temperature, **fields))
        self.stages += 1
