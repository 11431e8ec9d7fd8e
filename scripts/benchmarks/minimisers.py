"""Other libraries' global minimisers. Each restarts for ever, until the judge that it calls raises ``Over``."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cma
import numpy
import pymanopt
import scipy.optimize
import threadpoolctl
import torch
from cbx.dynamics import CBO
from numpy.random import Generator
from torch import Tensor

import torchgeowalk as gw
from problems.objectives import Problem

BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")


class Over(Exception):
    """The goal is reached, or the time is up."""


@dataclass(frozen=True)
class Coordinates:
    """A map from the box ``[-bound, bound]^size`` onto the space, for peers that know only flat space."""

    size: int
    bound: float
    point: Callable[[Tensor], Tensor]

    def draw(self, random: Generator, *count: int) -> numpy.ndarray:
        return (random.normal(size=(*count, self.size)) * self.bound / 2).clip(-self.bound, self.bound)


def coordinates(problem: Problem) -> Coordinates:
    manifold = problem.manifold
    if problem.space is not manifold:  # the only region is a simplex, which squares cover with no constraint
        return Coordinates(manifold.dim + 1, 1, lambda z: (z * z / (z * z).sum(-1, keepdim=True))[:, :-1])
    if isinstance(manifold, gw.SpecialOrthogonal):
        return Coordinates(manifold.dim, math.pi, lambda z: torch.linalg.matrix_exp(manifold.hat(z)))
    if isinstance(manifold, gw.Grassmann):
        return Coordinates(manifold.size, 1, lambda z: torch.linalg.qr(manifold.unflatten(z))[0])
    if isinstance(manifold, gw.Torus):
        return Coordinates(manifold.size, math.pi, lambda z: z)
    return Coordinates(manifold.size, 1, lambda z: manifold.projx(manifold.unflatten(z)))


class Judge:
    """Calls the problem's own objective for a peer, counts, and ends the run at the goal or the deadline."""

    def __init__(self, problem: Problem, seconds: float) -> None:
        self.problem, self.box = problem, coordinates(problem)
        self.point = self.box.point
        self.deadline, self.evaluations, self.reached = time.perf_counter() + seconds, 0, False

    def _score(self, z: Tensor) -> Tensor:
        values = self.problem.objective(self.point(z))
        self.evaluations += len(z)
        self.reached = bool((values <= self.problem.goal).any())
        if self.reached or time.perf_counter() > self.deadline:
            raise Over
        return values

    def batch(self, z: numpy.ndarray) -> numpy.ndarray:
        return self._score(torch.from_numpy(numpy.ascontiguousarray(z))).numpy()

    def value(self, z: numpy.ndarray) -> float:
        return float(self.batch(z[None])[0])

    def with_gradient(self, z: numpy.ndarray) -> tuple[float, numpy.ndarray]:
        leaf = torch.tensor(z, requires_grad=True)
        value = self._score(leaf[None])[0]
        return value.item(), torch.autograd.grad(value, leaf)[0].numpy()

    def gradient(self, z: numpy.ndarray) -> numpy.ndarray:
        return self.with_gradient(z)[1]


def ipop_cma(judge: Judge, random: Generator) -> None:
    box = judge.box
    for restarts in itertools.count():
        size = (4 + int(3 * math.log(box.size))) * 2 ** min(restarts, 8)
        options = {"popsize": size, "seed": int(random.integers(1, 2**31)), "verbose": -9, "tolfun": 1e-7}
        search = cma.CMAEvolutionStrategy(box.draw(random), 0.4 * box.bound, options)
        while not search.stop():
            points = search.ask()
            search.tell(points, judge.batch(numpy.array(points)).tolist())


