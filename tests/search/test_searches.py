import io

import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.randomness import Randomness
from torchgeowalk.search import Objective, Recombination, Tempering, curvature, descend
from torchgeowalk.search._shim import Engine
from torchgeowalk.target import Geodesics, Target

DOUBLE = torch.float64


def setting(manifold, function, sampling=False):
    engine = Engine(Randomness(0, DOUBLE, torch.device("cpu")))
    target = Target(manifold, None, function, sampling, None, Geodesics(manifold), torch.ones(1, 1, 1, dtype=DOUBLE))
    return engine, target, manifold.random(3, *manifold.shape, dtype=DOUBLE, seed=1).as_subclass(torch.Tensor)


@pytest.mark.parametrize("kind", [Recombination, Tempering])
@pytest.mark.parametrize("n", [5, 400])
def test_a_saved_search_resumes_bit_for_bit(kind, n):
    engine, target, x = setting(gw.Sphere(n), lambda x: x[:, 0])
    objective, search, file = Objective(engine, target, x[0]), kind.start(target.manifold, x, 10, 0.1), io.BytesIO()
    for _ in range(5):
        search.stage(objective)
    torch.save((search.state, engine.random.generator.get_state()), file)
    expected = [search.stage(objective)[0] for _ in range(12)][-1]
    state, random = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    engine.random.generator.set_state(random)
    resumed = kind(target.manifold, state)
    assert torch.equal([resumed.stage(objective)[0] for _ in range(12)][-1], expected)


@pytest.mark.parametrize("kind", [Recombination, Tempering])
def test_a_scale_of_zero_holds_a_coordinate(kind):
    engine, target, x = setting(gw.Euclidean(3), lambda x: (x - 1).square().sum(-1))
    objective, search = Objective(engine, target, x[0]), kind.start(target.manifold, x[:1], 16, 1.0)
    for _ in range(100):
        search.stage(objective, scale=torch.tensor([1, 0, 1], dtype=DOUBLE))
    assert objective.point[1] == x[0, 1] and (objective.point[::2] - 1).abs().max() < 1e-3


@pytest.mark.parametrize(("n", "stages"), [(10, 400), (200, 1500)])
def test_recombination_learns_the_shape(n, stages):
    weights = torch.logspace(0, 6, n, dtype=DOUBLE)  # a round cloud would need some 1e6 stages
    engine, target, x = setting(gw.Euclidean(n), lambda x: x.square() @ weights)
    objective, search = Objective(engine, target, x[0]), Recombination.start(target.manifold, x[:1], 41, 0.3)
    for _ in range(stages):
        search.stage(objective)
    assert objective.value < 1e-8


def test_tempering_holds_its_temperature():
    engine, target, x = setting(gw.Euclidean(4), lambda x: 0.5 * x.square().sum(-1))
    objective, search = Objective(engine, target, x[0]), Tempering.start(target.manifold, x[:1], 2000, 1.0)
    for _ in range(150):
        values = search.stage(objective, temperature=0.5)[1]
    assert abs(values.mean() - 1) < 4 * 0.5 * (2 / 2000) ** 0.5  # equipartition: dim * T / 2


@pytest.mark.parametrize("kind", [curvature.Dense, curvature.Limited])
def test_curvature_follows_the_bfgs_formula(kind):
    generator = torch.Generator().manual_seed(0)
    hessian, eye = torch.linspace(1, 9, 6, dtype=DOUBLE), torch.eye(6, dtype=DOUBLE)
    inverse, steps = kind(torch.ones(1, 1, 1, dtype=DOUBLE), 6), []
    for g in torch.randn(4, 1, 1, 6, generator=generator, dtype=DOUBLE):
        s = -0.7 * inverse.apply(g)
        inverse.learn(s, s * hessian, 1 / curvature.dot(s, s * hessian))
        steps.append((s.flatten(), s.flatten() * hessian))
    s, y = steps[-1]
    expected = eye * (s @ y / (y @ y) if kind is curvature.Limited else 1)
    for s, y in steps:
        left = eye - s.outer(y) / (s @ y)
        expected = left @ expected @ left.mT + s.outer(s) / (s @ y)
    assert torch.allclose(inverse.apply(g), g @ expected)


@pytest.mark.parametrize("n", [10, 400])
def test_descend_finds_the_mode_of_a_density(n):
    weights = torch.linspace(0, 30, n, dtype=DOUBLE)
    engine, target, x = setting(gw.Sphere(n), lambda x: x.square() @ weights, sampling=True)
    points, energies = descend(engine, target, x[None, None], 400)
    assert points.shape == (1, 1, 3, n) and (energies + 30).abs().max() < 1e-10
