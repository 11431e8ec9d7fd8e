"""Systems of equations that may be dependent: their solutions from far away, their rank, and whether they're linear."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.manifolds import linalg
from torchgeowalk.randomness import Randomness

#: From points ``(..., n)`` to residuals ``(..., k)`` and their Jacobians ``(..., k, n)``.
Linearization = Callable[[Tensor], tuple[Tensor, Tensor]]

SETTLED = 0.75  # the power of eps that is a negligible change, relative to the point
MOST_STEPS = 60  # from far away, Gauss-Newton only halves the distance at each step
FIRST_DAMPING, RELAXING, STIFFENING = 0.1, 0.2, 8.0  # and its factors after a step that gains, and one that does not
LEAST_DAMPING = 100  # epsilons, which keep the system definite when equations are dependent
DEPENDENT = 0.5  # the power of eps below which a singular value is rounding; a solution has only ``SETTLED`` digits
LINEAR_PROBES, LINEAR_SCALES = 64, (1e-9, 1e12)  # points at which a linear map must have the same slopes


def tolerance(x: Tensor) -> Tensor:
    return torch.finfo(x.dtype).eps ** SETTLED * linalg.norm(x)


def scattered(random: Randomness, low: float, high: float, *size: int) -> Tensor:
    """Gaussian points whose scales are spread evenly in the logarithm."""
    return random.normal(*size) * low * (high / low) ** random.uniform(*size[:-1], 1)


def levenberg_marquardt(linearize: Linearization, x: Tensor) -> tuple[Tensor, Tensor]:
    """Where damped Gauss-Newton steps lead from each point, and whether that is a solution.

    Each equation is divided by the length of its gradient, so that residuals are distances whatever their units.
    """
    residual, jacobian = linearize(x)
    damping, least = torch.full_like(x[..., :1], FIRST_DAMPING), LEAST_DAMPING * torch.finfo(x.dtype).eps
    for _ in range(MOST_STEPS):
        lengths = linalg.norm(jacobian)
        distances, normals = residual / lengths[..., 0], jacobian / lengths
        solved = linalg.norm(distances) <= tolerance(x)
        if (solved | (damping > 1 / least)).all():
            break
        gram = normals @ normals.mT
        multipliers = linalg.solve(gram + damping.unsqueeze(-1) * linalg.eye(gram), distances.unsqueeze(-1))
        trial = x - linalg.finite_part((multipliers * normals).sum(-2))
        new_residual, new_jacobian = linearize(trial)
        # An inequality that held had no gradient, and so no unit.
        lengths = torch.where(jacobian.any(-1, keepdim=True), lengths, linalg.norm(new_jacobian))
        gains = (linalg.norm(new_residual / lengths[..., 0]) < linalg.norm(distances)) & ~solved
        x, residual = torch.where(gains, trial, x), torch.where(gains, new_residual, residual)
        jacobian = torch.where(gains.unsqueeze(-1), new_jacobian, jacobian)
        damping = (damping * torch.where(gains, RELAXING, STIFFENING)).clamp(least, 2 / least)
    return x, solved.squeeze(-1)


def _units(jacobians: Tensor, dim: int) -> Tensor:
    sizes = jacobians.abs().amax((0, dim), keepdim=True)[0]
    return torch.where(sizes > 0, sizes, 1)


def rank_and_units(jacobians: Tensor, exact: bool) -> tuple[int, Tensor]:
    """The usual rank of Jacobians ``(m, k, n)``, and the size of each equation's gradient ``(k, 1)``, on the host.

    They are ``exact`` if they do not depend on how near their points are to a solution.
    """
    eps, jacobians = torch.finfo(jacobians.dtype).eps, jacobians.detach().cpu().double()
    units = _units(jacobians, 2)
    singular = torch.linalg.svdvals(jacobians / units / _units(jacobians / units, 1))
    return int((singular > eps ** (SETTLED if exact else DEPENDENT) * singular[:, :1]).sum(-1).median()), units


def independent_rows(jacobian: Tensor, rank: int) -> Tensor:
    """The indices ``(..., rank)`` of rows that span the others, by Gram-Schmidt with pivoting."""
    rows = []
    for _ in range(rank):
        rows.append(linalg.norm(jacobian).nan_to_num(0).argmax(-2, keepdim=True))
        pivot = jacobian.take_along_dim(rows[-1], -2)
        jacobian = jacobian - pivot * (linalg.dot(jacobian, pivot) / linalg.dot(pivot, pivot))
    return torch.cat(rows, -2).squeeze(-1)


def is_linear(function: Function, random: Randomness, n: int) -> bool:
    """Whether autograd sees no second derivative, and the first is the same at points of every size."""
    with torch.inference_mode(False), torch.enable_grad():
        x = scattered(random, *LINEAR_SCALES, LINEAR_PROBES, n).clone().requires_grad_()
        try:
            values = function(x)
            total = (values * random.normal(values.shape[-1]).clone()).sum()
            slopes = torch.autograd.grad(total, x, create_graph=True)[0]
            curved = slopes.requires_grad and torch.autograd.grad(slopes.sum(), x, allow_unused=True)[0] is not None
        except (RuntimeError, ValueError):  # a linear map would be defined at all those points, and differentiable
            return False
    rounding = LEAST_DAMPING * torch.finfo(x.dtype).eps * slopes[0].abs()
    return not curved and bool(((slopes - slopes[0]).abs() <= rounding).all() and values.abs().max() < math.inf)
