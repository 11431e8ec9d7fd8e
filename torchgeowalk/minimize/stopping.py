"""When a run may end, and whether its best value can be trusted. Every answer is a tensor with one for each problem."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.minimize.problem import Problem

QUORUM = 3  # islands that must find a value before it is trusted
# Islands after which a better basin would probably have shown: of descents, and of CMA-ES, whose islands each see
# more, and cost more, in many dimensions.
DESCENTS, FEWEST_POPULATIONS, MOST_POPULATIONS, POPULATION_DIMENSIONS = 64, 5, 48, 120
UNSCREENED = 8  # with more draws for each start, all favour the same basins, and their being unanimous says little
THOROUGH, LIGHT = 12_000, 64  # effort that is always spent on an objective with gradients, if a call takes so many
PATIENCE, LIMIT = 300_000, 3_000_000  # with no limit from the user: effort without progress, and in all
RARE = 0.1  # the share of the islands below which the best well of a plateau is a lucky find
FAR_AWAY = 1e18  # a point with a coordinate so many times larger than a start's has run off


def among_needles(problem: Problem) -> Tensor:
    """Whether most islands never left a plateau, and few found the best. Deeper wells may be rarer still."""
    archive = problem.archive
    values = archive.entries["values"]
    levels = 1 + ((values[:, 1:] > values[:, :-1]) & (values[:, 1:] < math.inf)).sum(-1)
    graded = problem.graded | (levels > 2)  # an indicator has no deeper wells
    return graded & (3 * archive.stranded > 2 * archive.islands) & (agreeing(problem) < RARE * archive.islands)


def agreeing(problem: Problem) -> Tensor:
    """How many islands have ended at the best value. Where every value has been the same, that is no evidence."""
    archive, objective = problem.archive, problem.objective
    return archive.agreeing(archive.best if objective.noisy else objective.best).masked_fill(flat(problem), 0)


def flat(problem: Problem) -> Tensor:
    return problem.flat & (problem.objective.best >= problem.plateau)


def unbounded(problem: Problem) -> Tensor:
    objective = problem.objective
    best, start = (problem.manifold.magnitude(x) for x in (objective.point, objective.fallback))
    return (objective.best == -math.inf) | (best > FAR_AWAY * start.clamp_min(1))


def settled(problem: Problem, ranks: int = 1) -> Tensor:
    """Whether the best value has a quorum, after enough islands. Those of so many ``ranks`` are yet to be pooled."""
    islands, count = problem.archive.islands, agreeing(problem)
    enough = max(FEWEST_POPULATIONS, min(MOST_POPULATIONS, POPULATION_DIMENSIONS // problem.manifold.dim))
    enough = (DESCENTS if problem.gradient else enough) // ranks
    many = islands >= enough
    if not problem.objective.noisy and (problem.draws < UNSCREENED or not problem.gradient):
        many |= (count >= islands) & (islands >= enough // 4)
    return (count >= QUORUM) & many & ~among_needles(problem)


class StoppingRule:
    """Agreement ends a run once it has spent twice the effort that the best value took."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        #: The last real improvement, and the effort that it took.
        self.best = torch.full_like(problem.objective.best, math.inf)
        self.found = torch.zeros_like(self.best)

    def reason(self) -> str | None:
        """After each round."""
        problem, objective = self.problem, self.problem.objective
        improved = objective.best < self.best - problem.archive.tolerance
        self.best = torch.where(improved, objective.best, self.best)
        self.found = self.found.masked_fill(improved, objective.effort)
        finished = flat(problem) | (objective.best == -math.inf)
        if objective.stop_below is None:
            least = THOROUGH * problem.patience if problem.gradient and objective.width >= LIGHT else 0
            thorough = objective.effort > (2 * self.found).clamp_min(least)
            finished |= thorough & settled(problem, objective.context.ranks.size)
        elif not objective.noisy:
            finished |= objective.best <= objective.stop_below
        if finished.all():
            return "agreement"
        patience = problem.patience * (3 if objective.noisy else 1)
        stalled = objective.effort > (3 * self.found).clamp(PATIENCE * patience, LIMIT * problem.patience)
        return "stalled" if not objective.context.limited and (finished | stalled).all() else None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "found": self.found}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
