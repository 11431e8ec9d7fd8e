"""Whatever cannot be differentiated raises, and whatever merely looks like it does not."""

import math

import geoopt
import numpy
import pytest
import torch

import torchgeowalk as gw

LINE, PLANE = gw.Euclidean(1), gw.Euclidean(2)


def leaf(value):
    return torch.tensor(value, requires_grad=True)


def assert_refused(value, t, match):
    """Even where another term gives the parameter a gradient, and only that parameter's is asked for."""
    assert value.isfinite().all()
    with pytest.raises(ValueError, match=match):
        torch.autograd.grad(value.sum() + t.sum(), t, retain_graph=True)
    with pytest.raises(ValueError, match=match):
        value.sum().backward()


def gaussian(term, t):
    return lambda x: -(x[:, 0] ** 2) / 2 + term(x[:, 0], t)


JUMPS = {
    "comparison": lambda x, t: (x > t).float(),
    "with a smooth term": lambda x, t: t * x + 0.2 * (x > t),
    "sign": lambda x, t: (x - t).sign() / 2,
    "floor": lambda x, t: (x * t).floor() / 2,
    "remainder": lambda x, t: (x - t) % 1,
    "where": lambda x, t: torch.where(x > t, t - x + 0.05, 0),
    "penalty": lambda x, t: t * x - 50 * (x > 3 * t),
    "cast": lambda x, t: t * (x + t).long().remainder(2),
    "among kinks": lambda x, t: sum(torch.where(x > k * t, (k * t - x) / 9, 0) for k in range(-4, 5)) + (x > t / 2) / 9,
    "under vmap": lambda x, t: torch.vmap(lambda y: torch.where(y > t, t, 0))(x),
}
ESCAPES = {
    "item": lambda x, t: t.item() * x,
    "float": lambda x, t: t * x + float(t.detach()) * x,
    "math": lambda x, t: math.sin(t) * x,
    "NumPy": lambda x, t: float(numpy.sin(t.detach().cpu().numpy())) * x,
    "tensor": lambda x, t: torch.tensor([t, 1.0]).prod() * x,
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("name", JUMPS | ESCAPES)
def test_a_hidden_dependence_of_log_prob_or_f(name):
    t, term, match = leaf(0.5), (JUMPS | ESCAPES)[name], "jumps" if name in JUMPS else "NumPy"
    assert_refused(gw.sample(LINE, gaussian(term, t), seed=0).mean().value, t, f"log_prob.*{match}")
    draws = gw.sample(LINE, lambda x: -(x[:, 0] ** 2) / 2, seed=0)
    assert_refused(draws.mean(lambda x: term(x[:, 0], t)).value, t, f"^f.*{match}")


def test_a_jump_in_a_normaliser_in_many_dimensions_and_in_one_problem_of_a_batch():
    t = leaf(0.5)
    size = gw.log_normalizer(gw.Sphere(20), lambda x: t * (x[:, 0] > t), seed=0)
    assert_refused(size.value, t, "jumps")
    heights = torch.tensor([[0.0], [1.0]])
    size = gw.log_normalizer(gw.Sphere(3), lambda x: t * heights * (x[..., 0] > t), batch=2, seed=0)
    assert_refused(size.value, t, "jumps")


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, t):
        context.save_for_backward(t)
        return torch.tensor(math.sin(t.item()))

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


def huber(x, t):
    return -torch.where(x.abs() < t, x * x / 2, t * (x.abs() - t / 2))


def logged(x, t):
    assert (t * x).mean().item() < math.inf
    return t * x * x / 4


SOUND = {
    "abs": lambda x, t: -(x - t).abs(),
    "relu": lambda x, t: -(x - t).relu(),
    "Huber": huber,
    "Huber under vmap": lambda x, t: torch.vmap(huber, (0, None))(x, t),
    "kink by sign": lambda x, t: -(x - t) * (x - t).sign(),
    "wrapped angle": lambda x, t: ((x - t) % (2 * math.pi) - math.pi).square() / 4,
    "fixed jump": lambda x, t: torch.where(x > 0, t, -t) + t * x.floor(),
    "fixed jump and kink": lambda x, t: huber(x, t) + (x > 0.2) * t,
    "detached edge": lambda x, t: t * (x > t.detach().round(decimals=1)),
    "validated": lambda x, t: torch.distributions.Normal(1.0, t).log_prob(x) + t.log(),
    "own derivative": lambda x, t: Sine.apply(t) * x,
    "logged": logged,
}


@pytest.mark.parametrize("name", SOUND)
def test_what_is_continuous_or_fixed_is_differentiated(name):
    t, grid = leaf(0.5), torch.linspace(-9, 9, 200_001, dtype=torch.float64).unsqueeze(-1)
    upper, lower = (gaussian(SOUND[name], t.detach() + step)(grid).logsumexp(0) for step in (0.01, -0.01))
    size = gw.log_normalizer(LINE, gaussian(SOUND[name], t), seed=0)
    # The default aims for a standard error of 2%.
    assert float(torch.autograd.grad(size.value, t)[0]) == pytest.approx(
        float(upper - lower) / 0.02, rel=0.08, abs=0.03
    )


@pytest.mark.parametrize("name", ["abs", "kink by sign"])
def test_a_moving_kink_has_no_second_derivative(name):
    t, draws = leaf(0.5), gw.sample(LINE, lambda x: -(x[:, 0] ** 2), seed=0)
    size = gw.log_normalizer(LINE, gaussian(SOUND[name], t), seed=0)
    for result in (size, draws.mean(lambda x: SOUND[name](x[:, 0], t))):
        with pytest.raises(ValueError, match="first derivatives"):
            torch.autograd.grad(result.value, t, create_graph=True)


