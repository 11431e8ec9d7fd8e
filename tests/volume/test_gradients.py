"""Each gradient is averaged over seeds, whose scatter gives its Monte Carlo error."""

import math

import pytest
import torch

import torchgeowalk as gw

S2 = gw.Sphere(3)
NORTH = torch.tensor([0.0, 0.0, 1.0])


def assert_gradient(value, at, truth, precision):
    """``value(parameter, seed)`` has the gradient ``truth``, and one run gives it to ``precision``."""
    gradients = []
    for seed in range(10):
        parameter = torch.tensor(at, requires_grad=True)
        gradients.append(torch.autograd.grad(value(parameter, seed), parameter)[0])
    gradients = torch.stack(gradients)
    # Student's t with 9 degrees of freedom exceeds 4.8 once in a thousand times.
    assert ((gradients.mean(0) - torch.tensor(truth)).abs() <= 4.8 * gradients.std(0) / math.sqrt(10) + 1e-6).all()
    assert gradients.std(0).max() < precision


def mean_height(kappa):
    return 1 / math.tanh(kappa) - 1 / kappa


def test_normaliser_in_concentration_and_mean():
    def value(natural, seed):
        return gw.log_normalizer(S2, lambda x: x @ natural, seed=seed).value

    assert_gradient(value, [3.0, 0.0, 4.0], [0.6 * mean_height(5), 0, 0.8 * mean_height(5)], 0.01)


def test_mean_through_both_functions():
    def value(kappa, seed):
        return gw.sample(S2, lambda x: kappa * x[:, 2], seed=seed).mean(lambda x: kappa * x[:, 2]).value

    assert_gradient(value, 2.0, mean_height(2) + 2 * (1 / 4 - 1 / math.sinh(2) ** 2), 0.03)


@pytest.mark.parametrize("kernel", [None, gw.kernels.Slice()])
def test_volume_of_a_cap_in_its_radius(kernel):
    def value(radius, seed):
        return gw.log_volume(gw.Ball(S2, NORTH, radius), kernel=kernel, seed=seed).value

    assert_gradient(value, 0.5, 1 / math.tan(0.25), 0.2)


def test_volume_of_a_lune_in_its_angle():
    def value(angle, seed):
        walls = torch.stack([torch.tensor([0.0, -1, 0]), torch.stack([-angle.sin(), angle.cos(), 0 * angle])])
        return gw.log_volume(gw.Polytope(S2, walls), seed=seed).value

    assert_gradient(value, 0.4, 2.5, 0.15)


def test_volume_of_a_box_in_its_bounds():
    def value(bounds, seed):
        return gw.log_volume(
            gw.Polytope(gw.Euclidean(2), torch.cat([torch.eye(2), -torch.eye(2)]), bounds), seed=seed
        ).value

    assert_gradient(value, [1.0, 3.0, 1.0, 1.0], [0.5, 0.25, 0.5, 0.25], 0.04)


def test_volume_of_a_sublevel_set():
    def value(parameters, seed):  # an ellipse of area π level / a
        region = gw.Sublevel(gw.Euclidean(2), lambda x: (parameters[0] * x[:, 0]) ** 2 + x[:, 1] ** 2, parameters[1])
        return gw.log_volume(region, seed=seed).value

    assert_gradient(value, [2.0, 4.0], [-0.5, 0.25], 0.04)


def test_mean_and_normaliser_in_a_balls_centre():
    def mean(center, seed):
        return gw.sample(gw.Ball(gw.Euclidean(2), center, 1), ess=40000, seed=seed).mean(lambda x: x[:, 0]).value

    def normaliser(center, seed):
        return gw.log_normalizer(gw.Ball(gw.Euclidean(2), center, 1), lambda x: 2 * x[:, 0], seed=seed).value

    assert_gradient(mean, [0.3, 0.1], [1.0, 0.0], 0.08)
    assert_gradient(normaliser, [0.3, 0.1], [2.0, 0.0], 0.15)


def test_an_edge_hidden_in_log_prob_refuses():
    edge = torch.tensor(0.2, requires_grad=True)

    def log_prob(x):
        return torch.where(x[:, 2] > edge, 0.0, -math.inf)

    for value in (gw.log_normalizer(S2, log_prob, seed=0).value, gw.sample(S2, log_prob, seed=0).mean().value[2]):
        with pytest.raises(ValueError, match="Sublevel"):
            value.backward()


