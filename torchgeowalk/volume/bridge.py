"""A path of temperatures between the target and a law whose normaliser is known."""

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import tune_step
from torchgeowalk.engine.cooling import cool, cooling_stage, finish, towards
from torchgeowalk.engine.mixing import report, stay
from torchgeowalk.kernels.base import Tuning
from torchgeowalk.target import Target

#: A target, the tuning for it, and a count of steps.
Stage = tuple[Target, Tuning, int]


class Bridge:
    """The product of an island's mean weights along the path estimates the ratio of the ends' normalisers."""

    #: Whether walkers go from the target to the known law, so that islands estimate 1 / Z and not Z.
    backwards = False

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def start(self, walkers: int) -> Population:
        """Fresh islands at the hot end, with the known normaliser in their ``log_mass``."""
        raise NotImplementedError

    def rehearse(self, walkers: int) -> list[Stage]:
        """Choose the path and each stage's tuning. Walkers that chose their own would give a biased estimate."""
        engine, population = self.engine, self.start(walkers)
        stages: list[Stage] = []
        while len(stages) < 5000 and not engine.out_of_time:
            # Where a path widens, its weights have heavy tails. With long steps or short stages, rare walkers would
            # carry much of the mean, and nearly every island would come out too low together.
            target, log_weights = cool(population, 0.85 if stages else 0.7)
            if target.beta.min() == 1:
                break
            engine.reweight(population, target, log_weights)
            if not stages:
                engine.retarget(population, stay)
                tune_step(engine, population)
            cooling_stage(engine, population, stay)
            stages.append((population.target, population.tuning, 3 * population.steps // 2))
        return stages

    def cross(self, stages: list[Stage], walkers: int) -> tuple[Tensor, Population]:
        """Each island's log estimate ``(problems, islands)``, and the walkers at the far end."""
        engine = self.engine
        done, population = engine.journal.carry("crossing", lambda: (0, self.start(walkers)))
        effort = sum(steps * population.kernel.effort(tuning) for _, tuning, steps in stages)
        engine.compiler.expect(engine.compiler.estimate(effort, population.state.position.numel()))
        for target, population.tuning, steps in stages[done:]:
            engine.reweight(population, target, towards(population, target.beta)[1])
            if population.kernel.uses_gradient:
                state = population.state
                population.state = engine.evaluate(target, state.position, state.point, gradient=True)
            report(engine, population, "tempering", engine.move(population, steps))
            engine.checked(target, population.state)
            if engine.out_of_time:
                break
            done += 1
            engine.journal.mark("crossing", (done, population))
        engine.reweight(population, *finish(population))
        return torch.as_tensor(population.log_mass), population
