"""Draws and their gradients, against exact CDFs and moments. Each check has a false alarm once in 10⁴ times or less."""

import math

import devices
import exact_laws
import numpy
import pytest
import scipy.stats
import torch

import torchgeowalk as gw
from problems import laws
from torchgeowalk.distributions import (
    Bingham,
    IsotropicGaussian,
    MatrixFisher,
    Uniform,
    VonMisesFisher,
    heat_kernel,
    polar_angle,
    quadratic_form,
    rejection,
    transport,
)

SO3, DOUBLE, COUNT, FALSE_ALARM = gw.SpecialOrthogonal(3), torch.float64, 20_000, 1e-5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def is_uniform(quantiles):
    return scipy.stats.kstest(devices.host(quantiles), "uniform").pvalue > FALSE_ALARM


def has_mean(values, truth):
    """Over the first axis, to within five standard errors in each entry."""
    values = values.double()
    return bool(((values.mean(0) - truth).abs() <= 5 * values.std(0) / len(values) ** 0.5).all())


def polar_quantiles(x, loc, kappa):
    angles = gw.Sphere(len(loc)).dist(x.double(), loc.double() / loc.double().norm())
    return numpy.interp(devices.host(angles), *exact_laws.polar_cdf(len(loc), kappa))


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("n", [2, 3, 4, 17, 4096])
def test_von_mises_fisher(n, dtype):
    kappas, loc = [0, 1e-4, 2, 50, 5e3, 1e6, 1e8], laws.unit(n, dtype)
    x = VonMisesFisher(loc, torch.tensor(kappas, dtype=dtype)).sample((COUNT if n < 100 else 300,))
    assert x.is_contiguous() and ((x.double().norm(dim=-1) - 1).abs() < 20 * torch.finfo(dtype).eps).all()
    assert all(is_uniform(polar_quantiles(x[:, i], loc, kappa)) for i, kappa in enumerate(kappas))
    sphere = gw.Sphere(n)
    across, axis = (sphere.projx(sphere.proju(loc, y).double()) for y in (x[:, 3], laws.unit(n, dtype, seed=1)))
    along = devices.host(across @ axis)
    assert has_mean(across, 0) if n == 2 else is_uniform(scipy.stats.beta.cdf((along + 1) / 2, n / 2 - 1, n / 2 - 1))


@pytest.mark.parametrize("loc", [[1, 0, 0], [-1, 0, 0], [1, 1e-8, 0], [0, 0, 1]])
def test_a_mode_on_an_axis(loc):
    loc = torch.tensor(loc, dtype=torch.float32, requires_grad=True)
    x = VonMisesFisher(loc, 50).rsample((COUNT,))
    assert has_mean(x @ loc, 0.98) and torch.autograd.grad(x.sum(), loc)[0].isfinite().all()


@pytest.mark.parametrize("scale", [0.03, 0.5, 0.83, 0.84, 1.5, 30])
def test_isotropic_gaussian(scale):
    loc = laws.rotation(3, DOUBLE)
    law = IsotropicGaussian(loc, scale)
    x = law.sample((COUNT,))
    assert is_uniform(exact_laws.heat_cdf(devices.host(SO3.dist(loc, x)), scale)) and has_mean(x, law.mean)


def test_heat_kernels_compose():
    a, b = (IsotropicGaussian(torch.eye(3), scale).sample((COUNT,)).double() for scale in (0.9, 1.2))
    assert is_uniform(exact_laws.heat_cdf(devices.host(SO3.dist(torch.eye(3).double(), a @ b)), 1.5))


