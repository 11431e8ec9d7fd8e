"""The angle θ between a von Mises-Fisher draw and its mode, whose density is proportional to exp(κ cos θ) sinⁿ⁻² θ.

An angle is held as tan(θ / 2), which keeps its digits at both poles and needs no trigonometry. Concentrations are in
float64, and angles in the dtype of the draws. Nothing here carries gradients.
"""

import functools
import math

import torch
from torch import Tensor

from torchgeowalk.distributions.quadrature import GaussLegendre
from torchgeowalk.distributions.rejection import rejection_sample

#: Wood's envelope accepts least on the circle as κ grows, where its rate falls to sqrt(e / 2π) = 0.6577.
ACCEPTANCE = 0.65
_TINY = 1e-20  # a concentration or a tangent that is 0 to within rounding, and can still be divided by
_WINDOW = 7.0  # widths of the law, over which its density falls by e⁻¹⁵ or more
_RULE = GaussLegendre(24)  # gives five digits or more over that window


def draw_tangents(n: int, kappa: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Exact draws of this ``shape``, to which ``kappa`` broadcasts."""
    if n == 3:  # the CDF of sin²(θ / 2) has an inverse in closed form
        rate = -2 * kappa.clamp_min(_TINY).to(dtype)
        fall = torch.rand(shape, dtype=dtype, device=kappa.device).mul_(rate.expm1()).log1p_().div_(rate)
        return fall.div_((1 - fall).clamp_min_(_TINY)).sqrt_()
    parameters = envelope(n, kappa).to(dtype).expand(shape).reshape(-1, 1)
    return rejection_sample(functools.partial(propose, n), parameters, ACCEPTANCE).reshape(shape).sqrt()


def cos_and_sin(tangents: Tensor) -> tuple[Tensor, Tensor]:
    scale = (tangents * tangents).add_(1).reciprocal_().mul_(2)
    return scale - 1, scale.mul_(tangents)


def envelope(n: int, kappa: Tensor) -> Tensor:
    """Wood's b: a proposal is a uniform point, with tan²(θ / 2) multiplied by this."""
    return (n - 1) / (2 * kappa + (4 * kappa * kappa + (n - 1) ** 2).sqrt())


def propose(n: int, parameters: Tensor, tries: int) -> tuple[Tensor, Tensor]:
    """Candidates for tan²(θ / 2), by Wood (1994), in a form that does not cancel however large κ is."""
    b = parameters[:, 0]

    def uniform() -> Tensor:
        return torch.rand(tries, len(b), dtype=b.dtype, device=b.device)

    if n == 2:
        square = uniform().mul_(math.pi / 2).tan_().square_()
    else:  # two coordinates of a uniform point have a radius whose CDF has an inverse in closed form
        cos = uniform().log_().mul_(2 / (n - 2)).expm1_().neg_().sqrt_().mul_(uniform().mul_(math.pi).cos_())
        square = (1 - cos).div_(cos.add_(1))
    candidates = square * b
    # The target's density over the envelope's is (ratio exp(1 - ratio))ⁿ⁻¹, which peaks at 1.
    ratio = square.add_(1).div_(candidates + 1).mul_(b + 1).div_(2)
    chance = ratio.log().sub_(ratio.sub_(1)).mul_(n - 1).exp_()
    return candidates.unsqueeze(-1), uniform() < chance


def angle_slopes(n: int, kappa: Tensor, deficit: Tensor, tangents: Tensor) -> Tensor:
    """dθ/dκ at a fixed quantile, where ``deficit`` is the mean of 1 - cos θ.

    It is the integral of (cos φ - E cos θ) p(φ) / p(θ) from θ to either pole. That towards the nearer tail has an
    integrand of one sign, so nothing cancels. The variable of integration is τ = tan((φ - θ) / 2).
    """
    tangents = tangents.clamp_min(_TINY)
    cos, sin = cos_and_sin(tangents)
    reach = (_WINDOW / 2 * (kappa * kappa + (n - 1) ** 2).rsqrt().sqrt()).clamp_max(math.pi / 2).tan().to(cos.dtype)
    excess = deficit.to(cos.dtype) - sin * tangents  # cos θ - E cos θ
    span = torch.where(excess > 0, -tangents.minimum(reach), tangents.reciprocal().minimum(reach))
    nodes, weights = _RULE.like(span)
    tau = nodes.reshape(-1, *[1] * span.ndim) * span
    jacobian = (tau * tau).add_(1).reciprocal_().mul_(2)  # dφ/dτ
    turn = tau * jacobian  # sin(φ - θ)
    drop = torch.addcmul(sin, tau, cos).mul_(turn)  # cos θ - cos φ
    log_ratio = drop * -kappa.to(cos.dtype)
    if n > 2:
        log_ratio = log_ratio.add_((cos / sin - tau).mul_(turn).add_(1).log_(), alpha=n - 2)
    integrand = log_ratio.exp_().mul_(jacobian).mul_(drop.sub_(excess))
    return -span * integrand.mul_(weights.reshape(-1, *[1] * span.ndim)).sum(0)
