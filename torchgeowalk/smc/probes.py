"""What a few evaluations reveal about a target, at points ``(problems, islands, walkers, *shape)`` inside it."""

import functools
import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.manifolds import Manifold
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.moves import evaluate, values
from torchgeowalk.smc.population import Population
from torchgeowalk.target import Target

FEW, SOME, MANY = 8, 16, 256  # points: to see a fault of all points, one of most, and to measure a mean
SPREAD_TOLERANCE, ROUNDINGS = 1e-2, 1e3  # values differ if by more than this share of their spread and so many epsilons
CHANGED_SHARE = 0.2  # rounding alone can change a start on the boundary, but not so many points
DISTORTING_NOISE = 0.05  # nats of rounding, beyond which draws are visibly distorted
WALL_ROUNDINGS = 10  # the share of points so near a wall counts as noise too: it is twice the error of the volume
EVEN_SHARE = 0.9  # of the points must be within a nat of their mirror images for flips to be worth a trial


def _few(x: Tensor, count: int) -> Tensor:
    x = x.flatten(1, 2)
    return x[:, None, :: max(1, x.shape[1] // count)][:, :, :count]


def _gradient(function: Function, x: Tensor) -> Tensor | None:
    """``None`` if autograd cannot follow the function."""
    try:
        with torch.enable_grad():
            value = function(leaf := x.detach().requires_grad_())
            return torch.autograd.grad(value.sum(), leaf, allow_unused=True)[0] if value.requires_grad else None
    except (RuntimeError, TypeError):  # NumPy code, or an operator with no derivative; a true fault recurs without
        return None


def _has_slope(function: Function, x: Tensor) -> bool:
    gradient = _gradient(function, _few(x, 4))
    return gradient is not None and bool((gradient.isfinite() & (gradient != 0)).any())


def has_gradient(context: Context, target: Target, x: Tensor) -> bool:
    """Whether autograd gives the function a gradient that is not all zero or NaN."""
    return _has_slope(functools.partial(values, context, target), x)


def is_differentiable(context: Context, target: Target, x: Tensor) -> bool:
    """Whether autograd follows the function. Its slope may be 0 here, and yet lead somewhere from elsewhere."""
    return _gradient(functools.partial(values, context, target), _few(x, 4)) is not None


def has_normals(target: Target, x: Tensor) -> bool:
    region = target.region
    return region is not None and region.has_levels and _has_slope(lambda p: region.levels(p).amax(-1), x)


def differ(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Where two sets of values differ by more than rounding can explain."""
    finite = a.nan_to_num(0, 0, 0)
    rounding = ROUNDINGS * torch.finfo(dtype).eps * finite.abs().mean().clamp_min(1)
    tolerance = SPREAD_TOLERANCE * finite.std(correction=0) + rounding
    return ((a - b).abs() > tolerance) | (a.isfinite() != b.isfinite())


def check_function(context: Context, target: Target, x: Tensor) -> None:
    """Raise an error if the function's value, or membership, depends on anything but the point."""
    _check_invariance(context, target, x)
    if target.function is None:
        return
    x = _few(x, FEW)
    part = x[:, :, : (x.shape[2] + 1) // 3]
    whole = values(context, target, x)
    alone = values(context, target, part) if part.numel() else whole[:, :, :0]
    if not differ(whole, torch.cat([alone, whole[:, :, alone.shape[2] :]], 2), target.beta.dtype).any():
        return
    if not torch.equal(whole.nan_to_num(), values(context, target, x).nan_to_num()):
        if target.sampling:
            raise ValueError("log_prob gave two values for one point. Make it deterministic; turn dropout off.")
    else:
        raise ValueError(
            f"The value of {target.name} at a point changes with the other points in the batch. Look for a reduction "
            f"with no axis, such as x.norm() for x.norm(dim=-1), or for batch normalisation in training mode."
        )


def _check_invariance(context: Context, target: Target, x: Tensor) -> None:
    """On a quotient, raise an error if the region or the function depends on the representative."""
    manifold = target.manifold
    if not manifold.quotient:
        return
    x = _few(x, MANY)
    other = manifold.regauge(x, context.random.normal(*x.shape[:3], manifold.uniform_size))
    outside = ~target.inside(other)
    if outside.float().mean() >= CHANGED_SHARE:
        raise not_invariant("The region", manifold, x[outside][0])
    if target.function is not None:
        x, other = _few(x, SOME), _few(torch.where(manifold.per_point(outside), x, other), SOME)
        changed = differ(values(context, target, x), values(context, target, other), target.beta.dtype)
        if changed.float().mean() >= CHANGED_SHARE:
            raise not_invariant(target.name, manifold, x[changed][0])


def not_invariant(name: str, manifold: Manifold, x: Tensor) -> ValueError:
    return ValueError(
        f"{name} changes with the basis or phase that represents a point of {manifold}, for example at "
        f"x = {checks.show(x)}. Write it in terms of the projector x @ x.mH or of |<x, y>|, or use "
        f"gw.Stiefel or gw.Sphere."
    )


def is_even(context: Context, target: Target, x: Tensor) -> bool:
    """Whether the target seems to be the same at ``-x``."""
    if not target.manifold.antipodal or target.manifold.quotient:
        return False
    x, plain = _few(x, 2 * SOME), target.plain()
    here, there = evaluate(context, plain, x).energy, evaluate(context, plain, -x, fallback=x).energy
    return bool(((here - there).abs() < 1).float().mean() > EVEN_SHARE)


def rounding_noise(context: Context, target: Target, x: Tensor) -> Tensor:
    """How much rounding disturbs each problem's tempered log density, in nats."""
    manifold, plain = target.manifold, target.plain()
    x = _few(x, max(SOME, MANY // len(x)))
    here = evaluate(context, plain, x).energy
    point_eps, value_eps = _precisions(context, plain, x, here)
    flat = manifold.flatten(x)
    error = manifold.unflatten(flat * (0.5 * point_eps) * context.random.normal(*flat.shape))
    there = evaluate(context, plain, x + error, fallback=x).energy
    change = (target.beta * (there - here)).abs().nan_to_num(0, math.inf)
    coarse = (target.beta * here).abs().nan_to_num(0, 0).mean((1, 2)) * value_eps / 2
    noise = change.clamp_max(1).mean((1, 2)) + coarse
    if target.region is not None:
        noise = noise + 1 - target.inside(x + WALL_ROUNDINGS * error).to(noise).mean((1, 2))
    return noise + manifold.distortion(x, error).nan_to_num(1, 1).clamp_max(1).mean((1, 2))


def _precisions(context: Context, target: Target, x: Tensor, energies: Tensor) -> tuple[float, float]:
    """The epsilons with which the function reads points and gives values. It may be coarser than the run."""
    point_eps, value_eps = torch.finfo(target.beta.dtype).eps, torch.finfo(energies.dtype).eps
    if target.function is None:
        return point_eps, value_eps
    context.count(1)
    returned = call(target.name, target.function, x[:, :, :1], target.manifold.ndim, target.batch)
    if returned.is_floating_point():
        value_eps = max(value_eps, torch.finfo(returned.dtype).eps)
    if energies.dtype == torch.float64 and energies.min() < energies.max():
        single = torch.finfo(torch.float32).eps
        if torch.equal(energies.float().double(), energies):
            value_eps = max(value_eps, single)
        rounded = target.manifold.unflatten(target.manifold.flatten(x).float().to(target.beta.dtype))
        if torch.equal(evaluate(context, target, rounded, fallback=x).energy, energies):
            point_eps = single
    return point_eps, value_eps


def has_cliff(context: Context, population: Population) -> bool:
    """Whether the function is infinite within a step or two of the walkers, inside the region."""
    target, state = population.target, population.state
    if target.function is None:
        return False
    q, x = _few(state.position, 4 * MANY), _few(state.point, 4 * MANY)
    z = context.random.normal(*q.shape[:3], target.motion.noise_size)
    q = target.motion.walk(q, z, 2 * population.tuning["step"].expand(q.shape[:3]))[0]
    y, base = target.motion.lower(q)
    sound = target.inside(y) & torch.as_tensor(base, device=y.device).isfinite()
    return bool((sound & (evaluate(context, target, q, x).energy == math.inf)).any())
