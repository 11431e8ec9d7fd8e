"""Cheaper draws from a target on a flat space that is all but Gaussian, as a posterior of much data is."""

import math
from dataclasses import replace

import torch

from torchgeowalk import smc
from torchgeowalk.kernels import Hamiltonian
from torchgeowalk.kernels.global_moves import Independence
from torchgeowalk.kernels.hamiltonian import LONGEST_STEP, LONGEST_TRAJECTORY
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.laplace import DENSE_DIMS
from torchgeowalk.smc import Population
from torchgeowalk.target import Mixture, Preconditioned

MOST_STEPS = 2  # in a trajectory that is tried
ROUND = 0.7  # the least curvature, in units of the walkers' spread; a Gaussian's measures 0.75 to 1
COSTLY = 2**11  # numbers for each point, from which the function is most of a step's work
GOOD_ACCEPTANCE = 0.7  # of independent proposals. With less, some walkers stick where the Gaussian is too thin
WIDE_SHARE, WIDER = 0.1, 1.5  # of the proposals are wider, by so many over the root of the dimension, for the tails


def _needs_only_dynamics(population: Population) -> bool:
    shaped = isinstance(population.kernel, Hamiltonian) and isinstance(population.target.motion, Preconditioned)
    return shaped and not population.global_moves


def take_long_strides(context: Context, population: Population) -> bool:
    """Choose a quarter turn in one or two steps, if it meets the kernel's aim for acceptance. Returns whether.

    Tuning lengthens the step a little at a time, and so may never learn that one step crosses such a well.
    """
    if not _needs_only_dynamics(population) or population.tuning["curvature"].min() < ROUND:
        return False
    kernel, tuning = population.kernel, population.tuning
    for count in range(1, min(MOST_STEPS + 1, tuning["num_steps"])):
        step = min(LONGEST_TRAJECTORY / count, LONGEST_STEP) * tuning["curvature"].rsqrt()
        trial = replace(
            population, tuning={**tuning, "num_steps": count, "step": step, "longest": step, "chosen": True}
        )
        if smc.move(context, trial, 1, compile=False).acceptance.mean() >= kernel.aim:
            population.tuning, population.steps = trial.tuning, 2
            return True
    return False


def suits_independence(context: Context, population: Population) -> bool:
    """Whether proposals from one Gaussian, which need no gradient, are worth having and are mostly accepted."""
    target = population.target
    whole = target.manifold.flat and target.region is None and not target.batch
    if not (whole and target.footprint.numbers >= COSTLY and _needs_only_dynamics(population)):
        return False
    trial = independent(population)
    return trial is not population and bool(
        smc.move(context, trial, 2, compile=False).acceptance.mean() > GOOD_ACCEPTANCE
    )


def independent(population: Population) -> Population:
    """The walkers with such proposals as their kernel; or as they are, if no Gaussian fits.

    The Gaussian is that whose forces fit theirs by least squares, which has none of a sample covariance's noise.
    """
    state, parametrization = population.state, population.target.parametrization
    assert state.force is not None and parametrization is not None
    q, forces = state.position.flatten(0, 2).double(), state.force.flatten(0, 2).double()
    if len(q) < 2 * parametrization.dim or parametrization.dim > DENSE_DIMS:
        return population
    # The offsets are ``z @ shape``, for orthonormal ``z``.
    z, shape = torch.linalg.qr(q - q.mean(0))
    hessian = z.T @ forces @ shape.T
    lower, failed = torch.linalg.cholesky_ex((hessian + hessian.T) / 2)
    if failed:
        return population
    rows = torch.linalg.solve_triangular(lower, shape, upper=False)
    center = q.mean(0) - forces.mean(0) @ rows.T @ rows
    rows = torch.stack([rows, (1 + WIDER / math.sqrt(parametrization.dim)) * rows])
    log_weights = q.new_tensor([1 - WIDE_SHARE, WIDE_SHARE]).log()
    mixture = Mixture.of_rows(parametrization, center.expand(2, -1).to(state.position.dtype), rows, log_weights)
    return replace(population, kernel=Independence(mixture), state=state._replace(force=None))
