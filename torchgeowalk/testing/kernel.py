"""Whether a kernel keeps a law: start many walkers from exact draws, step, and compare."""

import torch
from torch import Tensor

from torchgeowalk import checks, smc
from torchgeowalk.functions import Function
from torchgeowalk.kernels import Kernel
from torchgeowalk.manifolds import Manifold, SpecialOrthogonal, Sphere, defects
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Ball, Region
from torchgeowalk.runtime.context import Context
from torchgeowalk.target import Geodesics, Target
from torchgeowalk.testing.verdicts import LEAST_DRAWS, Judge

_OVERSAMPLING = 100  # batches of uniform points that rejection may use
_TUNING_SHARE = 8  # one walker tunes the kernel for so many that test it
_TUNING_STEPS = 5  # in each of three rounds
_LEAST_MOVEMENT = 0.05  # of the squared distance between two draws; any less, and a bias would not show
_CAP = 1.2  # the radius of the default region: wide enough for rejection, and with much mass at its rim


def check_kernel(
    kernel: Kernel,
    space: Manifold | Region | None = None,
    log_prob: Function | None = None,
    *,
    dtype: torch.dtype = torch.float64,
    device: torch.device | str | None = None,
    steps: int = 20,
    draws: int = 4000,
    seed: int = 0,
) -> None:
    """Test that ``kernel``, once tuned, moves walkers, keeps them inside, and leaves their law unchanged.

    Args:
        kernel: An instance, such as ``gw.kernels.GeodesicWalk()``.
        space: A compact manifold, or a region of one. By default the laws are a tilted cap of S² and a tilted SO(3).
        log_prob: From points ``(n, *shape)`` to ``(n,)``; by default uniform. Exact draws come by rejection, so it must
            not be too narrow.
        dtype: Of the points.
        device: Where the test runs; by default torch's.
        steps: That each walker takes from its exact draw.
        draws: The number of walkers.
        seed: Of its private generator.

    Raises:
        AssertionError: Naming the property that failed.

    Example:
        >>> import torchgeowalk as gw
        >>> check_kernel(gw.kernels.GeodesicWalk())
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be an instance such as gw.kernels.GeodesicWalk(), got {kernel!r}.")
    if space is None and log_prob is not None:
        raise ValueError("log_prob was given without the space that it is defined on. Give both, or neither.")
    steps, draws = checks.count("steps", steps), checks.count("draws", draws, LEAST_DRAWS)
    problems: list[tuple[Manifold | Region, Function | None]] = [
        (Ball(Sphere(3), [0, 0, 1], radius=_CAP), lambda x: 2 * x[:, 0]),
        (SpecialOrthogonal(3), lambda x: x[:, 0, 0] + 0.5 * x[:, 1, 1]),
    ]
    random = Randomness(seed, dtype, torch.device(device or torch.get_default_device()))
    for where, function in problems if space is None else [(space, log_prob)]:
        manifold = where.manifold if isinstance(where, Region) else where
        if not isinstance(manifold, Manifold) or not manifold.compact or manifold.log_volume is None:
            raise ValueError(f"space must be a compact torchgeowalk manifold, or a region of one; got {where!r}.")
        manifold = manifold.current()
        region = where.prepared(dtype, random.device, None) if isinstance(where, Region) else None
        beta = torch.ones(1, 1, 1, dtype=dtype, device=random.device)
        target = Target(manifold, region, function, True, None, Geodesics(manifold), beta)
        with torch.no_grad():
            _check_law(kernel, target, random, Judge(f"{kernel} on {where}", defects.tolerance(dtype)), steps, draws)


def _exact_draws(target: Target, random: Randomness, draws: int) -> Tensor:
    """Up to ``draws`` points, ``(1, 1, n, *shape)``."""
    manifold, candidates, energies = target.manifold, [], []
    x = manifold.uniform(random.normal(0, manifold.uniform_size))
    for _ in range(_OVERSAMPLING):
        batch = manifold.uniform(random.normal(draws, manifold.uniform_size))
        candidates.append(batch[target.inside(batch)])
        if not len(candidates[-1]):
            continue
        energies.append(target.evaluate(candidates[-1][None, None]).energy.flatten())
        energy = torch.cat(energies)
        x = torch.cat(candidates)[random.uniform(len(energy)).log() <= energy.min() - energy]
        if len(x) >= draws:
            break
    if len(x) < draws // 4:
        raise ValueError(f"Rejection kept only {len(x)} of {_OVERSAMPLING * draws} points. Check a broader law.")
    return x[None, None, :draws]


def _check_law(kernel: Kernel, target: Target, random: Randomness, judge: Judge, steps: int, draws: int) -> None:
    context, x = Context(random, compile=False), _exact_draws(target, random, draws)
    population = smc.populate(
        context, target, kernel, _exact_draws(target, random, max(LEAST_DRAWS, draws // _TUNING_SHARE))
    )
    for _ in range(3):
        smc.move(context, population, _TUNING_STEPS, tune=True)
        smc.adapt_preconditioner(population)
    start = population.target.motion.lift(x, random)
    population.state = smc.evaluate(context, population.target, start, gradient=kernel.uses_gradient)
    smc.move(context, population, steps)
    y, manifold = population.state.point, target.manifold
    judge.require("staying inside", target.inside(y).all(), "a walker left the region")
    judge.small("staying on the manifold", defects.gap(y, manifold.projx(y)))
    energy = target.evaluate(y).energy
    judge.small("bookkeeping of the energy", defects.gap(energy, population.state.energy))
    before, after = manifold.features(x)[0, 0], manifold.features(y)[0, 0]
    moved = float((after - before).square().mean() / (2 * before.var(0).mean()))
    judge.require(
        "movement", moved > _LEAST_MOVEMENT, f"walkers covered {moved:.1%} of the squared distance between two draws"
    )
    judge.same_law("invariance of the law", before, after)
    if target.function is not None:
        judge.same_law("invariance of the law", target.evaluate(x).energy[0].mT, energy[0].mT)
