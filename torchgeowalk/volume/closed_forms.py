"""Volumes that need no walkers."""

import math

import numpy
import torch
from torch import Tensor

from torchgeowalk.gradients.attach import FIXED_MANIFOLD, refusal
from torchgeowalk.manifolds import Manifold, linalg
from torchgeowalk.regions import Ball, Region

_NODES = 128  # of the quadrature over a ball's radius
_NODES_PER_ROOT_DIMENSION = 8  # more, as the shells crowd towards the rim


def exact_log_volume(manifold: Manifold, region: Region | None) -> Tensor | None:
    """Of a whole manifold, or of a ball where the curvature is constant. In double precision, with its gradient."""
    value, learnable = _closed_form(manifold, region), manifold.learnable()
    return value + refusal(value, FIXED_MANIFOLD, learnable) if value is not None and learnable else value


def _closed_form(manifold: Manifold, region: Region | None) -> Tensor | None:
    if region is None:
        known = manifold.log_volume not in (None, math.inf)
        return torch.tensor(manifold.log_volume, dtype=torch.float64, device="cpu") if known else None
    if not isinstance(region, Ball) or not manifold.curvature or manifold.curvature[0] != manifold.curvature[1]:
        return None
    ball, curvature, limit = region.renewed(None), manifold.curvature[0], manifold.injectivity_radius or 0
    if ball.radius > limit and curvature <= 0:
        return None  # with positive curvature, such a ball is a whole component
    radius = torch.as_tensor(ball.rim, dtype=torch.float64).cpu().clamp_max(limit)
    count = _NODES + _NODES_PER_ROOT_DIMENSION * math.isqrt(manifold.dim)
    nodes, weights = map(torch.from_numpy, numpy.polynomial.legendre.leggauss(count))
    t, root = radius * (nodes + 1) / 2, math.sqrt(abs(curvature))
    if curvature < 0:
        log_width = root * t + torch.log(-torch.expm1(-2 * root * t) / (2 * root))
    else:
        log_width = torch.log((root * t).sin() / root if curvature else t)
    shells = ((manifold.dim - 1) * log_width + weights.log()).logsumexp(0) + (radius / 2).log()
    return linalg.log_sphere_area(manifold.dim) + shells + 0 * ball.center.real.sum().cpu()