def test_a_kink_far_from_the_origin_is_no_jump():
    t = leaf(0.0)
    draws = gw.sample(LINE, lambda x: huber(x[:, 0] - 1e4 - t, 1.0), ess=40_000, seed=0)
    assert float(torch.autograd.grad(draws.mean().value, t)[0]) == pytest.approx(1, abs=0.05)


def test_large_constants_cost_no_precision():
    t = leaf(0.0)
    draws = gw.sample(LINE, lambda x: -((x[:, 0] - 1e4) ** 2) / 2 + t * (x[:, 0] + 1e4), ess=40_000, seed=0)
    mean = draws.mean(lambda x: x[:, 0] + 1e5).value
    assert float(torch.autograd.grad(mean, t)[0]) == pytest.approx(1, abs=0.05)


REGIONS = {
    "oracle": (lambda t: gw.Region(PLANE, lambda x: x.norm(dim=-1) < t), "oracle"),
    "oracle by item": (lambda t: gw.Region(PLANE, lambda x: x.norm(dim=-1) < t.item()), "oracle"),
    "oracle and wall": (lambda t: gw.Ball(PLANE, [0, 0], t) & gw.Region(PLANE, lambda x: x[:, 0] < t / 2), "oracle"),
    "level by item": (lambda t: gw.Sublevel(PLANE, lambda x: x.norm(dim=-1) - t.item(), t), "NumPy"),
    "step": (lambda t: gw.Sublevel(PLANE, lambda x: (x.norm(dim=-1) > t).float(), 0.5), "slope"),
    "jump at one wall": (
        lambda t: gw.Sublevel(PLANE, lambda x: torch.where(x[:, 0] > t / 2, 1, x.norm(dim=-1) - t)),
        "slope",
    ),
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_wall_without_a_derivative(name):
    t, (region, match) = leaf(1.0), REGIONS[name]
    assert_refused(gw.sample(region(t), seed=0).mean().value, t, match)
    assert_refused(gw.anneal(region(t), lambda x: -t * x[:, 0], seed=0).value, t, f"{match}|no gradient here")


def test_a_level_too_steep_to_resolve_is_not_taken_for_a_fixed_jump():
    t = leaf(1.0)
    disc = gw.Sublevel(PLANE, lambda x: (1e9 * (x.norm(dim=-1) - t)).clamp(-1, 1))
    assert_refused(gw.sample(disc, seed=0).mean().value, t, "slope")


def test_an_oracle_with_a_detached_tensor_is_fixed():
    t = leaf(1.0)
    disc = gw.Region(PLANE, lambda x: x.to(t).norm(dim=-1) < t.detach())
    assert not gw.log_volume(disc, seed=0).value.requires_grad


def test_a_density_that_is_singular_at_a_moving_wall():
    t = leaf(1.0)
    draws = gw.sample(gw.Ball(LINE, [0], t), lambda x: -0.3 * (t - x[:, 0].abs()).clamp_min(1e-7).log(), seed=0)
    assert_refused(draws.mean().value, t, "singular")


def test_draws_of_a_region_that_has_grown():
    t = leaf(1.0)
    draws = gw.sample(gw.Sublevel(PLANE, lambda x: x.norm(dim=-1) - t), seed=0)
    t.data += 0.5
    assert_refused(draws.mean().value, t, "region has changed")


def test_a_learnable_curvature():
    ball = geoopt.PoincareBall(c=1.0, learnable=True)
    disc, origin = gw.from_geoopt(ball, (2,)), torch.zeros(2)
    assert_refused(gw.log_volume(gw.Ball(disc, origin, 1.0)).value, ball.isp_c, "curvature")
    draws = gw.sample(disc, lambda x: -ball.dist(origin, x).square(), seed=0)
    assert_refused(draws.mean().value, ball.isp_c, "curvature")
    assert_refused(gw.anneal(disc, lambda x: (x - 0.3).square().sum(-1), seed=0).value, ball.isp_c, "curvature")
    sphere = geoopt.SphereProjection(k=1.0, learnable=True)
    assert_refused(gw.log_volume(gw.from_geoopt(sphere, (2,))).value, sphere.isp_k, "curvature")


@pytest.mark.parametrize(
    ("objective", "match"),
    [
        (lambda x, t: (x - t.item()).square().sum(-1) + t * x[:, 0], "NumPy"),
        (lambda x, t: x.square().sum(-1) + 5 * (x[:, 0] < t), "no gradient here"),
    ],
    ids=["item", "jump"],
)
@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_a_hidden_dependence_of_a_minimum(objective, match):
    t = leaf(1.0)
    best = gw.anneal(PLANE, lambda x: objective(x, t), max_evaluations=5000, seed=0)
    assert_refused(best.value, t, match)
    assert_refused(best.point, t, match)


@pytest.mark.parametrize("step", [lambda u: u / u.abs(), lambda u: (1 / u).atan(), lambda u: u / u.square().sqrt()])
def test_a_quotient_whose_divisor_passes_through_zero(step):
    edge = torch.tensor(0.3, requires_grad=True)
    with pytest.raises(ValueError, match="jumps"):
        gw.sample(gw.Sphere(3), seed=0).mean(lambda x: step(x[:, 0] - edge)).value.backward()


def test_a_smooth_quotient_keeps_its_derivatives():
    shift = torch.tensor(2.0, requires_grad=True)
    mean = gw.sample(gw.Sphere(3), ess=1e5, seed=0).mean(lambda x: 1 / (x[:, 0] + shift))
    (first,) = torch.autograd.grad(mean.value, shift, create_graph=True)
    (second,) = torch.autograd.grad(first, shift)
    assert abs(first + 1 / 3) < 0.005 and abs(second - 4 / 9) < 0.01  # of log((s + 1) / (s - 1)) / 2
