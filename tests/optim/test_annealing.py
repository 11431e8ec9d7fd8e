"""What ``GeodesicAnnealing`` finds."""

import math

import devices
import pytest
import torch
from networks import Network, batch, train
from sklearn.datasets import load_digits

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

Annealing = gw.optim.GeodesicAnnealing


def on(manifold, seed=0):
    return geoopt.ManifoldParameter(manifold.random(seed=seed, dtype=torch.float64).data, manifold=manifold)


def plain(*values):
    return torch.nn.Parameter(torch.tensor(values, dtype=torch.float64))


def minimise(parameters, closure, steps, **options):
    optimizer = Annealing(parameters, **{"seed": 0, "total_steps": steps} | options)
    return torch.stack([optimizer.step(closure) for _ in range(steps)])


def test_the_parameters_hold_the_best_point_ever_scored():
    x, seen = on(gw.Sphere(4)), []
    optimizer = Annealing([x], walkers=9, seed=0)

    def closure():
        seen.append((5 * x).cos().sum().item())
        return seen[-1]

    for step in range(1, 40):
        assert optimizer.step(closure).item() == min(seen) == (5 * x).cos().sum().item()
        assert len(seen) == 9 * step


@pytest.mark.parametrize("total_steps", [None, 300])
def test_it_escapes_a_local_minimum(total_steps):
    x = geoopt.ManifoldParameter(torch.tensor([0, 0, -1.0]), manifold=geoopt.Sphere())
    minimise([x], lambda: -x[2] + 2 * (1 - (3 * math.pi * (1 - x[2])).cos()), 300, total_steps=total_steps)
    assert x[2] > 1 - 1e-5


def test_a_mix_of_manifolds_reaches_its_known_minimum():
    rotation, line, shift = on(gw.SpecialOrthogonal(3)), on(gw.ComplexProjective(2)), plain(0.0, 0.0)
    point = geoopt.ManifoldParameter(torch.zeros(2), manifold=geoopt.PoincareBall())

    def closure():
        return -rotation.trace() - line[0].abs() ** 2 + (shift - 7).square().sum() + (point - 0.4).square().sum()

    assert minimise([rotation, line, shift, point], closure, 200, vectorize=True)[-1] < -4 + 1e-8
    assert point.dtype == torch.float32 and rotation.det().item() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e6, 0), (1e-6, 0), (1, 1e6)])
def test_the_scale_of_the_loss_does_not_matter(factor, offset):
    x = on(gw.Sphere(5))
    minimise([x], lambda: offset - factor * x[0], 60)
    assert x[0] > 1 - 1e-8


def test_a_start_near_the_minimum_of_a_narrow_valley_is_refined():
    x = plain(1.001, 1.002)
    assert minimise([x], lambda: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, 150, total_steps=None)[-1] < 1e-16


def test_total_steps_cools_and_its_absence_reheats():
    def temperatures(total_steps):
        x = on(gw.Sphere(3))
        optimizer = Annealing([x], total_steps=total_steps, seed=0)
        assert optimizer.temperature == math.inf
        return [(optimizer.step(lambda: x[0] + 0), optimizer.temperature)[1] for _ in range(150)]

    fitted, free = temperatures(150), temperatures(None)
    assert max(fitted[-10:]) < 1e-6 * fitted[0]
    assert min(free[:75]) < 1e-6 * free[0] and max(free[75:]) > 0.1 * free[0]


@pytest.mark.parametrize("oracle", [False, True])
@pytest.mark.parametrize("radius", [0.5, 1e-3])
def test_a_region_is_never_left_and_its_boundary_is_reached(oracle, radius):
    sphere = gw.Sphere(3)
    x, y = geoopt.ManifoldParameter(plain(0, 0, 1.0).data, manifold=geoopt.Sphere()), plain(3.0)
    cap = (
        gw.Region(sphere, lambda x: x[:, 2] >= math.cos(radius)) if oracle else gw.Ball(sphere, x.data.clone(), radius)
    )

    def closure():
        assert x[2] >= math.cos(radius) - 1e-15
        return x[0] / radius + y.square().sum()

    losses = minimise([{"params": [x], "region": cap}, {"params": [y]}], closure, 200)
    assert losses[-1].item() == pytest.approx(-math.sin(radius) / radius, abs=1e-3)


def test_each_group_has_its_own_rate():
    fast, slow, still, seen = plain(1.0), plain(1.0), plain(1.0), []
    groups = [{"params": [fast]}, {"params": [slow], "lr": 0.01}, {"params": [still], "lr": 0}]
    Annealing(groups, walkers=400, seed=0).step(lambda: seen.append(torch.cat([fast, slow, still]).data) or fast.sum())
    spread = torch.stack(seen).std(0)
    assert (spread[1] / spread[0]).item() == pytest.approx(0.01, rel=0.25) and spread[2] == 0