def test_draws_of_an_old_density_refuse():
    kappa = torch.tensor(2.0, requires_grad=True)
    draws = gw.sample(S2, lambda x: kappa * x[:, 2], seed=0)
    kappa.data += 1
    with pytest.raises(ValueError, match="changed"):
        draws.mean().value[2].backward()


def test_no_graph_unless_something_needs_one():
    assert not gw.log_normalizer(S2, lambda x: x[:, 2], seed=0).value.requires_grad


def test_a_region_follows_its_parameter():
    radius = torch.tensor(0.5, requires_grad=True)
    cap = gw.Ball(S2, NORTH, radius)
    radius.data.fill_(math.pi / 2)
    assert float(gw.log_volume(cap)) == pytest.approx(math.log(2 * math.pi))


def test_maximum_likelihood_recovers_a_bingham():
    truth = torch.tensor([0.0, 3.0, 8.0])
    data = gw.Gibbs(S2, lambda x: (x * x) @ truth, seed=0).sample((20000,))
    scales = torch.zeros(3, requires_grad=True)
    model, optimizer = gw.Gibbs(S2, lambda x: (x * x) @ scales, seed=1), torch.optim.SGD([scales], lr=15)
    history = []
    for _ in range(150):
        optimizer.zero_grad()
        (-model.log_prob(data).mean()).backward()
        optimizer.step()
        history.append(scales.detach() - scales.detach()[0])
    # The standard error of each estimate from this many points is about 0.1.
    assert (torch.stack(history[75:]).mean(0) - truth).abs().max() < 0.4


def test_gibbs_is_normalised():
    law = gw.Gibbs(gw.Ball(S2, NORTH, math.pi / 2), lambda x: 2 * x[:, 2], seed=0)
    assert isinstance(law, torch.distributions.Distribution) and law.sample((4, 5)).shape == (4, 5, 3)
    top, bottom = law.log_prob(torch.stack([NORTH, -NORTH]))
    assert top == pytest.approx(2 - math.log(math.pi * math.expm1(2)), abs=4 * 0.02) and bottom == -math.inf
    assert law.log_prob(NORTH) == top


def test_a_batch_of_gibbs_laws():
    kappa = torch.tensor([[1.0], [20.0]])
    law = gw.Gibbs(S2, lambda x: kappa * x[..., 2], batch=2, seed=0)
    assert law.sample((7,)).shape == (7, 2, 3) and law.log_prob(law.sample((7,))).shape == (7, 2)
    assert torch.allclose(
        law.log_prob(NORTH), (kappa / (2 * math.pi * -torch.expm1(-2 * kappa))).log()[:, 0], atol=4 * 0.05
    )


def test_second_derivatives():
    def slope(kappa, seed):
        value = gw.log_normalizer(S2, lambda x: kappa * x[:, 2], seed=seed).value
        return torch.autograd.grad(value, kappa, create_graph=True)[0]

    assert_gradient(slope, 5.0, 1 / 25 - 1 / math.sinh(5) ** 2, 0.003)


@pytest.mark.parametrize("call", ["sample", "anneal"])
def test_second_derivatives_that_are_not_known_refuse(call):
    radius = torch.tensor(0.5, requires_grad=True)
    cap = gw.Ball(S2, NORTH, radius)
    value = (
        gw.sample(cap, seed=0).mean().value[2] if call == "sample" else gw.anneal(cap, lambda x: x[:, 0], seed=0).value
    )
    with pytest.raises(ValueError, match="first derivatives"):
        torch.autograd.grad(value, radius, create_graph=True)


@pytest.mark.parametrize("call", ["sample", "anneal"])
def test_a_parameter_of_the_manifold_refuses(call):
    length = torch.tensor(2.0, requires_grad=True)
    circle = gw.LevelSet(lambda x: x.square().sum(-1) - length**2, 2)
    value = (
        gw.sample(circle, seed=0).mean().value[0]
        if call == "sample"
        else gw.anneal(circle, lambda x: x[:, 0], seed=0).value
    )
    with pytest.raises(ValueError, match="constraint or metric"):
        value.backward()


def test_gibbs_notices_a_mode_that_gains_mass():
    odds = torch.tensor(-30.0)
    law = gw.Gibbs(S2, lambda x: torch.logaddexp(200 * x[:, 2], odds + 200 * x[:, 0]), seed=0)
    for value in (-30, -20, -10, -5, 0, 5):
        odds.fill_(value)
        assert law.log_prob(NORTH) == pytest.approx(math.log(100 / math.pi) - math.log1p(math.exp(value)), abs=0.15)
