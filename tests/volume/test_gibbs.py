"""``gw.Gibbs`` keeps the contract of ``gw.distributions``, and agrees with their closed forms."""

import math

import geoopt
import pytest
import torch
from torch.distributions import kl_divergence

import torchgeowalk as gw
from torchgeowalk.distributions import Uniform, VonMisesFisher

S2, NORTH = gw.Sphere(3), torch.tensor([0.0, 0, 1])
#: Of an entropy: 0.02 from the normaliser, and the mean of a log density whose deviation is 1, over 1000 draws.
STDERR = math.hypot(0.02, 1000**-0.5)


def test_entropy_mode_and_divergence():
    kappa = torch.tensor(5.0, requires_grad=True)
    exact = VonMisesFisher(NORTH, kappa)
    law = gw.Gibbs(S2, exact.unnormalized_log_prob, seed=0)
    assert abs(law.entropy() - exact.entropy()) < 4 * STDERR
    assert abs(kl_divergence(law, Uniform(S2)) - kl_divergence(exact, Uniform(S2))) < 4 * STDERR
    slope, truth = (torch.autograd.grad(each.entropy(), kappa)[0] for each in (law, exact))
    assert abs(slope / truth - 1) < 4 * (8 / 1000) ** 0.5  # it is the variance of an exponential variable
    assert S2.dist(law.mode, NORTH) < 1e-2


@pytest.mark.parametrize(("batch", "shape"), [(None, (4,)), (1, (3, 4)), (2, (3, 2))])
def test_expand(batch, shape):
    signs = torch.tensor([[1.0], [-1]])[:batch] if batch else 1

    def log_prob(x):
        return 50 * signs * x[..., 2]

    law = gw.Gibbs(S2, log_prob, batch=batch, seed=0)
    wide = law.expand(shape)
    x = wide.sample((5,))
    assert x.shape == (5, *shape, 3) and len(x.flatten(0, -2).unique(dim=0)) > x[..., 0].numel() / 2
    assert (x[..., 2] * (signs[:, 0] if batch else 1) > 0.5).all()
    assert wide.entropy().shape == wide.log_prob(NORTH).shape == shape and wide.mode.shape == (*shape, 3)
    assert torch.equal(law.log_prob(x), wide.log_prob(x))  # so they share one estimate


def test_support_and_validation():
    def law(**options):
        return gw.Gibbs(gw.Ball(S2, NORTH, 1.0), lambda x: x[:, 2], seed=0, **options)

    assert law().support.check(torch.stack([NORTH, -NORTH, 2 * NORTH])).tolist() == [True, False, False]
    assert law().log_prob(-NORTH) == -math.inf and law(validate_args=False).log_prob(1.01 * NORTH).isfinite()
    with pytest.raises(ValueError, match="is not on Sphere"):
        law().log_prob(2 * NORTH)
    with pytest.raises(ValueError, match=r"value\[1\] = .* is outside"):
        law(validate_args=True).log_prob(torch.stack([NORTH, -NORTH]))


@pytest.mark.parametrize("earlier", [False, True])
def test_a_geoopt_manifold_takes_its_shape_from_init(earlier):
    exact = VonMisesFisher(NORTH, 5)
    init = gw.sample(geoopt.Sphere(), exact.log_prob, init=NORTH, seed=0) if earlier else NORTH
    law = gw.Gibbs(geoopt.Sphere(), exact.log_prob, init=init, stderr=0.02, seed=0)
    for _ in range(2):
        assert law.sample((2,)).shape == (2, 3) and abs(law.log_prob(NORTH) - exact.log_prob(NORTH)) < 4 * 0.02
