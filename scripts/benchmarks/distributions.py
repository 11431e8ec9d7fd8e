"""Von Mises-Fisher draws beside SciPy's, and a training step beside power_spherical's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy
import scipy.special
import scipy.stats
import torch
from torch import Tensor
from torch.distributions import kl_divergence

import torchgeowalk as gw
from benchmarks.harness import Options, Row, fastest
from problems import laws
from torchgeowalk.distributions import Uniform, VonMisesFisher

KAPPA = 50.0


def mean_cosine(n: int, kappa: Any) -> Any:
    return scipy.special.ive(n / 2, kappa) / scipy.special.ive(n / 2 - 1, kappa)


def is_centred(errors: Tensor) -> bool:
    errors = errors.detach().double()
    return bool(errors.mean().abs() < 4 * errors.std() / len(errors) ** 0.5)


def draws_row(name: str, n: int, dtype: torch.dtype, count: int, options: Options) -> Row:
    """SciPy draws in float64 only, and gets the faster of NumPy's generators."""
    loc, peers = laws.unit(n, dtype), {}
    repeats = 3 if n <= 10 else 1
    seconds = fastest(lambda: VonMisesFisher(loc, KAPPA).sample((count,)), repeats)
    if options.cpu_peers:
        mean, generator = laws.unit(n, torch.float64).numpy(), numpy.random.default_rng(0)
        peers["SciPy"] = fastest(lambda: scipy.stats.vonmises_fisher(mean, KAPPA).rvs(count, generator), repeats)
    correct = is_centred((VonMisesFisher(loc, KAPPA).sample((count,)) @ loc).double() - mean_cosine(n, KAPPA))
    return Row(name, "s", seconds, peers, 2.0, True, correct)


def step_row(name: str, n: int, rows: int, options: Options) -> Row:
    """Make the laws, draw once from each, add the divergence from the uniform law, and go backward."""
    outputs = torch.randn(rows, n, requires_grad=True)
    kappa = torch.logspace(0, 3, rows, requires_grad=True)

    def milliseconds(family: Callable[[Tensor, Tensor], Any], prior: Any) -> float:
        def step() -> None:
            law = family(torch.nn.functional.normalize(outputs, dim=-1), kappa)
            loss = law.rsample()[:, 0].sum() + kl_divergence(law, prior).sum()
            torch.autograd.grad(loss, (outputs, kappa))

        return 1e3 * fastest(step, 20)

    ours, peers = milliseconds(VonMisesFisher, Uniform(gw.Sphere(n))), {}
    if options.peers:
        import power_spherical

        prior = power_spherical.HypersphericalUniform(n, device=options.device)
        peers["power_spherical"] = milliseconds(power_spherical.PowerSpherical, prior)
    loc = torch.nn.functional.normalize(outputs.detach(), dim=-1)
    slopes = torch.autograd.grad((VonMisesFisher(loc, kappa).rsample() * loc).sum(), kappa)[0]
    k = kappa.detach().double().cpu().numpy()
    truth = (mean_cosine(n, 1.001 * k) - mean_cosine(n, 0.999 * k)) / (0.002 * k)
    return Row(name, "ms", ours, peers, 0.5, True, is_centred(slopes.cpu() / torch.from_numpy(truth) - 1))


def run(options: Options) -> Iterator[Row]:
    torch.manual_seed(0)
    count, rows = (10**4, 256) if options.quick else (10**6, 4096)
    for n in (2, 3, 4, 10, 50):
        for dtype in ("float32", "float64"):
            if options.wants(name := f"{count:,} von Mises-Fisher draws, n = {n}, {dtype}"):
                yield draws_row(name, n, getattr(torch, dtype), count, options)
    for n in (3, 8, 64, 256):
        if options.wants(name := f"a step with rsample and KL, {rows} laws, n = {n}"):
            yield step_row(name, n, rows, options)
