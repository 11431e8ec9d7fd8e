"""Gaussians fitted to the target around given points, with no scale assumed.

The curvature is measured by differences of the gradient one deviation away along each axis of the Gaussian so far. So
it is that of the mass and not of the very peak, and rounding harms it no more than it harms the draws.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.runtime.context import Context
from torchgeowalk.target import Preconditioned, State, Target

DENSE_DIMS, PROBES = 400, 16  # in more dimensions the Gaussians are diagonal, and measured in so many directions
FIRST_SHARE, LEAST_SIZE = 1e-4, 1e-2  # of a coordinate's size: deviations grow from below, so as to miss no spike
MOST_GROWTH, WIDEST = 300.0, 1e12  # of a deviation in one iteration, and in all: squares must fit in float32
BLOCKED = 100.0  # the curvature of an axis that has no mass at either end, which shrinks it tenfold
SIZED, SHAPED = 16.0, 2.5  # factors from 1 of the curvatures: near enough to trust the cross terms, and to stop
LENGTHS = 0.0, 0.01, 0.06, 0.25, 0.5, 1.0, 2.0, 6.0  # of Newton's step, tried in one call
LEAST_GAIN = 0.01  # nats, below which a step finds that the point is a peak
MOST_ITERATIONS = 24  # some five to find the scales, two for the shape, and the rest to finish a descent


@dataclass(frozen=True)
class _Positions(Preconditioned):
    def force(self, q: Tensor, gradient: Tensor) -> Tensor:
        return gradient


class Potential:
    """One problem's potential, as a function of offsets along some ``axes`` of its positions."""

    def __init__(
        self, context: Context, target: Target, parametrization: Parametrization, axes: Tensor, home: Tensor
    ) -> None:
        """``home`` is a point with mass."""
        self.context, self.axes, self.home = context, axes, home[None, None, None]
        one = torch.ones_like(target.beta)
        self.target = target.but(motion=_Positions(parametrization, one, one, one), beta=one, reference=None)

    def shifted(self, q: Tensor, offsets: Tensor) -> Tensor:
        """Positions ``(k, n, size)``, from ``q (k, size)`` and ``offsets (k, n, axes)``."""
        return q.unsqueeze(1).expand(-1, offsets.shape[1], -1).index_add(-1, self.axes, offsets.to(q.dtype))

    def __call__(self, q: Tensor) -> Tensor:
        """At positions ``(k, n, size)``, in double precision."""
        return self._total(smc.evaluate(self.context, self.target, q[None], self.home))

    def with_gradient(self, q: Tensor) -> tuple[Tensor, Tensor]:
        state = smc.evaluate(self.context, self.target, q[None], self.home, gradient=True)
        assert state.force is not None
        return self._total(state), state.force[0].index_select(-1, self.axes).double()

    def _total(self, state: State) -> Tensor:
        return self.target.potential(state)[0].double().nan_to_num(math.inf, math.inf)


class Gaussians(NamedTuple):
    #: Positions ``(k, size)``.
    centers: Tensor
    #: In double precision, ``(k, axes, axes)`` with a deviation in each row, or ``(k, 1, axes)`` if diagonal.
    rows: Tensor
    #: Whether the centre is a local maximum of the density.
    peaked: Tensor

    @property
    def log_volumes(self) -> Tensor:
        """Minus the log density of each at its centre."""
        rows = self.rows
        log_det = rows.log().sum((1, 2)) if rows.shape[1] == 1 else torch.linalg.slogdet(rows)[1]
        return log_det + rows.shape[2] / 2 * math.log(2 * math.pi)

    def offsets(self, z: Tensor) -> Tensor:
        """From standard normals ``(k, n, axes)``."""
        return z * self.rows if self.rows.shape[1] == 1 else z @ self.rows

    def standardise(self, offsets: Tensor) -> Tensor:
        """The inverse of ``offsets``."""
        return offsets / self.rows if self.rows.shape[1] == 1 else offsets @ torch.linalg.inv_ex(self.rows)[0]

    def whiten(self, gradients: Tensor) -> Tensor:
        """Gradients ``(k, n, axes)`` as slopes for each deviation."""
        return gradients * self.rows if self.rows.shape[1] == 1 else gradients @ self.rows.mT