def test_old_scores_are_never_compared_with_new_ones():
    x = on(gw.Sphere(6))
    optimizer = Annealing([x], total_steps=60, seed=0)
    for step in range(60):
        loss = optimizer.step(lambda: 100 * step - x[0])  # noqa: B023
        assert loss == 100 * step - x[0]
    assert x[0] > 1 - 1e-6


def test_minibatches_train_a_network():
    model = Network()
    optimizer = Annealing(model.parameters(), total_steps=150, vectorize=True, seed=0)
    train(model, optimizer, range(150))
    x, labels = (torch.cat(part) for part in zip(*map(batch, range(1000, 1030)), strict=True))
    assert (model(x).argmax(1) == labels).float().mean() > 0.85


def test_a_fixed_temperature_gives_the_gibbs_law():
    x, seen = on(gw.Sphere(3)), []
    optimizer = Annealing([x], walkers=400, schedule=gw.schedules.Geometric(0.2, 1.0), seed=0)
    for _ in range(50):
        seen.clear()
        optimizer.step(lambda: seen.append(x[2].item()) or -seen[-1])
    assert optimizer.temperature == 0.2 and len(seen) == 801
    # The walkers follow the best point. Under exp(5 x₃), x₃ has mean coth 5 - 1/5 and deviation 0.2.
    assert sum(seen[1:401]) / 400 == pytest.approx(1 / math.tanh(5) - 0.2, abs=4 * 0.2 / 20)


@pytest.mark.parametrize("schedule", [gw.schedules.Geometric(1.0, 0.9), gw.schedules.GoyalShetty(1e-3, 0.1, steps=2)])
def test_fixed_schedules_minimise(schedule):
    x = on(gw.Sphere(4))
    assert minimise([x], lambda: -x[0], 80, schedule=schedule)[-1] < -0.999


def test_nan_is_never_the_best_and_all_nan_is_an_error():
    x = plain(-0.3)
    assert 0 <= minimise([x], lambda: x.sqrt().sum(), 60)[-1] < 0.01
    with pytest.raises(ValueError, match="NaN"):
        minimise([x], lambda: x.sum() * math.nan, 1)


def test_a_plateau_is_crossed_and_a_constant_leaves_the_start():
    x = plain(0.01)
    assert minimise([x], lambda: (x.abs() < 3).sum(), 30)[-1] == 0
    start = x.item()
    assert minimise([x], lambda: 0 * x.sum(), 30)[-1] == 0 and x.item() == start


def test_parameters_that_the_user_sets_are_the_new_start():
    x = plain(1.0, 1.0)
    optimizer = Annealing([x], seed=0)
    for _ in range(3):
        optimizer.step(lambda: (x - 50).abs().sum())
    x.data.fill_(50)
    assert optimizer.step(lambda: (x - 50).abs().sum()) == 0


def test_many_parameters_improve():
    x = torch.nn.Parameter(devices.randn(5000, seed=0))
    losses = minimise([x], lambda: x.square().sum(), 40, vectorize=True)
    assert losses[-1] < 0.9 * losses[0]


def test_misuse_is_explained():
    x = plain(1.0)
    with pytest.raises(TypeError, match="AnnealedLangevin"):
        Annealing([x]).step()
    with pytest.raises(ValueError, match="GiB"):
        Annealing([x], walkers=10**12)
    with pytest.raises(ValueError, match="walkers"):
        Annealing([x], walkers=1)
    with pytest.raises(ValueError, match="requires_grad"):
        Annealing([x.requires_grad_(False)]).step(x.sum)


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_best_of_the_many_minima_of_ica(seed):
    digits = torch.as_tensor(load_digits().data)
    z = (torch.linalg.svd(digits - digits.mean(0), full_matrices=False)[0][:, :8] * len(digits) ** 0.5).float()
    w = geoopt.ManifoldParameter(gw.SpecialOrthogonal(8).random(seed=seed).data, manifold=geoopt.Stiefel())
    optimizer = Annealing([w], total_steps=1500, vectorize=True, seed=seed)

    def contrast():
        return -1000 * ((w.mT @ z.mT).cosh().log().mean(-1) - 0.374567).square().sum()

    assert any(optimizer.step(contrast) < -5.132 for _ in range(1500))


def test_several_islands_resume_bit_for_bit_through_reheats_and_refinement():
    whole, parts = on(gw.Sphere(8)), on(gw.Sphere(8))
    minimise([whole], lambda: (9 * whole).cos().sum() + whole[0], 150, vectorize=True)
    saved = None
    for _ in range(15):
        optimizer = Annealing([parts], total_steps=150, vectorize=True, seed=0)
        if saved:
            optimizer.load_state_dict(saved)
        for _ in range(10):
            optimizer.step(lambda: (9 * parts).cos().sum() + parts[0])
        saved = optimizer.state_dict()
    counts = [slot["rounds"] for slot in optimizer.run["memory"]["restarts"]["slots"]]
    assert torch.equal(whole, parts) and len(counts) == 2 and sum(counts) > 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mixed", [False, True])
