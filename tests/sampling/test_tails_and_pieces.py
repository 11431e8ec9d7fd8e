"""Mass that the bulk of the walkers gives no sign of."""

import math

import pytest
import scipy.special
import scipy.stats
import torch
from laws import assert_right

import torchgeowalk as gw
from torchgeowalk.kernels.global_moves import RadialScaling


def student(dim, freedom):
    """Its log density, whether a point is beyond the median and the 99% radius, and its log normaliser."""
    radii = torch.tensor(scipy.stats.f.ppf([0.5, 0.99], dim, freedom) * dim)
    constant = math.lgamma(freedom / 2) - math.lgamma((freedom + dim) / 2) + dim / 2 * math.log(freedom * math.pi)
    return (
        lambda x: -(freedom + dim) / 2 * (x.square().sum(-1) / freedom).log1p(),
        lambda x: x.square().sum(-1, keepdim=True) > radii,
        constant,
    )


@pytest.mark.parametrize(("dim", "freedom"), [(1, 0.5), (3, 1), (5, 3)])
def test_heavy_tails(dim, freedom):
    log_prob, beyond, constant = student(dim, freedom)
    assert_right(gw.sample(gw.Euclidean(dim), log_prob, seed=0).mean(beyond), torch.tensor([0.5, 0.01]))
    assert_right(gw.log_normalizer(gw.Euclidean(dim), log_prob, seed=0), constant)


@pytest.mark.filterwarnings("ignore::torchgeowalk.ConvergenceWarning")
def test_a_stretch_without_its_jacobian_is_caught(monkeypatch):
    propose = RadialScaling.propose

    def broken(self, target, state, logs):
        proposal, log_ratio = propose(self, target, state, logs)
        return proposal, log_ratio - 0.1 * logs.sum(-1)

    monkeypatch.setattr(RadialScaling, "propose", broken)
    log_prob, beyond, _ = student(3, 1)
    estimate = gw.sample(gw.Euclidean(3), log_prob, draws=20, seed=0).mean(beyond)
    assert estimate.value[0] < 0.5 - 5 * estimate.stderr[0]


def test_heavy_tails_beside_a_rotation():
    pose, (log_prob, beyond, _) = gw.Product(gw.SpecialOrthogonal(3), gw.Euclidean(3)), student(3, 1)
    draws = gw.sample(pose, lambda x: 5 * x[:, 0] + log_prob(pose.unpack(x)[1]), seed=0)
    assert_right(draws.mean(lambda x: beyond(pose.unpack(x)[1])), torch.tensor([0.5, 0.01]))


def test_light_tails_need_no_stretch():
    assert "RadialScaling" not in gw.sample(gw.Euclidean(3), lambda x: -x.square().sum(-1), seed=0).kernel


def test_the_ends_of_a_long_banana():
    def log_prob(x):
        return -0.5 * x[:, 0] ** 2 - 0.5 * ((x[:, 1] - 5 * x[:, 0] ** 2) / 0.1) ** 2

    draws = gw.sample(gw.Euclidean(2), log_prob, ess=20_000, seed=0)
    assert_right(draws.mean(lambda x: x[:, 0] ** 2), 1.0)


@pytest.mark.parametrize(("radius", "given"), [(1.0, False), (0.97, True)])
def test_pieces_whose_levels_differ_in_steepness(radius, given):
    """No descent leads to the steep one, so it is found as the other's mirror image, or from init."""
    center = 3 * torch.eye(20)[0]

    def level(x):
        return torch.minimum((x - center).square().sum(-1) - 1, 5 * ((x + center).square().sum(-1) - radius**2))

    draws = gw.sample(gw.Sublevel(gw.Euclidean(20), level), init=-center if given else None, seed=0)
    assert_right(draws.mean(lambda x: x[:, 0] > 0), 1 / (1 + radius**20))


@pytest.mark.parametrize("seed", range(3))
def test_a_spike_on_a_flat_background(seed):
    n, kappa = 8, 300.0
    height = math.log(0.3 / 0.7) - math.lgamma(n) + (n - 1) * math.log(kappa)

    def log_prob(x):
        return torch.nn.functional.softplus(kappa * (x[:, 0].abs().square() - 1) + height)

    assert_right(gw.sample(gw.ComplexProjective(n), log_prob, seed=seed).mean(lambda x: x[:, 0].abs() > 0.95), 0.3)


@pytest.mark.parametrize("init", [None, torch.eye(10)[:2].expand(12, 2, 10)], ids=["found", "given"])
def test_a_batch_reports_a_lost_mode(init):
    kappas = torch.logspace(1, 3, 12).unsqueeze(-1)

    def parts(x):
        k = torch.stack([kappas, kappas / 4], -1)
        return k * (x[..., :2] - 1) + 4 * k.log() - torch.from_numpy(scipy.special.ive(4, k.cpu().numpy())).to(k).log()

    with pytest.warns(gw.ConvergenceWarning, match="holds no walkers"):
        draws = gw.sample(gw.Sphere(10), lambda x: parts(x).logsumexp(-1), batch=12, walkers=512, init=init, seed=0)
    with pytest.warns(gw.ConvergenceWarning, match="handful"):
        share = draws.mean(lambda x: parts(x).softmax(-1)[..., 0])
    assert draws.converged[0] and ((share.value - 0.5).abs() < 4 * share.stderr)[draws.converged].all()


def test_a_thin_ring_in_a_batch_is_one_mode():
    draws = gw.sample(gw.Euclidean(3), lambda x: -200 * (x.norm(dim=-1) - 2).square(), batch=20, seed=0)
    assert draws.converged.all()


def test_a_warm_up_that_is_cut_short_is_not_converged():
    with pytest.warns(gw.ConvergenceWarning, match="max_seconds"):
        gw.sample(gw.Sphere(50), lambda x: 1e4 * x[:, 0], walkers=8192, max_seconds=0.05, seed=0)


def test_a_mean_that_depends_on_the_basis():
    draws = gw.sample(gw.Grassmann(4, 2), seed=0)
    with pytest.raises(ValueError, match="f changes with the basis"):
        draws.mean(lambda x: x[:, 0, 0] ** 2)


def test_heavy_tails_beside_two_modes_of_lines():
    space, (log_prob, beyond, _) = gw.Product(gw.ComplexProjective(2), gw.Euclidean(1)), student(1, 1)

    def both(x):
        line, shift = space.unpack(x)
        return (100 * line.abs().square() + torch.tensor([0.8, 0.2]).log()).logsumexp(-1) + log_prob(shift)

    draws = gw.sample(space, both, seed=0)
    assert_right(draws.mean(lambda x: beyond(space.unpack(x)[1])), torch.tensor([0.5, 0.01]))
    assert_right(draws.mean(lambda x: space.unpack(x)[0][:, 0].abs().square() > 0.5), 0.8)
