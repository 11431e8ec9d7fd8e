"""The heat kernel of SO(3) against the uniform law, as a function of the angle ω of a rotation and of the time t.

It is Σ (2l + 1) exp(-l (l + 1) t / 2) χₗ(ω) over the characters χₗ. At short times that converges slowly and cancels,
and Poisson summation turns it into one over the geodesics that lead to the rotation. Everything here is in float64.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgeowalk.distributions.quadrature import GaussLegendre
from torchgeowalk.manifolds import linalg

_SHORT = 0.7  # the time up to which three geodesics give every digit: the fourth weighs exp(-4π² / t)
_CHARACTERS = 9  # which give every digit from then on
_LEAST_ANGLE = 1e-4  # below this the two longer geodesics cancel, and their sum no longer changes
_WINDOW = 9.0  # scales, beyond which the mass is below rounding
_RULE = GaussLegendre(64)  # gives ten digits of the entropy
#: The angle's density is at most this many times that of ``propose``: 2 exp(t / 8) at short times, and 2.2 later.
ENVELOPE = 2.5


def log_kernel(angle: Tensor, fall: Tensor, time: Tensor) -> Tensor:
    """``fall`` is sin²(ω / 2). Unlike the angle, it is a smooth function of the rotation at 0."""
    short, long = _either_side(time)
    stretch = linalg.arc_ratio(fall / 4, angle / 2 / (angle / 2).sin())
    direct = math.log(8 * math.pi) / 2 - 1.5 * short.log() + short / 8 - 2 * fall * stretch**2 / short + stretch.log()
    far = angle.clamp_min(_LEAST_ANGLE)
    detours = sum(length * weight for length, weight in _detours(far, short)) / far
    series = functools.reduce(torch.add, (weight * character for weight, character in _characters(1 - 2 * fall, long)))
    return torch.where(time <= _SHORT, direct + torch.log1p(-detours), torch.log1p(series))


def log_kernel_slope(angle: Tensor, time: Tensor) -> Tensor:
    """The derivative of ``log_kernel`` in the angle."""
    short, long = _either_side(time)
    far = angle.clamp_min(_LEAST_ANGLE)
    detours = list(_detours(far, short))
    total = far - sum(length * weight for length, weight in detours)
    rise = 1 - sum(weight * (1 - length * (length - far) / short) for length, weight in detours)
    direct = (rise / total - 0.5 / (far / 2).tan()) * (angle / far) - angle / short
    series, series_slope, slope = torch.ones_like(direct), torch.zeros_like(direct), torch.zeros_like(angle)
    for degree, (weight, character) in enumerate(_characters(angle.cos(), long), 1):
        slope = slope - 2 * degree * (degree * angle).sin()  # each character adds 2 cos lω to the last
        series, series_slope = series + weight * character, series_slope + weight * slope
    return torch.where(time <= _SHORT, direct, series_slope / series)


def divergence_from_uniform(scale: Tensor) -> Tensor:
    nodes, weights = _RULE.like(scale)
    time, end = scale.square().unsqueeze(-1), (_WINDOW * scale.detach()).clamp_max(math.pi).unsqueeze(-1)
    angles = end * nodes
    fall = (angles / 2).sin().square()
    log = log_kernel(angles, fall, time)
    # The kernel less 1 integrates to 0. Taking it away keeps the digits of a law that is nearly uniform.
    integrand = log.exp() * log - torch.where(time <= _SHORT, 0, log.expm1())
    return (2 / math.pi * end * fall * integrand) @ weights


def propose(parameters: Tensor, tries: int) -> tuple[Tensor, Tensor]:
    """Angles, from scales ``(rows, 1)``: the length of a tangent Gaussian at short times, and later uniform."""
    scale = parameters[:, 0]
    z = torch.randn(tries, len(scale), 3, dtype=scale.dtype, device=scale.device)
    length = torch.linalg.vector_norm(z, dim=-1)
    angle = torch.where(scale.square() <= _SHORT, scale * length, math.pi * (1 - torch.rand_like(length)))
    accepted = torch.rand_like(angle).log() < log_acceptance(angle, scale)
    return angle.unsqueeze(-1), accepted & (angle <= math.pi)


def log_acceptance(angle: Tensor, scale: Tensor) -> Tensor:
    time, fall, length = scale.square(), (angle / 2).sin().square(), angle / scale
    maxwell = (math.sqrt(2 / math.pi) * length.square() / scale).log() - length.square() / 2
    density = log_kernel(angle, fall, time) + (2 / math.pi * fall).log()
    return density - torch.where(time <= _SHORT, maxwell, -math.log(math.pi)) - math.log(ENVELOPE)


def _either_side(time: Tensor) -> tuple[Tensor, Tensor]:
    """Times at which each of the two sums is safe, and which are ``time`` where that sum is used."""
    return torch.where(time <= _SHORT, time, _SHORT), torch.where(time <= _SHORT, _SHORT, time)


def _detours(angle: Tensor, time: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The signed lengths of the two next shortest geodesics, and their Gaussian weights against the shortest's."""
    for turn in (-2 * math.pi, 2 * math.pi):
        yield angle + turn, (-turn * (angle + turn / 2) / time).exp()


def _characters(cos: Tensor, time: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """From l = 1: the weight of each character, and the character, as a polynomial in cos ω."""
    before, character = torch.ones_like(cos), 1 + 2 * cos
    for degree in range(1, _CHARACTERS + 1):
        yield (2 * degree + 1) * (-degree * (degree + 1) / 2 * time).exp(), character
        before, character = character, 2 * cos * character - before
