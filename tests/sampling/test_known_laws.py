"""With default settings, and with each kernel forced, draws have the known expectations."""

import laws
import pytest
import torch
from laws import assert_right

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, HitAndRun, Slice
from torchgeowalk.kernels.base import Info, eager, metropolis

KERNELS = [
    GeodesicWalk(),
    GeodesicWalk(shaped=True),
    Slice(),
    Slice(shaped=False),
    HitAndRun(),
    HitAndRun(shaped=False),
    Hamiltonian(),
    Hamiltonian(shaped=False),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("law", [*laws.LAWS, laws.wide_bingham])
def test_defaults(law, dtype):
    space, log_prob, statistic, truth = law(dtype)
    draws = gw.sample(space, log_prob, seed=0, dtype=dtype)
    assert draws.points.dtype == dtype and draws.ess >= 4000 and draws.rhat <= 1.02
    assert_right(draws.mean(statistic), truth)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize(
    "law",
    [
        laws.cap,
        laws.tilted_cap,
        laws.bingham,
        laws.uniform_rotations,
        laws.tilted_rotations,
        laws.simplex,
        laws.hyperbolic,
    ],
)
def test_each_kernel(law, kernel):
    space, log_prob, statistic, truth = law(torch.float32)
    assert_right(gw.sample(space, log_prob, kernel=kernel, seed=0).mean(statistic), truth)


@pytest.mark.parametrize("kernel", [Slice(), HitAndRun(), HitAndRun(shaped=False)], ids=repr)
def test_chords_of_a_cone(kernel):
    space, _, statistic, truth = laws.ordered_cone(torch.float32, 4)
    assert_right(gw.sample(space, kernel=kernel, seed=0).mean(statistic), truth)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_papers_walk_in_a_hundred_dimensions(dtype):
    space, log_prob, statistic, truth = laws.von_mises_fisher(dtype)
    draws = gw.sample(space, log_prob, kernel=GeodesicWalk(), walkers=128, draws=40, thin=200, dtype=dtype, seed=0)
    assert_right(draws.mean(statistic), truth)


def test_a_broken_filter_fails():
    class Lenient(GeodesicWalk):
        def step(self, target, state, tuning, noise, jit=eager):
            proposal = target.evaluate(target.motion.walk(state.position, noise[0], tuning["step"])[0], state.point)
            state, accepted = metropolis(state, proposal, -0.9 * target.rise(state, proposal), noise[1].log())
            return state, Info(accepted)

    space, log_prob, statistic, truth = laws.tilted_rotations(torch.float32)
    assert laws.errors(gw.sample(space, log_prob, kernel=Lenient(), seed=0).mean(statistic), truth).abs() > 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("law", [laws.mixture, laws.uneven_mixture])
def test_mode_weights_from_a_start_in_one_mode(law, seed):
    space, log_prob, shares, truth = law(torch.float32, seed=seed)
    draws = gw.sample(space, log_prob, ess=40000, seed=seed, init=laws.unit(10, torch.float32, 10 * seed))
    assert (draws.mean(shares).value - truth).abs().max() < 0.01


def test_modes_without_gradients():
    space, log_prob, shares, truth = laws.mixture(torch.float32)
    assert_right(gw.sample(space, lambda x: log_prob(x).detach(), seed=0).mean(shares), truth)


def test_a_needle_that_only_init_knows():
    def log_prob(x):  # the needle has 5000 times the mass of the plain
        return torch.logaddexp(torch.zeros(len(x)), 1e4 * (x[:, 2] - 1) + 45)

    draws = gw.sample(gw.Sphere(10), log_prob, init=torch.eye(10)[2], seed=0)
    assert draws.mean(lambda x: x[:, 2] > 0.9).value > 0.995


def test_a_target_far_from_the_origin():
    draws = gw.sample(gw.Euclidean(3), lambda x: -0.5 * (x - 1e4).square().sum(-1), dtype=torch.float64, seed=0)
    assert_right(draws.mean(), 1e4)


def test_both_components_of_the_orthogonal_group():
    draws = gw.sample(gw.Stiefel(3, 3), lambda x: 4 * x[:, 0, 0] + 0.5 * torch.linalg.det(x), seed=0)
    assert_right(draws.mean(torch.linalg.det), torch.tensor(0.5).tanh())


def test_ill_conditioning_costs_little():
    round_cost = gw.sample(gw.Euclidean(8), lambda x: -0.5 * x.square().sum(-1), ess=50000, seed=0).evaluations
    assert gw.sample(*laws.stiff_gaussian(torch.float32)[:2], ess=50000, seed=0).evaluations < 3 * round_cost


def test_a_batch_of_problems():
    kappa = torch.logspace(0, 3, 40).unsqueeze(-1)
    draws = gw.sample(gw.Sphere(3), lambda x: kappa * x[..., 2], batch=40, seed=0)
    assert draws.points.shape[0] == 40 and draws.converged.shape == draws.ess.shape == (40,)
    assert_right(draws.mean(lambda x: x[..., 2]), (1 / kappa.tanh() - 1 / kappa)[:, 0], limit=5)


@pytest.mark.parametrize("kind", ["oracle", "sublevel"])
def test_a_batch_of_regions(kind):
    height = torch.tensor([[0.0], [0.9], [0.999]])
    sphere = gw.Sphere(3)
    region = (
        gw.Region(sphere, lambda x: x[..., 2] >= height)
        if kind == "oracle"
        else gw.Sublevel(sphere, lambda x: height - x[..., 2])
    )
    assert_right(gw.sample(region, batch=3, seed=0).mean(lambda x: x[..., 2]), (1 + height[:, 0]) / 2)


def test_each_problem_has_its_own_verdict():
    kappa = torch.tensor([[10.0], [1e8], [100.0]])
    with pytest.warns(gw.ConvergenceWarning, match="1 of 3 problems.*precision"):
        draws = gw.sample(gw.Sphere(3), lambda x: kappa * x[..., 2], batch=3, seed=0)
    assert draws.converged.tolist() == [True, False, True]