def test_it_reaches_the_other_component_of_the_orthogonal_group(mixed, seed):
    x, shift = geoopt.ManifoldParameter(torch.eye(3), manifold=geoopt.Stiefel()), torch.nn.Parameter(torch.ones(1))
    goal = torch.tensor([1.0, 1, -1]).diag()

    def closure():
        return (x - goal).square().sum() + (shift - 1).square().sum()

    optimizer = Annealing([x, shift] if mixed else [x], vectorize=True, seed=seed)
    assert any(optimizer.step(closure) < 1e-3 for _ in range(1500))  # no rotation is below 4


def test_the_papers_schedule_is_algorithm_3_on_the_papers_walk():
    """Every walker is a Markov chain of its own, whose proposals are Gaussian geodesics of the given step."""
    chains = []

    class Keeper(gw.kernels.GeodesicWalk):
        def step(self, target, state, *arguments):
            moved, info = super().step(target, state, *arguments)
            chains.append((state.point.flatten(0, 2), moved.point.flatten(0, 2), 1 / target.beta.item()))
            return moved, info

    x, scored = on(gw.Sphere(3)), []
    schedule = gw.schedules.GoyalShetty(0.6, 0.5, start=1.0, steps=12)  # ends at 0.1
    optimizer = Annealing([x], walkers=300, schedule=schedule, kernel=Keeper(0.4), seed=0)
    for _ in range(4):
        optimizer.step(lambda: scored.append(x.detach().clone()) or -x[2].item())
    before, after, temperatures = zip(*chains, strict=True)
    assert temperatures[::12] == pytest.approx([1, 1 - 0.5**0.5, 0.1, 0.1])
    assert torch.equal(torch.stack(before[1:]), torch.stack(after[:-1]))  # none is ever resampled
    # The squared length of a proposal is 0.4² χ², with two degrees of freedom.
    lengths = gw.Sphere(3).dist(torch.stack(before[-12:]), torch.stack(scored[-3600:]).view(12, 300, 3))
    assert lengths.square().mean().item() == pytest.approx(0.32, abs=4 * 0.32 / 60)
    assert after[-1][:, 2].mean().item() == pytest.approx(0.9, abs=4 * 0.1 / 300**0.5)  # the Gibbs law


@pytest.mark.parametrize(("schedule", "steps"), [(None, 10), (gw.schedules.Geometric(1.0, 0.85), 60)])
@pytest.mark.parametrize("kernel", [gw.kernels.GeodesicWalk(shaped=True), gw.kernels.Slice()], ids=["shaped", "slice"])
def test_a_kernel_means_population_annealing(kernel, schedule, steps):
    x = on(gw.Sphere(3))
    losses = minimise([x], lambda: -x[0], steps, kernel=kernel, schedule=schedule, walkers=32, vectorize=True)
    assert losses[-1] < -0.999


def test_a_kernels_moves_follow_each_groups_rate():
    fast, slow, seen = plain(1.0), plain(1.0), []
    options = {"schedule": gw.schedules.Geometric(1.0, 1.0), "kernel": gw.kernels.GeodesicWalk(0.5), "walkers": 400}
    optimizer = Annealing([{"params": [fast]}, {"params": [slow], "lr": 0.01}], seed=0, **options)
    optimizer.step(lambda: seen.append(torch.cat([fast, slow]).data) or fast.square().sum())
    assert torch.stack(seen[-400:]).std(0).tolist() == pytest.approx([0.5, 0.005], rel=4 / 800**0.5)


def test_a_kernel_that_needs_gradients_is_refused():
    with pytest.raises(ValueError, match="needs gradients"):
        Annealing([plain(1.0)], kernel=gw.kernels.Hamiltonian())
    with pytest.raises(TypeError, match="kernel must be an instance"):
        Annealing([plain(1.0)], kernel=gw.kernels.GeodesicWalk)


@pytest.mark.parametrize(
    "kernel", [gw.kernels.Slice(), gw.kernels.HitAndRun(), gw.kernels.Slice(shaped=True)], ids=repr
)
def test_walkers_that_start_at_one_point_get_away(kernel):
    w = torch.nn.Parameter(torch.full((15,), 0.3))
    schedule = gw.schedules.Geometric(0.1, 0.9)
    optimizer = gw.optim.GeodesicAnnealing([w], walkers=16, vectorize=True, seed=0, kernel=kernel, schedule=schedule)
    losses = [optimizer.step(lambda: (w - 2).square().mean()) for _ in range(40)]
    assert losses[-1] < losses[0] / 2


def test_a_loss_that_levels_off_does_not_send_the_weights_away():
    w = torch.nn.Parameter(torch.ones(5))
    optimizer = gw.optim.GeodesicAnnealing([w], walkers=16, vectorize=True, seed=0, kernel=gw.kernels.GeodesicWalk())
    for _ in range(8):
        loss = optimizer.step(lambda: w[0] / w.norm())
    assert loss < -0.9 and w.norm() < 100
