"""The solvers by themselves, and the restart scheme."""

import copy
import io
import math

import devices
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.manifolds.linalg import dot
from torchgeowalk.minimize import descend
from torchgeowalk.minimize.archive import KEPT, Archive, Minima
from torchgeowalk.minimize.basin_hopping import BasinHopping
from torchgeowalk.minimize.bfgs import BFGS
from torchgeowalk.minimize.cmaes import CMAES, LocalCMAES
from torchgeowalk.minimize.inverse_hessian import InverseHessian, LBFGSMemory
from torchgeowalk.minimize.objective import Objective
from torchgeowalk.minimize.population_annealing import PopulationAnnealing
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.restarts import Restarts
from torchgeowalk.minimize.solver import Progress, Solver, finish
from torchgeowalk.minimize.starts import Starts
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.context import Context
from torchgeowalk.schedules import Adaptive, Geometric
from torchgeowalk.target import Geodesics, Target

DOUBLE = torch.float64
SOLVERS = {
    "cmaes": CMAES(),
    "local": LocalCMAES(),
    "bfgs": BFGS(),
    "hopping": BasinHopping(BFGS()),
    "annealing": PopulationAnnealing(GeodesicWalk(), Adaptive(), steps=2),
}


def pose(manifold, function, batch=None, sampling=False, walkers=None):
    beta = torch.ones(batch or 1, 1, 1, dtype=DOUBLE)
    context = Context(Randomness(0, DOUBLE, beta.device), compile=False)
    target = Target(manifold, None, function, sampling, batch, Geodesics(manifold), beta)
    starts = Starts(context, target, None)
    return Problem(Objective(context, target, starts.fallback), starts.extent, starts.draw, walkers)


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize("n", [5, 400])
def test_a_state_is_plain_and_is_never_edited(solver, n):
    problem, file = pose(gw.Sphere(n), lambda x: x.square() @ torch.linspace(0, 9, n, dtype=DOUBLE)), io.BytesIO()
    state = solver.step(problem, solver.restart(problem, 0, {}))[0]
    torch.save((state, problem.random.generator.get_state()), file)
    expected = solver.step(problem, state)[1].points
    loaded, random = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for again in (state, loaded):
        problem.random.generator.set_state(random)
        assert torch.equal(solver.step(problem, again)[1].points, expected)


def test_a_scale_of_zero_holds_a_coordinate():
    problem = pose(gw.Euclidean(3), lambda x: (x - 1).square().sum(-1))
    problem.objective.scale, x = torch.tensor([1, 0, 1], dtype=DOUBLE), problem.draw(1)
    point = finish(CMAES(), problem, CMAES().init(problem, x, 1.0)).points[0, 0]
    assert point[1] == x[0, 1] and (point[::2] - 1).abs().max() < 1e-6


@pytest.mark.parametrize(("n", "generations"), [(10, 400), (200, 1500)])
def test_cmaes_learns_the_covariance(n, generations):
    weights = torch.logspace(0, 6, n, dtype=DOUBLE)  # a round distribution would need some 1e6 generations
    problem, solver = pose(gw.Euclidean(n), lambda x: x.square() @ weights), CMAES(generations)
    solver.step(problem, solver.init(problem, problem.draw(1) / 10, 0.3, walkers=41))
    assert problem.objective.best < 1e-8


def test_population_annealing_holds_its_temperature():
    problem = pose(gw.Euclidean(4), lambda x: 0.5 * x.square().sum(-1), walkers=2000)
    solver = PopulationAnnealing(GeodesicWalk(), Geometric(0.5, 1), problem.draw(1)[None] * 0, steps=150)
    values = solver.step(problem, solver.restart(problem, 0, {}))[1].details["values"]
    assert abs(values.mean() - 1) < 4 * 0.5 * (2 / 2000) ** 0.5  # equipartition: dim * T / 2


@pytest.mark.parametrize("kind", [InverseHessian, LBFGSMemory])
def test_inverse_hessians_follow_the_bfgs_formula(kind):
    hessian, eye = torch.linspace(1, 9, 6, dtype=DOUBLE), torch.eye(6, dtype=DOUBLE)
    inverse, steps = kind(kind.init(torch.ones(1, 1, 1, dtype=DOUBLE), 6)), []
    for g in devices.randn(4, 1, 1, 6, seed=0, dtype=DOUBLE):
        s = -0.7 * inverse.apply(g)
        inverse.learn(s, s * hessian, 1 / dot(s, s * hessian))
        steps.append((s.flatten(), s.flatten() * hessian))
    s, y = steps[-1]
    expected = eye * (s @ y / (y @ y) if kind is LBFGSMemory else 1)
    for s, y in steps:
        left = eye - s.outer(y) / (s @ y)
        expected = left @ expected @ left.mT + s.outer(s) / (s @ y)
    assert torch.allclose(inverse.apply(g), g @ expected)


