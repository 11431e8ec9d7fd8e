"""``AnnealedLangevin``: its law, its minima, and the loops that it must fit."""

import math

import devices
import pytest
import torch
from networks import Network, batch, descend, equal, train

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

Langevin = gw.optim.AnnealedLangevin
COPIES = 2000


def radius(x):
    return 2 * x.norm(dim=-1).atanh()


def height(x):
    return x[:, 2]


def trace(x):
    return x.diagonal(0, 1, 2).sum(-1)


POLE = torch.tensor([0, 0, 1.0])
#: The manifold, a start, a region, the energy, a statistic, and its exact mean.
LAWS = {
    "line": (geoopt.Euclidean(), torch.zeros(()), None, lambda x: 2 * x**2, torch.square, 0.25),
    "sphere": (geoopt.Sphere(), -POLE, None, lambda x: -5 * height(x), height, 1 / math.tanh(5) - 0.2),
    "cap": (geoopt.Sphere(), POLE, gw.Ball(gw.Sphere(3), POLE, 1.0), lambda x: 0 * x, height, (1 + math.cos(1)) / 2),
    "rotations": (gw.SpecialOrthogonal(3), torch.eye(3), None, lambda x: -10 * trace(x), trace, 2.84797),
    "disc": (
        geoopt.PoincareBall(),
        POLE[1:] / 9,
        None,
        lambda x: radius(x) ** 2 / 2,
        lambda x: radius(x) ** 2,
        2.70887,
    ),
}


def error_of_the_law(name, temperature, **options):
    """In standard errors, over independent copies of the system, whose loss is 3 times the energy."""
    manifold, start, region, energy, statistic, truth = LAWS[name]
    x = geoopt.ManifoldParameter(start.expand(COPIES, *start.shape).clone(), manifold=manifold)
    schedule = gw.schedules.Geometric(temperature, 1.0)
    optimizer = Langevin([{"params": [x], "region": region}], lr=0.03, schedule=schedule, seed=0, **options)
    descend(optimizer, lambda: 3 * energy(x).sum(), 500)
    values = statistic(x.detach())
    return abs(values.mean() - truth) / values.std() * math.sqrt(COPIES)


@pytest.mark.parametrize("name", LAWS)
def test_a_fixed_temperature_gives_the_gibbs_law(name):
    assert error_of_the_law(name, 3.0) < 4


def test_the_law_holds_with_other_momentum():
    assert error_of_the_law("line", 3.0, momentum=0.7) < 4


def test_a_wrong_temperature_would_be_noticed():
    assert error_of_the_law("sphere", 3.0 * 1.25) > 4


GEOMETRIES = {
    "sphere": (geoopt.Sphere(), (4, 3)),
    "frames": (geoopt.Stiefel(), (2, 5, 3)),
    "orthogonal": (geoopt.EuclideanStiefel(), (4, 4)),
    "rotations": (gw.SpecialOrthogonal(4), (4, 4)),
    "subspaces": (gw.Grassmann(5, 2), (5, 2)),
    "ball": (geoopt.PoincareBall(2.0), (4, 3)),
    "hyperboloid": (geoopt.Lorentz(), (2, 3)),
    "positive": (geoopt.SymmetricPositiveDefinite(), (3, 3)),
    "unitary": (gw.Unitary(3), (3, 3)),
    "product": (geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Euclidean(), 2)), (5,)),
}


def nearby_points(name):
    own, shape = GEOMETRIES[name]
    manifold = gw.from_geoopt(own, shape)
    x = manifold.cast(manifold.base_point(torch.float64, POLE.device), torch.float64, POLE.device)
    z = devices.randn(2, manifold.noise_size, seed=0, dtype=torch.float64)
    return manifold, manifold.walk(x, 0.3 * z[0])[0].contiguous(), manifold.walk(x, 0.3 * z[1])[0]


