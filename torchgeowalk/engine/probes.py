"""What a few evaluations reveal about a target, at points ``(problems, islands, walkers, *shape)`` inside it."""

import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.engine.engine import Engine
from torchgeowalk.engine.population import Population
from torchgeowalk.functions import Function
from torchgeowalk.manifolds import Manifold
from torchgeowalk.target import Target


def _few(x: Tensor, count: int) -> Tensor:
    x = x.flatten(1, 2)
    return x[:, None, :: max(1, x.shape[1] // count)][:, :, :count]


def _slope(function: Function, x: Tensor) -> Tensor | None:
    """The gradient, or ``None`` if autograd cannot follow the function."""
    try:
        with torch.enable_grad():
            value = function(leaf := x.detach().requires_grad_())
            return torch.autograd.grad(value.sum(), leaf, allow_unused=True)[0] if value.requires_grad else None
    except (RuntimeError, TypeError):  # NumPy code, or an operator with no derivative; a true fault recurs without
        return None


def _differentiable(function: Function, x: Tensor) -> bool:
    slope = _slope(function, x)
    return slope is not None and bool((slope.isfinite() & (slope != 0)).any())


def has_gradient(engine: Engine, target: Target, x: Tensor, anywhere: bool = False) -> bool:
    """Whether autograd gives the function a gradient that is not all zero or NaN; or one at all, with ``anywhere``."""
    x = _few(x, 4)
    engine.evaluations += x.shape[2]
    return _slope(target.values, x) is not None if anywhere else _differentiable(target.values, x)


def has_normals(target: Target, x: Tensor) -> bool:
    region = target.region
    return region is not None and region.has_levels and _differentiable(lambda p: region.levels(p).amax(-1), _few(x, 4))


def differ(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Where two sets of values differ by more than rounding can explain."""
    finite = a.nan_to_num(0, 0, 0)
    tolerance = 1e-2 * finite.std(correction=0) + 1e3 * torch.finfo(dtype).eps * finite.abs().mean().clamp_min(1)
    return ((a - b).abs() > tolerance) | (a.isfinite() != b.isfinite())


def check_function(engine: Engine, target: Target, x: Tensor) -> None:
    """Raise an error if the function's value, or membership, depends on anything but the point."""
    _check_invariance(engine, target, x)
    if target.function is None:
        return
    x = _few(x, 8)
    part = x[:, :, : (x.shape[2] + 1) // 3]
    engine.evaluations += x.shape[2] + part.shape[2]
    whole = target.values(x)
    alone = target.values(part) if part.numel() else whole[:, :, :0]
    if not differ(whole, torch.cat([alone, whole[:, :, alone.shape[2] :]], 2), target.beta.dtype).any():
        return
    engine.evaluations += x.shape[2]
    if not torch.equal(whole.nan_to_num(), target.values(x).nan_to_num()):
        if target.sampling:
            raise ValueError("log_prob gave two values for one point. Make it deterministic; turn dropout off.")
    else:
        raise ValueError(
            f"The value of {target.name} at a point changes with the other points in the batch. Look for a reduction "
            f"with no axis, such as x.norm() for x.norm(dim=-1), or for batch normalisation in training mode."
        )


def _check_invariance(engine: Engine, target: Target, x: Tensor) -> None:
    """On a quotient, raise an error if the region or the function depends on the representative."""
    manifold = target.manifold
    if not manifold.quotient:
        return
    x = _few(x, 16)
    other = manifold.regauge(x, engine.random.normal(*x.shape[:3], manifold.uniform_size))
    name, changed = "The region", ~target.inside(other)
    # Rounding alone can take a start on the boundary outside, but not a quarter of the points.
    if changed.float().mean() < 0.2 and target.function is not None:
        other = torch.where(manifold.per_point(changed), x, other)
        engine.evaluations += 2 * x.shape[2]
        name, changed = target.name, differ(target.values(x), target.values(other), target.beta.dtype)
    if changed.float().mean() >= 0.2:
        raise not_invariant(name, manifold, x[changed][0])


def not_invariant(name: str, manifold: Manifold, x: Tensor) -> ValueError:
    return ValueError(
        f"{name} changes with the basis or phase that represents a point of {manifold}, for example at "
        f"x = {checks.show(x)}. Write it in terms of the projector x @ x.mH or of |<x, y>|, or use "
        f"gw.Stiefel or gw.Sphere."
    )


def is_even(engine: Engine, target: Target, x: Tensor) -> bool:
    """Whether the target seems to be the same at ``-x``."""
    if not target.manifold.antipodal or target.manifold.quotient:
        return False
    x, plain = _few(x, 32), target.plain()
    here, there = engine.evaluate(plain, x).energy, engine.evaluate(plain, -x, fallback=x).energy
    return bool(((here - there).abs() < 1).float().mean() > 0.9)


def rounding_noise(engine: Engine, target: Target, x: Tensor) -> Tensor:
    """How much rounding disturbs each problem's tempered log density. Beyond 0.05, draws are distorted."""
    manifold, plain = target.manifold, target.plain()
    x = _few(x, max(16, 256 // len(x)))
    eps = torch.finfo(target.beta.dtype).eps
    flat = manifold.flatten(x)
    error = manifold.unflatten(flat * (0.5 * eps) * engine.random.normal(*flat.shape))
    here, there = engine.evaluate(plain, x).energy, engine.evaluate(plain, x + error, fallback=x).energy
    change = (target.beta * (there - here)).abs().nan_to_num(0, math.inf)
    coarse = (target.beta * here).abs().nan_to_num(0, 0).mean((1, 2)) * torch.finfo(here.dtype).eps / 2
    noise = change.clamp_max(1).mean((1, 2)) + coarse
    if manifold.curvature is not None and manifold.curvature[0] < 0:  # far out, coordinates lose the geometry itself
        blur = manifold.norm(x, manifold.projx(x + error) - x) * math.sqrt(-manifold.curvature[0])
        noise = noise + blur.nan_to_num(1, 1).clamp_max(1).mean((1, 2))
    return noise


def has_cliff(engine: Engine, population: Population) -> bool:
    """Whether the function is infinite within a step or two of the walkers, inside the region."""
    target, state = population.target, population.state
    if target.function is None:
        return False
    q, x = _few(state.position, 1024), _few(state.point, 1024)
    z = engine.random.normal(*q.shape[:3], target.motion.noise_size)
    q = target.motion.walk(q, z, 2 * population.tuning["step"].expand(q.shape[:3]))[0]
    y, base = target.motion.lower(q)
    sound = target.inside(y) & torch.as_tensor(base).isfinite()
    return bool((sound & (engine.evaluate(target, q, x).energy == math.inf)).any())
