"""Everything that the kernels assume of a manifold."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.manifolds import Manifold, defects, from_geoopt, linalg
from torchgeowalk.manifolds.defects import gap, point_gap
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.parametrization import check_parametrization, gram, log_stretch
from torchgeowalk.testing.verdicts import LEAST_DRAWS, THRESHOLD, Judge

_POINTS = 8  # at which each identity is tested
_INTEGRATED = (0.05, 1e-3)  # a length and a tolerance: an integrator is slow, and only near the geodesic
_LONGEST = 20.0  # of the steps that must come back, on a compact manifold
_DRIFT_STEP = 0.3  # a typical length in a tuned walk
_DRIFT = 0.01  # of the tolerance: a step must remove rounding error, not merely add little
_LEAST_INSIDE = 50  # uniform points in the ball, for its share to measure the volume
_SHELLS = 128  # radii at which the Jacobian of exp is taken
_INNER = 0.9  # of the injectivity radius, where that Jacobian is still regular


def check_manifold(
    manifold: Any,
    shape: int | Sequence[int] | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: torch.device | str | None = None,
    tolerance: float | None = None,
    steps: int = 1000,
    draws: int = 4000,
    seed: int = 0,
) -> None:
    """Test that walks on ``manifold`` are exact.

    The properties are tangency, isotropy, gradients, the geodesic's (unit speed, reversal, composition, velocity and
    Gauss's lemma), distance, finite gradients and drift; and, where the manifold has them, uniformity, volume, its
    reference law and its parametrization. The work grows as ``dim³``, so test a small member of a family.

    Args:
        manifold: One of ours, or a geoopt one.
        shape: Of a point, for a geoopt manifold.
        dtype: Of the points.
        device: Where the test runs; by default torch's.
        tolerance: The relative error that counts as rounding; by default 1e-6 in float64 and 3e-4 in float32.
        steps: Over which drift is measured.
        draws: The number of points in each statistical test.
        seed: Of its private generator.

    Raises:
        AssertionError: Naming the property that failed.

    Example:
        >>> import torchgeowalk as gw
        >>> check_manifold(gw.Sphere(3))
    """
    if shape is not None or not isinstance(manifold, Manifold):
        if shape is None:
            raise TypeError(f"{manifold!r} is not a torchgeowalk manifold. For a geoopt one, give shape as well.")
        manifold = from_geoopt(manifold, shape)
    manifold = manifold.current()
    steps, draws = checks.count("steps", steps, 0), checks.count("draws", draws, LEAST_DRAWS)
    judge = Judge(manifold, defects.tolerance(dtype) if tolerance is None else checks.positive("tolerance", tolerance))
    judge.require("exactness", manifold.cannot_sample is None, str(manifold.cannot_sample))
    random = Randomness(seed, dtype, torch.device(device or torch.get_default_device()))
    x = some_points(manifold, random, _POINTS)
    judge.small("membership", gap(x, manifold.projx(x)))
    _check_gaussian(manifold, x, random, judge)
    _check_geodesics(manifold, x, random, judge)
    _check_flow(manifold, x, random, judge)
    _check_gradients(manifold, x, random, judge)
    _check_drift(manifold, x, random, judge, steps)
    if manifold.quotient:
        other = manifold.regauge(x, random.normal(len(x), manifold.uniform_size))
        judge.small("invariance of features", point_gap(manifold, x, other))
    if manifold.compact and manifold.log_volume is not None:
        _check_uniform(manifold, random, judge, draws)
        if manifold.has_distance and manifold.injectivity_radius:
            _check_volume(manifold, _INNER * manifold.injectivity_radius, random, judge, draws)
    if manifold.has_reference:
        _check_reference(manifold, x, random, judge)
    if parametrization := manifold.parametrization():
        check_parametrization(parametrization, x, random, judge, draws)


def some_points(manifold: Manifold, random: Randomness, n: int) -> Tensor:
    """Points about unit distance from the base point, or uniform ones if there are such."""
    if manifold.compact and manifold.log_volume is not None:
        return manifold.uniform(random.normal(n, manifold.uniform_size))
    x = manifold.base_point(random.dtype, random.device).expand(n, *manifold.shape)
    for _ in range(4):
        x = manifold.walk(x, random.normal(n, manifold.noise_size) * (0.5 / math.sqrt(manifold.dim)))[0]
    return x


def _directions(manifold: Manifold, x: Tensor, random: Randomness) -> Tensor:
    return defects.unit_vectors(manifold, x, random.normal(len(x), manifold.noise_size))


def _frame(manifold: Manifold, x: Tensor) -> Tensor:
    """What ``gaussian`` makes of each of its inputs, ``(n, noise_size, *shape)``."""
    inputs = torch.eye(manifold.noise_size, dtype=x.real.dtype, device=x.device).expand(len(x), -1, -1)
    return manifold.gaussian(x.unsqueeze(1).expand(-1, manifold.noise_size, *manifold.shape), inputs)


def _check_gaussian(manifold: Manifold, x: Tensor, random: Randomness, judge: Judge) -> None:
    z, gradient = random.normal(len(x), manifold.noise_size), random.normal(len(x), manifold.size)
    v = manifold.gaussian(x, z)
    judge.require("dtype", v.dtype == x.dtype and x.real.dtype == random.dtype, f"got {x.dtype} and {v.dtype}")
    judge.small("tangency", gap(v, manifold.proju(x, v)))
    spectrum = torch.linalg.eigvalsh(gram(manifold, x, _frame(manifold, x)))
    ones = torch.arange(manifold.noise_size, device=x.device) >= manifold.noise_size - manifold.dim
    judge.small(f"isotropy in {manifold.dim} dimensions", gap(spectrum, ones.to(spectrum)))
    slope, gradient = (gradient * manifold.flatten(v)).sum(-1), manifold.unflatten(gradient)
    judge.small("components adjoint to gaussian", gap(slope, (manifold.components(x, gradient) * z).sum(-1)))
    judge.small("egrad2rgrad", gap(slope, manifold.inner(x, manifold.egrad2rgrad(x, gradient), v)))


def _check_geodesics(manifold: Manifold, x: Tensor, random: Randomness, judge: Judge) -> None:
    v, across = _directions(manifold, x, random), _directions(manifold, x, random)
    length, tolerance = (min(1.0, manifold.reach), None) if manifold.exact else _INTEGRATED
    for name, error in defects.geodesic_defects(manifold, x, v, across, length).items():
        judge.small(name, error, tolerance)
    if manifold.has_distance:
        length = min(length, 0.5 * (manifold.injectivity_radius or 0.5))
        judge.small("distance", gap(manifold.dist(x, manifold.geodesic(x, length * v, length)[0]), length), tolerance)


def _check_flow(manifold: Manifold, x: Tensor, random: Randomness, judge: Judge) -> None:
    # On a compact manifold, steps beyond reach too. Elsewhere those lose too many digits to come back.
    lengths = [0.5, min(2 * manifold.reach, _LONGEST)] if manifold.compact and manifold.exact else [0.5]
    for length in lengths:
        z = random.normal(len(x), manifold.noise_size) * (length / math.sqrt(manifold.dim))
        v = manifold.gaussian(x, z)
        y, w, forward = manifold.flow(x, v)
        end, correction = manifold.walk(x, z)
        back, reversed_velocity, backward = manifold.flow(y, -w)
        forward, backward, correction = (torch.zeros_like(z[:, 0]) + part for part in (forward, backward, correction))
        moved = forward.isfinite()
        judge.require("flow", moved.any(), f"it refused every step of length {length:g}")
        judge.small("walk agreeing with flow", max(point_gap(manifold, y, end), gap(forward.exp(), correction.exp())))
        judge.small("reversal of flow", point_gap(manifold, x[moved], back[moved]))
        judge.small(
            "reversal of flow", max(gap(v[moved], -reversed_velocity[moved]), gap(forward[moved], -backward[moved]))
        )


def _check_gradients(manifold: Manifold, x: Tensor, random: Randomness, judge: Judge) -> None:
    if not manifold.exact:
        return
    x = torch.cat([x, manifold.base_point(random.dtype, random.device).unsqueeze(0)])
    for length in (0.0, 0.5):
        with torch.enable_grad():
            start, v = x.clone().requires_grad_(), (length * _directions(manifold, x, random)).requires_grad_()
            end = manifold.flatten(manifold.expmap(start, v))
            gradients = torch.autograd.grad(end, (start, v), random.normal(*end.shape))
        finite = all(gradient.isfinite().all() for gradient in gradients)
        judge.require("finite gradients", finite, f"expmap has none at velocities of length {length:g}")


def _check_drift(manifold: Manifold, x: Tensor, random: Randomness, judge: Judge, steps: int) -> None:
    y = x
    for step in range(steps):
        z = random.normal(len(x), manifold.noise_size) * (_DRIFT_STEP / math.sqrt(manifold.dim))
        moved = manifold.walk(y, z)[0] if step % 2 else manifold.flow(y, manifold.gaussian(y, z))[0]
        if not manifold.compact:  # stay near the start, as both ends measure the chord, and so far from any edge
            there, here = (manifold.norm(end, manifold.proju(end, moved - x), keepdim=True) for end in (moved, x))
            moved = torch.where(there + here > 3, y, moved)
        y = moved
    name = f"drift over {steps} steps"
    judge.require(name, y.isfinite().all(), "the points are no longer finite")
    judge.small(name, gap(y, manifold.projx(y)), _DRIFT * judge.tolerance)


def _check_uniform(manifold: Manifold, random: Randomness, judge: Judge, draws: int) -> None:
    x = y = manifold.uniform(random.normal(draws, manifold.uniform_size))
    for _ in range(3):
        y = manifold.walk(
            y, random.normal(draws, manifold.noise_size) * (0.5 * min(manifold.longest_step, math.pi / 2))
        )[0]
    judge.same_law("uniformity", manifold.features(x), manifold.features(y))


def _check_volume(manifold: Manifold, radius: float, random: Randomness, judge: Judge, draws: int) -> None:
    """The volume of a ball, by integrating the Jacobian of exp, against its share of uniform points."""
    x = manifold.uniform(random.normal(draws, manifold.uniform_size))
    share = float((manifold.dist(x[:1].expand_as(x[1:]), x[1:]) < radius).float().mean())
    if share * draws < _LEAST_INSIDE:  # in high dimensions the ball holds too few
        return
    dim, n = manifold.dim, _SHELLS
    axes = torch.linalg.eigh(gram(manifold, x[:1], _frame(manifold, x[:1]))[0])[1][:, -dim:]
    center, c = x[0].expand(n, dim, *manifold.shape), random.normal(n, dim)
    fractions = (torch.arange(n, device=x.device) + random.uniform(n)).unsqueeze(-1) / n
    c = c * (radius * fractions / linalg.norm(c))  # uniform in radius, since the Jacobian is least at the rim
    stretch = log_stretch(manifold, lambda c: manifold.expmap(center, manifold.gaussian(center, c @ axes.mT)), c)
    shells = stretch.exp() * fractions.squeeze(-1) ** (dim - 1)
    measured = linalg.log_sphere_area(dim) + dim * math.log(radius) + math.log(shells.mean() / share)
    noise = float((shells.diff() ** 2).mean() / (2 * n) / shells.mean() ** 2)  # of a mean over strata
    error = math.sqrt(noise + (1 - share) / (share * draws) + 1 / draws**2)
    stated = manifold.log_volume or 0.0
    detail = f"log_volume is {stated:.4g}, but measures {measured:.4g} ± {error:.2g}"
    judge.require("volume", abs(measured - stated) <= THRESHOLD * error, detail)


def _check_reference(manifold: Manifold, x: Tensor, random: Randomness, judge: Judge) -> None:
    free, log_density = manifold.free(x)
    z = random.normal(len(x), manifold.uniform_size)
    y = manifold.assemble(free, z)
    judge.small("membership of assemble", gap(y, manifold.projx(y)))
    if manifold.free_size:
        judge.small("free inverts assemble", gap(free, manifold.free(y)[0]))
    if manifold.free_size == manifold.dim:
        z = z.unsqueeze(1).expand(-1, manifold.dim, -1)
        judge.small("density of free", gap(log_stretch(manifold, lambda c: manifold.assemble(c, z), free), log_density))