@pytest.mark.parametrize("name", GEOMETRIES)
def test_it_minimises_on_each_manifold(name):
    manifold, start, goal = nearby_points(name)
    x = geoopt.ManifoldParameter(start.clone(), manifold=GEOMETRIES[name][0])

    def loss():
        return (x @ x.mT - goal @ goal.mT).square().sum() if manifold.quotient else (x - goal).abs().square().sum()

    descend(Langevin([x], lr=0.05, total_steps=250, seed=0), loss, 250)
    assert loss() < 1e-6
    torch.testing.assert_close(manifold.projx(x.data), x.data, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ["sphere", "frames", "ball", "positive"])
def test_without_heat_it_is_riemannian_adam(name):
    """On frames the second moment also counts the force that turns the momentum, which is of the order of lr."""
    _, start, goal = nearby_points(name)
    manifold = geoopt.EuclideanStiefel() if name == "frames" else GEOMETRIES[name][0]
    ours, theirs = (geoopt.ManifoldParameter(start.clone(), manifold=manifold) for _ in range(2))
    descend(Langevin([ours], lr=0.002, heat=0), lambda: (ours - goal).square().sum(), 50)
    descend(geoopt.optim.RiemannianAdam([theirs], lr=0.002), lambda: (theirs - goal).square().sum(), 50)
    assert (ours - theirs).norm() < (1e-3 if name == "frames" else 1e-6) * (theirs - start).norm()


@pytest.mark.parametrize("shape", [(96, 96), (96, 40)])
def test_a_large_matrix_takes_long_steps_and_stays_orthogonal(shape):
    start, pull = torch.eye(*shape), devices.randn(*shape, seed=0)
    x = geoopt.ManifoldParameter(start.clone(), manifold=geoopt.EuclideanStiefel())
    optimizer = Langevin([x], lr=3.0)
    descend(optimizer, lambda: (x * pull).sum(), 1)
    assert (x - start).norm().item() == pytest.approx(3.0, rel=0.15)
    descend(optimizer, lambda: (x * pull).sum(), 110)
    torch.testing.assert_close(x.mT @ x, torch.eye(shape[1]))


@pytest.mark.parametrize("length", [0.01, 3.0, 30.0])
def test_a_rotation_steps_on_a_card_without_lu(length, monkeypatch):
    x, a = devices.randn(2, 3, 24, 24, seed=0)
    x, a = torch.linalg.qr(x)[0], a - a.mT
    a = length * a / a.norm(dim=(1, 2), keepdim=True)
    cayley = torch.linalg.solve(torch.eye(24) - a / 2, x + a @ x / 2)
    monkeypatch.setattr("torchgeowalk.manifolds.linalg.on_host", lambda x: False)
    monkeypatch.delattr(torch.linalg, "solve_ex")
    torch.testing.assert_close(gw.SpecialOrthogonal(24).momentum().advance(x, a, 1.0)[0], cayley)


def test_it_slides_along_the_boundary_of_a_region():
    x = torch.nn.Parameter(torch.tensor([0.0, -0.9]))
    optimizer = Langevin(
        [{"params": [x], "region": gw.Ball(gw.Euclidean(2), [0, 0], 1.0)}], 0.02, total_steps=400, seed=0
    )
    for _ in range(400):
        descend(optimizer, lambda: -3 * x[0] - 4 * x[1], 1)
        assert x.norm() <= 1
    torch.testing.assert_close(x.data, torch.tensor([0.6, 0.8]), atol=0.01, rtol=0)


def test_noise_leaves_a_stationary_point():
    x = geoopt.ManifoldParameter(POLE.clone(), manifold=geoopt.Sphere())
    descend(Langevin([x], lr=0.05, seed=0), lambda: x[2], 300)
    assert x[2] < -0.999


def test_grad_scaler_and_accumulation_change_nothing():
    plain, scaled = Network().double(), Network().double()
    train(plain, Langevin(plain.parameters(), lr=0.05, seed=0), range(5))
    optimizer, scaler = Langevin(scaled.parameters(), lr=0.05, seed=0), torch.amp.GradScaler(POLE.device.type)
    for step, overflow in [(0, 1), (1, 1), (2, math.inf), (2, 1), (3, 1), (4, 1)]:
        optimizer.zero_grad()
        for half in zip(*[part.chunk(2) for part in batch(step)], strict=True):
            loss = scaled.loss(half) / 2 * overflow
            scaler.scale(loss).backward()
        scaler.step(optimizer, loss=loss)
        scaler.update()
    torch.testing.assert_close(plain.state_dict(), scaled.state_dict())


