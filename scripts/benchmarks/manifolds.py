"""A Metropolis step on every manifold beside the same step on geoopt, and ``LevelSet`` beside mici.

Walkers start from exact draws of a law, so each walk's answer is checked by that law staying unchanged.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import geoopt
import numpy
import torch
from torch import Tensor

import torchgeowalk as gw
from benchmarks.harness import Options, Row, fastest, timed
from torchgeowalk import smc
from torchgeowalk.functions import Function
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.context import Context
from torchgeowalk.target import Geodesics, Target

STEPS = 8


@dataclass(frozen=True)
class Case:
    manifold: gw.Manifold
    log_prob: Function
    draw: Callable[[int], Tensor]
    #: Proposes ``exp_x(step * u)`` on geoopt, for an isotropic Gaussian ``u``.
    peer: Callable[[Tensor, float], Tensor] | None = None
    #: The law's spread in each direction.
    scale: float = 1.0


def projected(source: Any, scale: float = 1.0) -> Callable[[Tensor, float], Tensor]:
    return lambda x, step: source.expmap(x, source.proju(x, torch.randn_like(x)) * (step * scale))


def tilted(manifold: gw.Manifold, peer: Callable[[Tensor, float], Tensor] | None = None) -> Case:
    """A compact manifold under a cheap density, of at most 1, that suits quotients and angles too."""

    def log_prob(x: Tensor) -> Tensor:
        if manifold.quotient:
            return -x[:, :1].abs().square().flatten(1).sum(-1)
        return x.flatten(1)[:, 0].real.sin() - 1

    def draw(n: int) -> Tensor:
        x = manifold.uniform(torch.randn(4 * n, manifold.uniform_size))
        return x[torch.rand(4 * n).log() < log_prob(x)][:n]

    return Case(manifold, log_prob, draw, peer)


def euclidean(n: int) -> Case:
    peer = projected(geoopt.Euclidean(1))
    return Case(gw.Euclidean(n), lambda x: -0.5 * (x * x).sum(-1), lambda k: torch.randn(k, n), peer)


def hyperbolic(n: int) -> Case:
    """Gaussian space components, against which the volume has density 1 / time."""
    manifold, source = gw.Hyperbolic(n), geoopt.Lorentz()

    def peer(x: Tensor, step: float) -> Tensor:
        u = torch.nn.functional.pad(step * torch.randn(len(x), n - 1), (1, 0))
        return source.expmap(x, source.transp0(x, u), norm_tan=False)

    def log_prob(x: Tensor) -> Tensor:
        return x[:, 0].log() - 0.5 * n * x[:, 0] ** 2

    return Case(manifold, log_prob, lambda k: manifold.projx(torch.randn(k, n) / n**0.5), peer, n**-0.5)


def poincare(n: int) -> Case:
    """Gaussian coordinates, far inside the ball."""
    source, spread = geoopt.PoincareBall(), 0.15 / n**0.5

    def peer(x: Tensor, step: float) -> Tensor:
        return source.expmap(x, torch.randn_like(x) * (step / source.lambda_x(x, keepdim=True)))

    def log_prob(x: Tensor) -> Tensor:
        square = (x * x).sum(-1)
        return n * torch.log1p(-square) - square / (2 * spread**2)

    return Case(gw.from_geoopt(source, n), log_prob, lambda k: spread * torch.randn(k, n), peer, 2 * spread)


def wishart(n: int) -> Case:
    source, freedom = geoopt.SymmetricPositiveDefinite(), 4 * n

    def peer(x: Tensor, step: float) -> Tensor:
        factor = torch.linalg.cholesky(x)
        return source.expmap(x, factor @ source.proju(x, step * torch.randn_like(x)) @ factor.mT)

    def log_prob(x: Tensor) -> Tensor:
        roots = torch.linalg.cholesky_ex(x)[0].diagonal(dim1=-2, dim2=-1)
        return freedom * (roots.log() - 0.5 * x.diagonal(dim1=-2, dim2=-1)).sum(-1)

    def draw(k: int) -> Tensor:
        z = torch.randn(k, n, freedom)
        return z @ z.mT / freedom

    return Case(gw.SPD(n), log_prob, draw, peer, (2 / freedom) ** 0.5)


def chart(n: int) -> Case:
    """Gaussian coordinates under a conformal metric."""
    manifold = gw.Chart(lambda x: (1 + (x * x).mean(-1))[:, None, None] * torch.eye(n), n)
    return Case(manifold, lambda x: -0.5 * n * ((x * x).mean(-1) + (x * x).mean(-1).log1p()), euclidean(n).draw)


def level_set(n: int) -> Case:
    sphere = tilted(gw.Sphere(n))
    return Case(gw.LevelSet(lambda x: (x * x).sum(-1) - 1, n), sphere.log_prob, sphere.draw, scale=0.5)


def product(n: int) -> Case:
    source = geoopt.ProductManifold((geoopt.Sphere(), n), (geoopt.EuclideanStiefelExact(), (n, 2)))
    return tilted(gw.from_geoopt(source, 3 * n), projected(source))


def cases() -> Iterator[Case]:
    spheres, frames = projected(geoopt.Sphere()), geoopt.EuclideanStiefelExact()
    for large in (False, True):
        vector, matrix, frame = (100, 10, (50, 5)) if large else (3, 3, (5, 2))
        yield tilted(gw.Sphere(vector), spheres)
        yield tilted(gw.SpecialOrthogonal(matrix), projected(frames, math.sqrt(2)))
        yield tilted(gw.Stiefel(*frame), projected(frames))
        yield tilted(gw.Power(gw.Sphere(3), vector), spheres)
        yield from (euclidean(vector), hyperbolic(vector), poincare(vector), wishart(matrix), product(frame[0]))
        yield from map(tilted, [gw.Grassmann(*frame), gw.Torus(vector), gw.ComplexProjective(vector)])
        yield from map(tilted, [gw.Unitary(matrix), gw.SpecialUnitary(matrix)])
        yield from (chart(matrix), level_set(vector))


def our_walk(case: Case, start: Tensor, step: float, compile: bool) -> Callable[[], Tensor]:
    context = Context(Randomness(0, torch.float32, start.device), compile=compile)
    target = Target(case.manifold, None, case.log_prob, True, None, Geodesics(case.manifold), torch.ones(1, 1, 1))
    population = smc.populate(context, target, gw.kernels.GeodesicWalk(step), start[None, None])
    first = population.state
    # A run fuses its steps. For matrix manifolds that takes too long to compile for so many rows.
    together = STEPS if case.manifold.ndim == 1 and not isinstance(case.manifold, gw.Product) else 1

    def walk() -> Tensor:
        population.state = first
        for _ in range(STEPS // together):
            smc.move(context, population, together)
        return population.state.point[0, 0]

    return walk


def geoopt_walk(case: Case, start: Tensor, step: float) -> Callable[[], Tensor]:
    first = case.log_prob(start)

    def walk() -> Tensor:
        assert case.peer is not None
        x, value = start, first
        for _ in range(STEPS):
            y = case.peer(x, step)
            proposed = case.log_prob(y)
            accepted = torch.rand(len(x)).log() < proposed - value
            x, value = torch.where(case.manifold.per_point(accepted), y, x), torch.where(accepted, proposed, value)
        return x

    return walk


def keeps_the_law(case: Case, start: Tensor, end: Tensor) -> bool:
    change = case.log_prob(end) - case.log_prob(start)
    moved = (change != 0).float().mean() > 0.5
    return bool(moved and change.mean().abs() <= 5 * change.std() / math.sqrt(len(change)))


def step_row(case: Case, name: str, options: Options) -> Row:
    walkers = 256 if options.quick else 4096 if case.manifold.exact else 1024
    start, step = case.draw(walkers), case.scale / math.sqrt(case.manifold.dim)
    walks = {"eager": our_walk(case, start, step, False)}
    # Complex steps are never compiled, and the integrators' long graphs take too long to compile here.
    if case.manifold.exact and not case.manifold.is_complex and not options.quick:
        walks["compiled"] = our_walk(case, start, step, True)
    rates = {mode: STEPS * len(start) / fastest(walk) for mode, walk in walks.items()}
    peers = {}
    if case.peer and options.peers:
        theirs = geoopt_walk(case, start, step)
        label = "geoopt" if keeps_the_law(case, start, theirs()) else "geoopt (wrong answer)"
        peers[label] = STEPS * len(start) / fastest(theirs)
    correct = all(keeps_the_law(case, start, walk()) for walk in walks.values())
    note = ", ".join(f"{mode} {rate:,.4g}" for mode, rate in rates.items())
    return Row(name, "steps/s", max(rates.values()), peers, 2.0 if peers else None, correct=correct, note=note)


def ring_efficiency(points: numpy.ndarray) -> tuple[float, bool]:
    """The worst ESS of draws ``(chains, draws, 3)`` on the torus, and whether E cos(tube angle) = 1/4."""
    from arviz_stats.base import array_stats

    cos = numpy.hypot(points[..., 0], points[..., 1]) - 2
    sizes = [float(array_stats.ess(values, method="mean")) for values in (cos, *numpy.moveaxis(points, -1, 0))]
    return min(sizes), bool(abs(cos.mean() - 0.25) <= 4 * cos.std() / math.sqrt(sizes[0]))


def ring_constraint(q: numpy.ndarray) -> numpy.ndarray:
    return numpy.array([(math.hypot(q[0], q[1]) - 2) ** 2 + q[2] ** 2 - 1])


def ring_jacobian(q: numpy.ndarray) -> numpy.ndarray:
    slope = 2 - 4 / math.hypot(q[0], q[1])
    return numpy.array([[slope * q[0], slope * q[1], 2 * q[2]]])


def no_energy(q: numpy.ndarray) -> float:
    return 0.0


def mici_on_ring(draws: int) -> numpy.ndarray:
    """One chain on each core, with derivatives written out."""
    import mici

    traces = mici.sample_constrained_hmc_chains(
        draws // 10,
        draws,
        [numpy.array([3.0, 0, 0]), numpy.array([0, -3.0, 0])],
        no_energy,
        ring_constraint,
        grad_neg_log_dens=numpy.zeros_like,
        jacob_constr=ring_jacobian,
        seed=0,
        n_worker=2,
        display_progress=False,
    ).traces
    return numpy.stack(traces["pos"])


def mici_row(name: str, options: Options) -> Row:
    ring = gw.LevelSet(lambda x: (x[:, :2].norm(dim=-1) - 2) ** 2 + x[:, 2] ** 2 - 1, 3)
    seconds, draws = timed(lambda: gw.sample(ring, ess=1000 if options.quick else 50_000, seed=0))
    cos = draws.mean(lambda x: x[:, :2].norm(dim=-1) - 2)
    correct = draws.converged and bool(abs(cos.value - 0.25) <= 4 * cos.stderr)
    if not options.cpu_peers:
        return Row(name, "ESS/s", draws.ess / seconds, {}, correct=correct, note="by our own ESS, warm-up included")
    size = min(draws.ess, ring_efficiency(draws.points.numpy())[0])  # ArviZ flatters very short chains
    their_seconds, chains = timed(lambda: mici_on_ring(100 if options.quick else 2000))
    their_size, they_are_right = ring_efficiency(chains)
    peers = {"mici" if they_are_right else "mici (wrong answer)": their_size / their_seconds}
    return Row(name, "ESS/s", size / seconds, peers, 50.0, correct=correct, note="warm-up included")


def memory_row(case: Case, name: str) -> Row:
    """The peak of what a step allocates, from the profiler's record of every allocation and release."""
    start = case.draw(64)
    walk = our_walk(case, start, case.manifold.dim**-0.5, False)
    with torch.profiler.profile(profile_memory=True) as profile:
        end = walk()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    peak = numpy.cumsum([event.self_cpu_memory_usage for event in events]).max() / len(start)
    note = f"{peak / start[0].nbytes:.1f} times one point"
    return Row(name, "KiB a walker", peak / 1024, {}, None, True, keeps_the_law(case, start, end), note)


def run(options: Options) -> Iterator[Row]:
    torch.manual_seed(0)
    with torch.no_grad():
        for case in cases():
            if options.wants(name := f"walk step on {case.manifold}"):
                yield step_row(case, name, options)
        for manifold in (gw.Stiefel(2000, 5), gw.Grassmann(2000, 5)):
            if options.wants(name := f"memory of a step on {manifold}") and options.device == "cpu":
                yield memory_row(tilted(manifold), name)
    if options.wants(name := "uniform on the torus of revolution as a LevelSet"):
        yield mici_row(name, options)