def watson_quantiles(n, height):
    axis = laws.unit(n, DOUBLE)
    x = Bingham(height * axis.outer(axis)).sample((COUNT // 4,))
    edges = numpy.linspace(0, min(math.pi / 2, (n**0.5 + 8) / max(height, 1e-9) ** 0.5), 40_001)
    t = (edges[1:] + edges[:-1]) / 2
    masses = scipy.special.softmax(-height * numpy.sin(t) ** 2 + (n - 2) * numpy.log(numpy.sin(t)))
    assert has_mean((x @ axis).sign(), 0)
    return numpy.interp(devices.host((x @ axis).abs().acos()), edges, numpy.append(0, masses.cumsum()))


@pytest.mark.parametrize(("n", "height"), [(2, 3), (3, 0), (3, -20), (4, 1e6), (30, 40), (30, 1e6)])
def test_bingham_about_an_axis(n, height):
    assert is_uniform(watson_quantiles(n, height))


def test_bingham_and_matrix_fisher_moments():
    law = Bingham(3 * devices.randn(2, 5, 5))
    x = law.sample((COUNT,))
    assert has_mean(x.unsqueeze(-1) * x.unsqueeze(-2), law.covariance_matrix)
    law = MatrixFisher(torch.tensor([0, 1, 10, 1e6])[:, None, None] * devices.randn(4, 3, 3, dtype=DOUBLE))
    x = law.sample((COUNT // 2,))
    assert has_mean(x, law.mean) and has_mean(-law.log_prob(x)[:, 1:], law.entropy()[1:])
    assert torch.allclose(law.mode[1:], SO3.projx(law.matrix[1:]))
    assert has_mean(laws.trace(MatrixFisher(10 * torch.eye(3)).sample((COUNT,))), laws.tilted_rotations(DOUBLE)[3])


def test_uniform_rotations():
    angles = SO3.dist(torch.eye(3), Uniform(SO3).sample((COUNT,)))
    assert is_uniform((angles - angles.sin()) / math.pi)


def test_the_checks_fail_proposals_that_are_all_accepted(monkeypatch):
    def credulous(propose):
        def broken(*arguments):
            candidates, accepted = propose(*arguments)
            return candidates, torch.ones_like(accepted)

        return broken

    for module in (polar_angle, quadratic_form, heat_kernel):
        monkeypatch.setattr(module, "propose", credulous(module.propose))
    loc, eye = laws.unit(4, DOUBLE), torch.eye(3, dtype=DOUBLE)
    assert not is_uniform(polar_quantiles(VonMisesFisher(loc, 2).sample((COUNT,)), loc, 2))
    assert not is_uniform(watson_quantiles(2, 3))
    assert not is_uniform(
        exact_laws.heat_cdf(devices.host(SO3.dist(eye, IsotropicGaussian(eye, 1).sample((COUNT,)))), 1)
    )


# The bounds on which the fixed number of proposals rests


@pytest.mark.parametrize("n", [2, 4, 10, 4096])
def test_the_acceptance_of_woods_envelope(n):
    """The rate is the ratio of the two normalisers."""
    kappa = torch.logspace(-2, 8, 200, dtype=DOUBLE)
    b, law = polar_angle.envelope(n, kappa), VonMisesFisher(laws.unit(n, DOUBLE), kappa)
    log_mass = -law.log_prob(law.mode) - law.manifold.log_volume
    rate = (log_mass + 2 * kappa * b / (1 + b) + (n - 1) * ((1 + b) / (2 * b.sqrt())).log()).exp()
    assert rate.min() > polar_angle.ACCEPTANCE and rate.max() < 1 + 1e-9
    counts = polar_angle.propose(n, b[::40, None], COUNT)[1].sum(0)
    for count, chance in zip(counts.tolist(), rate[::40].clamp_max(1).tolist(), strict=True):
        assert scipy.stats.binomtest(count, COUNT, chance).pvalue > FALSE_ALARM


@pytest.mark.parametrize("n", [2, 3, 4, 12])
def test_the_acceptance_of_the_angular_gaussian(n):
    spectrum = quadratic_form.decompose(torch.diag_embed(-(10 ** (8 * devices.rand(500, n, dtype=DOUBLE) - 2))))
    s, poles = spectrum.saddle[:, 0], spectrum.saddle + spectrum.gaps
    rate = (spectrum.squares.log_mass + poles.log().sum(-1) / 2 - s + n / 2 * math.log(2 * math.e / n)).exp()
    assert quadratic_form.least_acceptance(n) < rate.min() and rate.max() < 1 + 1e-9
    narrow = torch.tensor([[1e-6] * (n - 1) + [1, 0.5]], dtype=DOUBLE)
    assert has_mean(quadratic_form.propose(narrow, COUNT)[1], quadratic_form.least_acceptance(n))


def test_the_envelope_of_the_heat_kernel():
    scale = torch.cat([torch.logspace(-3, 1, 200), torch.tensor([0.83666, 0.83667])]).double().unsqueeze(-1)
    assert heat_kernel.log_acceptance(torch.linspace(1e-4, math.pi, 500, dtype=DOUBLE), scale).max() < 0


@pytest.mark.parametrize(("rows", "chance"), [(100, 0.01), (4096, 0.35), (10**6, 0.5), (10**4, 1e-9)])
def test_there_is_room_for_the_failures(rows, chance):
    assert scipy.stats.binom.sf(rejection.most_failures(rows, chance), rows, chance) < math.exp(-rejection.SURPRISE)


def test_each_row_gets_its_own_draw_or_nan():
    def propose(parameters, tries, rate=0.3):
        candidates = parameters + torch.rand(tries, len(parameters), 1, dtype=DOUBLE)
        return candidates, (candidates - parameters)[..., 0] < rate

    rows = torch.arange(COUNT, dtype=DOUBLE).unsqueeze(-1)
    offsets = (rejection.rejection_sample(propose, rows, 0.3) - rows)[:, 0]
    assert is_uniform(offsets / 0.3) and ((offsets >= 0) & (offsets < 0.3)).all()
    offsets = rejection.rejection_sample(lambda *given: propose(*given, rate=0.01), rows, 0.3) - rows  # a false promise
    assert offsets.isnan().any() and not (offsets >= 0.01).any()


# Reparametrisation


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
@pytest.mark.parametrize("n", [2, 3, 5, 64, 4096])
def test_the_slope_of_an_angle_keeps_its_quantile(n, dtype):
    for kappa in [0, 1, 5, 7, 12, 100, 1e4, 1e6]:
        edges, cdf = exact_laws.polar_cdf(n, kappa)
        masses, falls = numpy.diff(cdf), 2 * numpy.sin((edges[1:] + edges[:-1]) / 4) ** 2
        rises = numpy.append(0, (masses * (masses @ falls - falls)).cumsum())
        at = numpy.searchsorted(cdf, [1e-3, 0.1, 0.4, 0.6, 0.7, 0.9, 0.999])
        truth = -rises[at] * 2 * (edges[1] - edges[0]) / (masses[at] + masses[at - 1])
        fixed, deficit = torch.tensor([kappa, masses @ falls], dtype=DOUBLE)
        slopes = polar_angle.angle_slopes(n, fixed, deficit, torch.tensor(numpy.tan(edges[at] / 2), dtype=dtype))
        assert devices.host(slopes) == pytest.approx(truth, rel=2e-5 if dtype == DOUBLE else 1e-3)


@pytest.mark.parametrize("scale", [0.05, 0.6, 0.83, 0.84, 3])
def test_the_slope_of_a_rotation_keeps_its_quantile(scale):
    scales, eye = torch.full((200,), scale, dtype=DOUBLE, requires_grad=True), torch.eye(3, dtype=DOUBLE)
    angles = SO3.dist(eye, IsotropicGaussian(eye, scales).rsample())
    slopes, angles, step = (
        devices.host(torch.autograd.grad(angles.sum(), scales)[0]),
        devices.host(angles),
        1e-5 * scale,
    )
    moved = [exact_laws.heat_cdf(angles + change * slopes, scale + change) for change in (-step, step)]
    assert numpy.abs(moved[1] - moved[0]).max() < 1e-12


@pytest.mark.parametrize(
    ("build", "parameter"),
    [
        *[
            (lambda p: VonMisesFisher(p / p.norm(dim=-1, keepdim=True), p.norm(dim=-1)), 2 * devices.randn(n))
            for n in (2, 3, 20)
        ],
        (lambda p: VonMisesFisher(p / p.norm(dim=-1, keepdim=True), 3), torch.tensor([0.0, 1])),
        (lambda p: IsotropicGaussian(SO3.projx(p[..., :3]), p[..., 0, 3].abs()), torch.eye(3, 4) + 0.7),
    ],
)
def test_gradients_of_draws_are_unbiased(build, parameter):
    copies = parameter.expand(COUNT // 2, *parameter.shape).clone().requires_grad_()
    parameter = parameter.clone().requires_grad_()
    weights = devices.randn(*build(parameter).event_shape, seed=1)
    gradients = torch.autograd.grad((build(copies).rsample() * weights).sum(), copies)[0]
    truth = torch.autograd.grad((build(parameter).mean * weights).sum(), parameter)[0]
    assert has_mean(gradients, truth) and not has_mean(gradients, 0.8 * truth)


@pytest.mark.parametrize(
    "gaps",
    [
        (0, 0),
        (5, 0),
        (0, 0, 0),
        (9, 9, 0),
        (300, 0, 0),
        (0, 0, 0, 0),
        (7, 3, 1, 0),
        (1e4, 20, 15, 0),
        (1e6, 1e6, 1e6, 0),
    ],
)
def test_binghams_displacement_solves_the_continuity_equation(gaps):
    """div v + v · ∇ log p + δ log p = 0 at each point, which makes the gradient of every expectation unbiased."""
    n, gaps = len(gaps), torch.tensor(gaps, dtype=DOUBLE)
    law, change = Bingham(-gaps.diag()), devices.randn(n, n, dtype=DOUBLE)
    x, change, sphere = law.sample((100,)), change + change.T, gw.Sphere(n)

    def flux(y):
        y = sphere.projx(y)
        field = transport.displacement(y, gaps, law.covariance_matrix.diag(), change)
        return field * (law.log_prob(y) - law.log_prob(x)).exp().unsqueeze(-1)

    steps = 1e-4 / (1 + gaps).sqrt()
    divergence = sum((flux(x + step) - flux(x - step))[:, i] / (2 * steps[i]) for i, step in enumerate(steps.diag()))
    score = (x @ change * x).sum(-1) - (change * law.covariance_matrix).sum()
    assert (divergence + score).abs().max() < 1e-4 * score.std()


@pytest.mark.parametrize("matrix", [torch.zeros(3, 3), 4 * torch.eye(3), 3 * devices.randn(3, 3)])
@pytest.mark.parametrize("family", [Bingham, MatrixFisher])
def test_gradients_in_a_matrix_are_unbiased(family, matrix):
    copies, matrix = matrix.expand(COUNT // 8, 3, 3).clone().requires_grad_(), matrix.clone().requires_grad_()
    weights, x, law = devices.randn(3, 3, seed=1), family(copies).rsample(), family(matrix)
    values, mean = (x.unsqueeze(-1) * x.unsqueeze(-2), law.covariance_matrix) if family is Bingham else (x, law.mean)
    gradients = torch.autograd.grad((values * weights).sum(), copies)[0]
    truth = torch.autograd.grad((mean * weights).sum(), matrix)[0]
    assert has_mean(gradients, truth) and not has_mean(gradients, 0.5 * truth)
