"""Paths: each picks a population's next target, and gives the log weights that take the walkers there."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.smc.population import Population
from torchgeowalk.target import Target

#: The log weights are ``None`` if they are all equal.
Path = Callable[[Population], tuple[Target, Tensor | None]]

ESS_FRACTION = 0.6  # of the walkers stay effective in a step of tempering: the usual choice is 0.5 to 0.7
SAMPLE_SIZE = 1024  # walkers whose energies choose the step, which gives that fraction to a few percent
OCTAVES, TRIALS = 8, 41  # steps are tried this far on each side of 1 / the median energy, 32% apart
LEAST_SPREAD = 1e-9  # of energies, so that a flat target gets a finite step


def stay(population: Population) -> tuple[Target, None]:
    return population.target, None


def to_beta(beta: Tensor, resample: bool = True) -> Path:
    """To this inverse temperature. Without ``resample``, walkers stay independent, and only their moves adjust."""

    def path(population: Population) -> tuple[Target, Tensor | None]:
        target, energies = population.target, _excess_energies(population)
        log_weights = torch.where(energies.isfinite(), (target.beta.double() - beta.double()) * energies, -math.inf)
        reference = None if target.reference is None or beta.min() == 1 else target.reference
        return target.but(beta=beta, reference=reference), log_weights if resample else None

    return path


def to_target(population: Population) -> tuple[Target, Tensor | None]:
    """To ``beta = 1``, however uneven the weights."""
    return to_beta(torch.ones_like(population.target.beta))(population)


def adaptive_tempering(ess_fraction: float = ESS_FRACTION, final_beta: float = 1.0) -> Path:
    """By each problem's longest step that leaves this share of its walkers effective (Jasra and others 2011)."""

    def path(population: Population) -> tuple[Target, Tensor | None]:
        return to_beta(next_beta(population, ess_fraction).clamp_max(final_beta))(population)

    return path


def next_beta(population: Population, ess_fraction: float) -> Tensor:
    energies = _excess_energies(population).flatten(1)
    energies = energies[:, :: max(1, energies.shape[1] // SAMPLE_SIZE)]
    energies = (energies - energies.amin(-1, keepdim=True)).nan_to_num(math.inf, math.inf).to(population.target.beta)
    typical = energies.nan_to_num(posinf=math.nan).nanmedian(-1, keepdim=True).values.nan_to_num(1)
    octaves = torch.linspace(-OCTAVES, OCTAVES, TRIALS, dtype=energies.dtype, device=energies.device)
    changes = 2**octaves / typical.clamp_min(LEAST_SPREAD)
    weights = torch.exp(-changes.unsqueeze(-1) * energies.unsqueeze(1))
    fractions = weights.sum(-1).square() / weights.square().sum(-1) / energies.isfinite().sum(-1, keepdim=True)
    longest = changes.gather(-1, ((fractions >= ess_fraction).sum(-1, keepdim=True) - 1).clamp_min(0))
    # If even the longest trial passes, most walkers share the lowest energy, and nothing is gained by going slowly.
    change = torch.where(fractions[:, -1:] < ess_fraction, longest, longest.clamp_min(1))
    return population.target.beta + change.unsqueeze(-1)


def _excess_energies(population: Population) -> Tensor:
    """How fast each walker's potential rises with ``beta``."""
    state = population.state
    energies = state.energy.double() if state.reference is None else state.energy.double() - state.reference
    return energies.nan_to_num(math.inf, math.inf)