def differential_evolution(judge: Judge, random: Generator) -> None:
    bounds = [(-judge.box.bound, judge.box.bound)] * judge.box.size
    while True:
        scipy.optimize.differential_evolution(
            lambda z: judge.batch(z.T),
            bounds,
            popsize=max(1, min(15, 200 // len(bounds))),
            tol=1e-6,
            polish=False,
            vectorized=True,
            updating="deferred",
            rng=random,
        )


def dual_annealing(judge: Judge, random: Generator) -> None:
    bounds = [(-judge.box.bound, judge.box.bound)] * judge.box.size
    local = {"method": "L-BFGS-B", "jac": judge.gradient} if judge.problem.gradient else None
    while True:
        scipy.optimize.dual_annealing(judge.value, bounds, minimizer_kwargs=local, rng=random)


def _local(judge: Judge, method: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and settings of a local search, with differences where there is no gradient."""
    options = {"ftol": 1e-11, "gtol": 1e-8} if method == "L-BFGS-B" else {"gtol": 1e-8}
    settings = {"method": method, "jac": judge.problem.gradient or None, "options": options}
    return judge.with_gradient if judge.problem.gradient else judge.value, settings


def basin_hopping(judge: Judge, random: Generator) -> None:
    function, settings = _local(judge, "L-BFGS-B")
    while True:
        start, step = judge.box.draw(random), 0.3 * judge.box.bound
        scipy.optimize.basinhopping(function, start, stepsize=step, minimizer_kwargs=settings, rng=random)


def _multistart(method: str) -> Callable[[Judge, Generator], None]:
    def run(judge: Judge, random: Generator) -> None:
        function, settings = _local(judge, method)
        while True:
            scipy.optimize.minimize(function, judge.box.draw(random), **settings)

    return run


def _for_pymanopt(judge: Judge, random: Generator) -> pymanopt.Problem:
    ours, spaces = judge.problem.manifold, pymanopt.manifolds
    numpy.random.seed(random.integers(2**31))  # pymanopt draws from the global generator
    if isinstance(ours, gw.SpecialOrthogonal):
        space, judge.point = spaces.SpecialOrthogonalGroup(ours.n), lambda x: x
    elif isinstance(ours, gw.Grassmann):
        space, judge.point = spaces.Grassmann(*ours.shape), lambda x: x
    elif isinstance(ours, gw.Power):
        space, judge.point = spaces.Oblique(ours.size // ours.k, ours.k), lambda x: ours.unflatten(x.mT.flatten(1))
    else:
        space = (spaces.Euclidean if isinstance(ours, gw.Torus) else spaces.Sphere)(judge.box.size)
    wrap = pymanopt.function.numpy(space)
    return pymanopt.Problem(space, wrap(lambda x: judge.value(x)), euclidean_gradient=wrap(lambda x: judge.gradient(x)))


def conjugate_gradient(judge: Judge, random: Generator) -> None:
    problem = _for_pymanopt(judge, random)
    while True:
        pymanopt.optimizers.ConjugateGradient(verbosity=0).run(problem)


def particle_swarm(judge: Judge, random: Generator) -> None:
    problem = _for_pymanopt(judge, random)
    while True:
        pymanopt.optimizers.ParticleSwarm(verbosity=0).run(problem)


def consensus(judge: Judge, random: Generator) -> None:
    def values(z: numpy.ndarray) -> numpy.ndarray:
        return judge.batch(z.reshape(-1, z.shape[-1])).reshape(z.shape[:-1])

    while True:
        start, seed = judge.box.draw(random, 1, 100), int(random.integers(2**31))
        settings = {"noise": "anisotropic", "max_it": 1000, "check_f_dims": False, "verbosity": 0}
        CBO(values, f_dim="3D", x=start, seed=seed, **settings).optimize()


#: Each peer, and whether it can use gradients.
PEERS: dict[str, tuple[Callable[[Judge, Generator], None], bool]] = {
    "IPOP-CMA-ES": (ipop_cma, False),
    "differential_evolution": (differential_evolution, False),
    "dual_annealing": (dual_annealing, True),
    "basinhopping": (basin_hopping, True),
    "multistart L-BFGS": (_multistart("L-BFGS-B"), True),
    "multistart BFGS": (_multistart("BFGS"), True),
    "pymanopt CG": (conjugate_gradient, True),
    "pymanopt swarm": (particle_swarm, False),
    "CBX": (consensus, False),
}


def attempt(name: str, judge: Judge, seed: int) -> None:
    # The objective keeps both cores. Idle BLAS threads would fight it for them, and slow SciPy twentyfold.
    with contextlib.suppress(Over), numpy.errstate(all="ignore"), BLAS.limit(limits=1):
        PEERS[name][0](judge, numpy.random.default_rng(seed))