@pytest.mark.no_standin
def test_one_cycle_sparse_gradients_and_weight_decay():
    table = torch.nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=True)
    optimizer = Langevin(table.parameters(), weight_decay=1.0, total_steps=200, seed=0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=200)
    for _ in range(200):
        descend(optimizer, lambda: 2 * table(torch.tensor([0])).sum(), 1)
        scheduler.step()
    torch.testing.assert_close(table.weight.data[:, 0], torch.tensor([-2.0, 0, 0, 0]), atol=0.02, rtol=0)


def test_half_precision_resumes_bit_for_bit():
    whole, resumed = Network().bfloat16(), Network().bfloat16()
    optimizer, other = Langevin(whole.parameters(), 0.05), Langevin(resumed.parameters(), 0.05)
    train(whole, optimizer, range(5))
    resumed.load_state_dict(whole.state_dict())
    other.load_state_dict(optimizer.state_dict())
    train(whole, optimizer, range(5))
    train(resumed, other, range(5))
    assert equal(whole, resumed)


def test_state_follows_the_model_to_a_device_that_cannot_be_read():
    model = Network()
    optimizer = Langevin(model.parameters())
    train(model, optimizer, range(3))
    for parameter in model.parameters():  # as Module.to does between real devices
        parameter.grad = None
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.data.to("meta")))
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(20):
        optimizer.step()
    assert all(state["exp_avg"].is_meta and state["step"] == 23 for state in optimizer.state.values())


def test_misuse_is_explained():
    model = Network()
    with pytest.raises(ValueError, match="GeodesicAnnealing"):
        Langevin(model.parameters()).step(lambda: model.loss(batch(0)))
    with pytest.raises(TypeError, match="loss=loss"):
        Langevin(model.parameters()).step(model.loss(batch(0)))
    with pytest.raises(ValueError, match="momentum"):
        Langevin(model.parameters(), momentum=1)
    with pytest.raises(ValueError, match="a start"):
        Langevin(model.parameters(), schedule=gw.schedules.GoyalShetty(0.1, 0.1))


@pytest.mark.parametrize(
    ("region", "start", "least"),
    [
        (lambda: gw.Polytope(gw.Euclidean(3), lower=0, upper=1), [0.2, 0.2, 0.2], [0.6, 0, 0]),
        (lambda: gw.Polytope(gw.Sphere(3), lower=[None, 0, 0]), [0.0, 0.6, 0.8], [1, 0, 0]),
        (lambda: gw.Ball(gw.Euclidean(3), [0.6, 0, 0], 0.5), [0.9, 0.1, 0.1], [0.6, -(0.05**0.5), -(0.2**0.5)]),
    ],
)
def test_it_slides_along_walls_and_corners(region, start, least):
    x, region = torch.nn.Parameter(torch.tensor(start)), region()
    optimizer = gw.optim.AnnealedLangevin([{"params": [x], "region": region}], lr=0.03, heat=0)
    for _ in range(500):
        optimizer.zero_grad()
        (x - torch.tensor([0.6, -1, -2])).square().sum().backward()
        optimizer.step()
        assert region.contains(x)
    assert x.tolist() == pytest.approx(least, abs=0.005)


def test_between_bounds_it_is_adam_with_a_clamp():
    goal, ours, theirs = torch.linspace(-1, 2, 200), *(torch.nn.Parameter(torch.full((200,), 0.5)) for _ in range(2))
    box = gw.Polytope(gw.Euclidean(200), lower=0, upper=1)
    optimizers = (
        gw.optim.AnnealedLangevin([{"params": [ours], "region": box}], lr=0.02),
        torch.optim.Adam([theirs], 0.02),
    )
    for _ in range(50):
        for x, optimizer in zip((ours, theirs), optimizers, strict=True):
            x.grad = x.detach() - goal
            optimizer.step()
        theirs.data.clamp_(0, 1)
    assert torch.allclose(ours, theirs, atol=1e-5)
