"""Named products and constrained tensors, through every call."""

import math
import pickle

import pytest
import torch
from laws import assert_right
from torch.distributions import Beta, Dirichlet, Gamma, LKJCholesky, constraints

import torchgeowalk as gw
from torchgeowalk.manifolds import Constrained

SPACE = gw.Product(axis=gw.Sphere(3), rate=Constrained(constraints.positive))
QUICK = {"ess": 1000, "seed": 0}


def log_prob(p):
    return 50 * p["axis"][..., 2] + 2 * p["rate"].log() - 4 * p["rate"]


@pytest.fixture(scope="module")
def draws():
    return gw.sample(SPACE, log_prob, init={"axis": [0, 0, 1], "rate": 2.0}, **QUICK)


def test_named_draws(draws):
    assert draws.points["axis"].shape == (*draws.log_prob.shape, 3) and draws.points["rate"].dtype == torch.float32
    assert torch.allclose(draws.log_prob, log_prob(draws.points), atol=1e-4)
    assert_right(draws.mean(lambda p: p["axis"][:, 2]), 0.98)
    assert_right(pickle.loads(pickle.dumps(draws)).mean()["rate"], 0.75)
    assert set(draws.to_arviz().posterior.data_vars) == {"axis", "rate"}


def test_a_warm_start_and_a_normaliser(draws):
    truth = 50 + math.log(2 * math.pi / 50) + math.log(2 / 4**3)
    assert_right(gw.log_normalizer(SPACE, log_prob, init=draws, stderr=0.05, seed=0), truth)


def test_a_missing_jacobian_is_caught(monkeypatch):
    constrain = Constrained.constrain
    monkeypatch.setattr(Constrained, "constrain", lambda self, u: (constrain(self, u)[0], 0 * u))
    mean = gw.sample(SPACE.parts[1], Gamma(3.0, 4.0).log_prob, **QUICK).mean()
    assert mean.value < 0.75 - 10 * mean.stderr


@pytest.mark.parametrize(
    "law", [lambda: Beta(2.0, 0.7), lambda: Dirichlet(torch.tensor([0.5, 1, 4])), lambda: LKJCholesky(3, 2.0)]
)
def test_laws_of_torch_integrate_to_one(law):
    law = law()
    assert_right(gw.log_normalizer(Constrained(law.support, *law.event_shape), law.log_prob, seed=0), 0)


def test_a_sparse_simplex_keeps_its_smallest_shares():
    law = Dirichlet(torch.full((4,), 0.12))
    assert_right(gw.log_normalizer(Constrained(constraints.simplex, 4), law.log_prob, seed=0), 0)


@pytest.mark.parametrize("call", [gw.sample, gw.log_normalizer])
def test_mass_that_rounds_onto_a_boundary_is_not_converged(call):
    with pytest.warns(gw.ConvergenceWarning, match="boundary of a constraint"):
        assert not call(Constrained(constraints.unit_interval), Beta(1.0, 0.1).log_prob, seed=0).converged


def test_gradients_pass_through_names_and_constraints():
    rate = torch.tensor(4.0, requires_grad=True)

    def tilted(p):
        return p["axis"][:, 2] + 2 * p["rate"].log() - rate * p["rate"]

    size = gw.log_normalizer(SPACE, tilted, seed=0)
    mean = gw.sample(SPACE, tilted, init=size, seed=0).mean(lambda p: p["rate"])
    assert abs(torch.autograd.grad(size.value, rate)[0] + 3 / 4) < 0.03
    assert abs(torch.autograd.grad(mean.value, rate)[0] + 3 / 16) < 0.03


def test_a_checkpoint_changes_nothing(tmp_path):
    def run(**options):
        return gw.sample(SPACE, log_prob, **QUICK, **options).points["rate"]

    saved, resumed = (run(checkpoint=tmp_path / "run.pt") for _ in range(2))
    assert torch.equal(saved, resumed) and torch.equal(saved, run())


def test_polytopes_and_balls_of_named_parameters():
    space = gw.Product(a=gw.Euclidean(2), b=gw.Euclidean(1))
    triangle = gw.Polytope(space, A_eq=torch.ones(1, 3), b_eq=[1.0], lower=0.0)
    tip = gw.sample(triangle & gw.Sublevel(space, lambda p: 0.5 - p["b"][:, 0]), **QUICK)
    assert_right(tip.mean()["b"], 2 / 3)
    assert_right(gw.sample(gw.Ball(space, {"b": [3.0], "a": [1.0, 2]}, 1.0), **QUICK).mean()["b"], 3)


def test_the_largest_of_terms_gets_names():
    best = gw.anneal(SPACE, gw.Max(lambda p: torch.stack([p["rate"] + 1 - p["axis"][:, 2], 4 / p["rate"]], -1)), seed=0)
    assert abs(best.point["rate"] - 2) < 1e-3


def test_factors_without_names_keep_their_layout():
    weights = gw.Power(Constrained(constraints.simplex, 3), 2)
    space = gw.Product(weights, Constrained(constraints.interval(2.0, 6.0)))
    draws = gw.sample(space, init=space.pack(torch.full((2, 3), 1 / 3), 3.0), **QUICK)
    assert_right(draws.mean(lambda x: space.unpack(x)[0][:, 1, 0]), 1 / 3)
    assert_right(draws.mean(lambda x: space.unpack(x)[1]), 4)


def test_a_minimum_has_names_and_no_jacobian():
    best = gw.anneal(SPACE, lambda p: -log_prob(p), seed=0)
    assert abs(best.point["rate"] - 0.5) < 0.01 and best.point["axis"][2] > 0.999
    assert abs(gw.anneal(SPACE, lambda p: -log_prob(p), init=best, seed=1).value - best.value) < 1e-4


def test_a_region_and_a_pointwise_function_get_names():
    space = gw.Product(a=gw.Sphere(3), b=gw.Sphere(2))
    region = gw.Sublevel(space, lambda p: -p["a"][:, 2]) & gw.Region(space, gw.pointwise(lambda p: p["b"][0] > 0))
    assert_right(gw.sample(region, **QUICK).mean(lambda p: p["a"][:, 2] * p["b"][:, 0]), 1 / math.pi)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gw.Product(gw.Sphere(3), b=gw.Sphere(3)), "Name all"),
        (lambda: gw.Power(SPACE, 2), "cannot be a factor"),
        (lambda: Constrained("positive", 2), "constraint must be"),
        (lambda: Constrained(constraints.boolean, 2), "does not know"),
        (lambda: Constrained(constraints.simplex), "does not suit"),
        (lambda: gw.sample(SPACE, log_prob, init={"axis": [0, 0, 1]}), "keys"),
        (lambda: gw.sample(SPACE, log_prob, init={"axis": [0, 0, 1], "rate": -1}), r"init\['rate'\].*not inside"),
        (lambda: gw.sample(Constrained(constraints.simplex, 2), init=[0.5, 0.6]), "not inside"),
        (lambda: gw.sample(SPACE, lambda p: p["rate"] * math.nan), "rate = "),
        (lambda: gw.theory.local_conductance(SPACE, [0, 0, 1, 1], 0.1), "named or constrained"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
