"""Paths of rising ``beta``, whose steps are as long as the weights allow."""

import math

import torch
from torch import Tensor

from torchgeowalk.engine.engine import Engine, Path
from torchgeowalk.engine.mixing import advance, report
from torchgeowalk.engine.population import Population
from torchgeowalk.target import Target


def _gaps(population: Population) -> Tensor:
    """How fast each walker's potential rises with ``beta``."""
    state = population.state
    gaps = state.energy.double() if state.reference is None else state.energy.double() - state.reference
    return gaps.nan_to_num(math.inf, math.inf)


def cool(population: Population, least: float = 0.6) -> tuple[Target, Tensor]:
    """The path of each problem's longest step towards ``beta = 1`` that leaves ``least`` of its walkers effective."""
    gaps = _gaps(population).flatten(1)
    sample = gaps[:, :: max(1, gaps.shape[1] // 1024)]
    sample = (sample - sample.amin(-1, keepdim=True)).nan_to_num(math.inf, math.inf).to(population.target.beta.dtype)
    typical = sample.nan_to_num(posinf=math.nan).nanmedian(-1, keepdim=True).values.clamp_min(1e-9)
    trials = 2 ** torch.linspace(-8, 8, 41, dtype=sample.dtype, device=sample.device) / typical
    weights = torch.exp(-trials.unsqueeze(-1) * sample.unsqueeze(1))
    kept = weights.sum(-1).square() / weights.square().sum(-1) / sample.isfinite().sum(-1, keepdim=True)
    passing = (kept >= least).sum(-1, keepdim=True)
    change = torch.where(kept[:, -1:] < least, trials.gather(-1, (passing - 1).clamp_min(0)), 1)
    return towards(population, (population.target.beta + change.unsqueeze(-1)).clamp_max(1))


def finish(population: Population) -> tuple[Target, Tensor]:
    return towards(population, torch.ones_like(population.target.beta))


def towards(population: Population, beta: Tensor) -> tuple[Target, Tensor]:
    target, gaps = population.target, _gaps(population)
    log_weights = torch.where(gaps.isfinite(), (target.beta.double() - beta.double()) * gaps, -math.inf)
    return target.but(beta=beta, reference=None if beta.min() == 1 else target.reference), log_weights


def cooling_stage(engine: Engine, population: Population, path: Path = cool, phase: str = "tempering") -> bool:
    """Cool and move once. Returns whether every problem has reached its target."""
    steps = population.steps
    report(engine, population, phase, advance(engine, population, path)[0])
    if population.steps > 1.5 * steps:  # too short a stage would hand its error on to the next weights
        advance(engine, population)
    return bool(population.target.beta.min() == 1)