def fit_gaussians(potential: Potential, q: Tensor, climbs: Tensor) -> Gaussians:
    """One at each position ``(k, size)``. Those in the mask ``climbs`` also go up to a peak, by Newton's method."""
    sizes = FIRST_SHARE * q[:, potential.axes].abs().double().clamp_min(LEAST_SIZE)
    rows = torch.diag_embed(sizes) if sizes.shape[1] <= DENSE_DIMS else sizes.unsqueeze(1)
    fits = Gaussians(q.clone(), rows, torch.zeros_like(climbs))
    active = torch.arange(len(q), device=q.device)
    powers, last = torch.full_like(sizes, 0.5), torch.zeros_like(sizes)
    for _ in range(MOST_ITERATIONS):
        now = Gaussians(*[field[active] for field in fits])
        curvatures, hessians, gradients = measure_curvature(potential, now)
        logs = curvatures.log().clamp(-2 * math.log(MOST_GROWTH), 2 * math.log(MOST_GROWTH))
        sized = logs.abs() < math.log(SIZED)
        # Against a steep wall, the full correction would overshoot back and forth for ever.
        powers = torch.where(sized, 0.5, torch.where(logs * last < 0, powers / 2, powers))
        rows, misfit = _reshaped(now.rows, hessians, logs, powers, sized.all(-1))
        now = now._replace(rows=rows)
        ready = climbs[active] & (sized.all(-1) | (powers < 0.5).any(-1))
        gains = torch.full_like(misfit, math.inf)
        if ready.any():
            now.centers[ready], gains[ready] = _climb(potential, Gaussians(*[f[ready] for f in now]), gradients[ready])
        fits.centers[active], fits.rows[active], fits.peaked[active] = now.centers, rows, gains < LEAST_GAIN
        going = (misfit > math.log(SHAPED)) | (climbs[active] & (gains >= LEAST_GAIN))
        if not going.any():
            break
        active, powers, last = active[going], powers[going], logs.masked_fill(sized, 0)[going]
    return fits


def axis_widths(potential: Potential, q: Tensor) -> Tensor:
    """Roughly how far the position ``(1, size)`` can go along each axis alone and lose under a nat, up to 1."""
    widths = q.new_ones(len(potential.axes), dtype=torch.float64)
    height = potential(q[None])[0]
    for _ in range(MOST_ITERATIONS):
        steep = ~(potential(potential.shifted(q, widths.diag()[None]))[0] < height + 1)
        if not steep.any():
            break
        widths = torch.where(steep, widths / 4, widths)
    return widths


def measure_curvature(potential: Potential, fits: Gaussians) -> tuple[Tensor, Tensor | None, Tensor]:
    """In each Gaussian's own units: the curvature along its axes, and if it is dense, its Hessian. And the gradient."""
    (k, count, dim), random = fits.rows.shape, potential.context.random
    steps = fits.rows if count == dim else fits.rows * random.normal(k, PROBES, dim).sign()
    offsets = torch.cat([torch.zeros_like(steps[:, :1]), steps, -steps], 1)
    heights, gradients = potential.with_gradient(potential.shifted(fits.centers, offsets))
    rises = (heights[:, 1:] - heights[:, :1]).view(k, 2, -1)
    changes = fits.whiten(gradients[:, 1:] - gradients[:, :1]).view(k, 2, -1, dim)
    seen = rises.isfinite()
    forward, backward = torch.where(seen.unsqueeze(-1), changes, 0).unbind(1)
    sides = seen.sum(1)
    products = (forward - backward) / sides.clamp_min(1).unsqueeze(-1)
    if count != dim:
        curvatures = products.square().mean(1).sqrt()
        return torch.where(sides.amax(-1, keepdim=True) > 0, curvatures, BLOCKED), None, gradients[:, :1]
    curvatures = products.diagonal(dim1=-2, dim2=-1).abs()
    # At the edge of the support, the slope confines the mass too.
    curvatures = torch.where(sides == 1, curvatures.maximum(rises.nan_to_num(0, 0, 0).abs().sum(1)), curvatures)
    curvatures = torch.where(sides == 0, BLOCKED, curvatures)
    hessians = torch.where((sides == 2).unsqueeze(-1) & (sides == 2).unsqueeze(-2), (products + products.mT) / 2, 0)
    return curvatures, hessians + torch.diag_embed(torch.where(sides == 2, 0, curvatures)), gradients[:, :1]


def _reshaped(
    rows: Tensor, hessians: Tensor | None, logs: Tensor, powers: Tensor, sized: Tensor
) -> tuple[Tensor, Tensor]:
    """The next deviations, and the largest log of a curvature, which is 0 for a perfect fit."""
    factors, misfit = (-powers * logs).exp(), logs.abs().amax(-1)
    if hessians is None:
        return (rows * factors.unsqueeze(1)).clamp_max(WIDEST), misfit
    scaled = rows * factors.unsqueeze(-1)
    if sized.any():
        values, vectors = torch.linalg.eigh(hessians[sized].nan_to_num(0, 0, 0))
        values = values.abs().clamp_min(MOST_GROWTH**-2)
        scaled[sized], misfit[sized] = (
            values.rsqrt().unsqueeze(-1) * vectors.mT @ rows[sized],
            values.log().abs().amax(-1),
        )
    return scaled * (WIDEST / scaled.abs().amax(-1, keepdim=True)).clamp_max(1), misfit


def _climb(potential: Potential, fits: Gaussians, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The best centres along Newton's step, and how much lower the potential is there."""
    step = -fits.offsets(fits.whiten(gradients))
    trials = potential.shifted(fits.centers, step.new_tensor(LENGTHS).unsqueeze(-1) * step.nan_to_num(0, 0, 0))
    heights = potential(trials)
    lowest, index = heights.min(-1)
    return trials.take_along_dim(index.view(-1, 1, 1), 1)[:, 0], heights[:, 0] - lowest