@pytest.mark.parametrize("n", [10, 400])
def test_descend_finds_the_mode_of_a_density(n):
    weights = torch.linspace(0, 30, n, dtype=DOUBLE)
    problem = pose(gw.Sphere(n), lambda x: x.square() @ weights, sampling=True)
    points, energies = descend(problem.objective.context, problem.objective.target, problem.draw(3)[None, None], 400)
    assert points.shape == (1, 1, 3, n) and (energies + 30).abs().max() < 1e-10


@pytest.mark.parametrize(("scale", "radius"), [(1e100, 1.0), (0.0, 0.0)], ids=["overflow", "underflow"])
def test_bfgs_never_steps_to_nan(scale, radius):
    seen = []
    problem = pose(gw.Sphere(3), lambda x: seen.append(x.detach()) or x[:, 0])
    state = BFGS().init(problem, problem.draw(4), 0.1)
    BFGS().step(problem, state | {"root": scale * state["root"], "radius": radius * state["radius"]})
    assert torch.cat(seen).isfinite().all()


class Countdown(Solver):
    """Each island is done after as many steps as its first coordinate says, and its value is its count of steps."""

    def init(self, problem, x, step):
        return {"x": x, "steps": 0}

    def step(self, problem, state):
        x, steps = state["x"], state["steps"] + 1
        self.sizes.append(len(x))
        return state | {"steps": steps}, Progress(x, 0 * x[:, 0] + steps, 0 * x[:, 0], x[:, 0] <= steps)


def test_islands_retire_once_they_are_done_in_every_problem():
    problem, solver = pose(gw.Euclidean(1), lambda x: x[..., 0], batch=2), Countdown()
    solver.sizes, x = [], torch.tensor([[1.0, 4, 2], [2, 1, 3]], dtype=DOUBLE)
    minima = finish(solver, problem, solver.init(problem, x.view(-1, 1), 1.0))
    assert torch.equal(minima.values, x) and torch.equal(minima.points[..., 0], x)
    assert solver.sizes == [6, 6, 4, 2] and minima.islands.tolist() == [3, 3]


def test_solvers_get_their_shares_of_the_effort():
    problem, efforts = pose(gw.Sphere(6), lambda x: -x[:, 0]), {"bfgs": 0, "cmaes": 0}
    problem.archive.tolerance += 1e-9
    restarts = Restarts([(BasinHopping(BFGS()), 1), (CMAES(), 0.2)])
    while (before := problem.objective.effort) < 40_000:
        step = restarts.step(problem)
        efforts[step.phase] += problem.objective.effort - before
        if step.minima:
            problem.archive.add(step.minima)
    assert efforts["cmaes"] / efforts["bfgs"] == pytest.approx(0.2, abs=0.04)


def test_a_chain_of_hops_counts_as_one_island():
    problem, solver, memory = pose(gw.Sphere(6), lambda x: -x[:, 0]), BasinHopping(BFGS()), {}
    problem.archive.tolerance += 1e-6
    for rounds in range(3):
        state = solver.restart(problem, rounds, memory)
        state, minima = solver.conclude(problem, state, finish(solver, problem, copy.copy(state)))
        problem.archive.add(minima)
        memory = state["memory"]
    # Rounds of 4, 8 and 16 descents, of which 0, 4 and 8 are hops.
    assert problem.archive.agreeing(problem.objective.best) == problem.archive.islands == 16


def test_a_thinned_archive_keeps_its_count_and_its_lowest_minima():
    archive, levels = Archive(torch.zeros(2, 1)), torch.arange(50, dtype=DOUBLE)
    archive.tolerance += 1e-3
    values = torch.stack([levels, levels.masked_fill(levels > 1, math.inf)])
    for _ in range(10):
        archive.add(Minima(values[..., None].float(), values, torch.zeros_like(values), (values < math.inf).sum(-1)))
    assert archive.entries["values"].shape[1] <= 2 * KEPT
    assert archive.agreeing(archive.best).tolist() == [10, 10] and archive.islands.tolist() == [500, 20]
    points, found, counts = archive.runners_up(archive.best, 2)
    assert found.tolist() == [[1, 2], [1, math.inf]] and counts.tolist() == [[10, 10], [10, 0]]
    assert points[0, :, 0].tolist() == [1, 2]
