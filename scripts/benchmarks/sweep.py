"""Every public call with its defaults, on every manifold: small and large, in both dtypes.

The objective is a randomly weighted squared distance from one point, in the manifold's features, so its minimum is 0.
The density is its Gibbs law, and the region is a set on which it is low.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torchgeowalk as gw
from benchmarks.harness import Options, Row, timed

#: Seconds after which a call is stopped.
LIMIT = 10


def _chart(n: int) -> gw.Manifold:
    return gw.Chart(lambda x: torch.diag_embed(2 + x.roll(1, -1).cos()), n)


def _surface(n: int) -> gw.Manifold:
    return gw.LevelSet(lambda x: (x**4 + x**2).sum(-1) - 2, n)


MANIFOLDS: list[tuple[Callable[..., gw.Manifold], tuple[int, ...], tuple[int, ...]]] = [
    (gw.Sphere, (3,), (200,)),
    (gw.SpecialOrthogonal, (3,), (12,)),
    (gw.Stiefel, (4, 2), (30, 5)),
    (gw.Grassmann, (4, 2), (30, 5)),
    (gw.Unitary, (2,), (8,)),
    (gw.SpecialUnitary, (2,), (8,)),
    (gw.ComplexProjective, (3,), (50,)),
    (gw.Torus, (2,), (100,)),
    (gw.Euclidean, (2,), (100,)),
    (gw.Hyperbolic, (3,), (50,)),
    (gw.SPD, (2,), (10,)),
    (lambda n: gw.Product(gw.SpecialOrthogonal(n), gw.Euclidean(n)), (3,), (10,)),
    (lambda k: gw.Power(gw.Sphere(3), k), (2,), (50,)),
    (_chart, (2,), (10,)),
    (_surface, (3,), (30,)),
]


def bowl(manifold: gw.Manifold, dtype: torch.dtype, device: str) -> Callable[[Tensor], Tensor]:
    base = manifold.base_point(dtype, torch.device(device))
    generator = torch.Generator().manual_seed(manifold.size)
    step = torch.randn(manifold.noise_size, generator=generator).to(device, dtype) / manifold.dim**0.5

    def features(x: Tensor) -> Tensor:  # a Grassmannian's own are too few to tell all its points apart
        return (x @ x.mT).flatten(-2) if isinstance(manifold, gw.Grassmann) else manifold.features(x)

    home = features(manifold.walk(base, 0.4 * step)[0])
    weights = 10 ** torch.rand(len(home), generator=generator).to(device, dtype)
    return lambda x: (features(x) - home).square() @ weights


def calls(manifold: gw.Manifold, dtype: torch.dtype, device: str) -> dict[str, Callable[..., Any]]:
    objective = bowl(manifold, dtype, device)
    region = gw.Sublevel(manifold, objective, 1.0)

    def log_prob(x: Tensor) -> Tensor:
        return -manifold.dim * objective(x)

    return {
        "sample": functools.partial(gw.sample, manifold, log_prob),
        "sample a region": functools.partial(gw.sample, region),
        "anneal": functools.partial(gw.anneal, manifold, objective),
        "anneal without gradients": functools.partial(gw.anneal, manifold, objective, gradient=False),
        "log_normalizer": functools.partial(gw.log_normalizer, manifold, log_prob),
        "log_volume": functools.partial(gw.log_volume, region),
    }


def run(options: Options) -> Iterator[Row]:
    limit = 1 if options.quick else LIMIT
    for size, (build, *sizes), dtype in itertools.product((0, 1), MANIFOLDS, (torch.float32, torch.float64)):
        manifold = build(*sizes[size])
        for label, call in calls(manifold, dtype, options.device).items():
            if not options.wants(name := f"{('small', 'large')[size]}, {dtype}, {label}, {manifold}"):
                continue
            with warnings.catch_warnings(action="ignore", category=gw.ConvergenceWarning):
                settings = {"seed": 0, "dtype": dtype, "device": options.device, "max_seconds": limit}
                seconds, result = timed(functools.partial(call, progress=False, **settings))
            wrong = isinstance(result, gw.Minimum) and result.converged and float(result.value) > 1e-3
            note = f"{result.evaluations:,} evaluations" + ("" if result.converged else ", NOT CONVERGED")
            yield Row(name, "s", seconds, {}, correct=not wrong, note=note)
