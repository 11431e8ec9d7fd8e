"""Densities, entropies, divergences and their gradients, against mpmath and quadrature."""

import math

import devices
import exact_laws
import mpmath
import numpy
import pytest
import torch
from torch.distributions import kl_divergence

import torchgeowalk as gw
from problems import laws
from torchgeowalk.distributions import Bingham, IsotropicGaussian, MatrixFisher, Uniform, VonMisesFisher

SO3, DOUBLE = gw.SpecialOrthogonal(3), torch.float64
#: In float32, the rounding of the result. Below ``FLOOR``, float64 cannot tell a difference of logs from 0.
TOLERANCES, FLOOR = {torch.float64: 1e-7, torch.float32: 1e-6}, 1e-13
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


def close(value, truth, dtype=DOUBLE, floor=FLOOR):
    assert value.dtype == dtype
    value, truth = devices.host(value), devices.host(truth)
    assert value.shape == truth.shape
    numpy.testing.assert_allclose(value, truth, rtol=TOLERANCES[dtype], atol=floor, equal_nan=False)


def slope(value, parameter):
    return torch.autograd.grad(value.sum(), parameter, retain_graph=True)[0]


@pytest.mark.parametrize("n", [2, 3, 4, 9, 21, 22, 64, 513, 4096])
def test_von_mises_fisher(n):
    kappas = [0, 2**-13, 0.125, 1, 4, 12, 30, 100, 1e3, 1e4, 1e6, 1e8]
    peak, deficit, divergence, rise, mean = zip(*(exact_laws.von_mises_fisher(n, k) for k in kappas), strict=True)
    for dtype in TOLERANCES:
        kappa, loc = torch.tensor(kappas, dtype=dtype, requires_grad=True), laws.unit(n, dtype)
        law, sphere = VonMisesFisher(loc, kappa), gw.Sphere(n)
        close(law.log_prob(loc), peak, dtype)
        close(slope(law.log_prob(loc), kappa), deficit, dtype, floor=0)
        close(law.log_prob(-loc), [p - 2 * k for p, k in zip(peak, kappas, strict=True)], dtype)
        close(law.entropy(), [sphere.log_volume - d for d in divergence], dtype)
        close(-slope(law.entropy(), kappa), rise, dtype, floor=0)
        close(kl_divergence(law, Uniform(sphere)), divergence, dtype)
        close(law.mean.double().norm(dim=-1).to(dtype), mean, dtype, floor=0)


@both_dtypes
@pytest.mark.parametrize(("n", "k"), [(2, 1), (3, 1), (3, 2), (4, 2), (10, 1), (10, 9), (100, 1), (100, 50)])
def test_bingham_with_repeated_eigenvalues(n, k, dtype):
    heights = [0, 2**-10, 1, 8, 40, 70, 300, 1e4, 1e6]
    log_z, mean, variance, entropy = torch.tensor(
        [exact_laws.two_level_bingham(n, k, h) for h in heights], dtype=DOUBLE
    ).T
    height, raised = torch.tensor(heights, dtype=DOUBLE), (torch.arange(n) < k).double()
    matrix = (height[:, None, None] * raised.diag()).to(dtype).requires_grad_()
    law, top = Bingham(matrix), torch.eye(n, dtype=dtype)[0]
    close(law.log_prob(top), height - log_z, dtype)
    close(law.entropy(), entropy, dtype)
    shares = (raised / k - (1 - raised) / (n - k)).diag()  # of a change in the mean of the sum
    scatter = mean[:, None, None] * shares + (1 - raised).diag() / (n - k)
    close(slope(law.log_prob(top), matrix), top.diag() - scatter, dtype, floor=1e-12)
    close(slope(law.entropy(), matrix), -(height * variance)[:, None, None] * shares, dtype, floor=0)


@both_dtypes
@pytest.mark.parametrize(
    "values",
    [
        (0, 0, 0),
        (1, 1, 1),
        (5, 5, -5),
        (7, 2, -1),
        (30, 0, 0),
        (300, 20, 1),
        (1e6, 3, 1),
        (1e6, 1e6, 1e6),
        (1e6, 5e5, -1e3),
    ],
)
def test_matrix_fisher(values, dtype):
    """Signed permutations turn the matrix without rounding it. The reference's derivatives are central differences."""
    left, right = torch.eye(3, dtype=dtype).roll(1, 0), torch.tensor([[0, -1, 0], [1, 0, 0], [0, 0, 1]], dtype=dtype)
    singular = torch.tensor(values, dtype=dtype, requires_grad=True)
    law, mode = MatrixFisher(left @ singular.diag() @ right), left @ right

    def along_ray(t):
        return exact_laws.matrix_fisher(*(t * value for value in values))

    step = 5e-3
    far_down, down, middle, up, far_up = (along_ray(1 + i * step) for i in range(-2, 3))
    first = (8 * (up - down) - (far_up - far_down)) / (12 * step)
    second = (16 * (up + down) - (far_up + far_down) - 30 * middle) / (12 * step**2)
    close(law.log_prob(mode), -middle, dtype)
    close(law.entropy(), middle - first, dtype)
    close(slope(law.log_prob(mode), singular) @ singular, -first, dtype)
    close(slope(law.entropy(), singular) @ singular, -second, dtype)


@pytest.mark.parametrize("scale", [2**-10, 2**-5, 0.25, 0.5, 0.828125, 0.84375, 1, 2, 4])
@mpmath.workdps(exact_laws.DIGITS)
def test_isotropic_gaussian(scale):
    step = mpmath.mpf(10) ** -12

    def with_slope(f, x):
        return float(f(mpmath.mpf(x))), float((f(x + step) - f(x - step)) / (2 * step))

    angles = [1e-9, 1e-4, scale / 2, min(3 * scale, 2.5), 3, math.pi - 1e-3]
    density, by_scale = zip(
        *(with_slope(lambda s, t=t: exact_laws.log_heat_kernel(t, s), scale) for t in angles), strict=True
    )
    by_angle = [with_slope(lambda t: exact_laws.log_heat_kernel(t, scale), t)[1] for t in angles]
    angle = torch.tensor(angles, dtype=DOUBLE, requires_grad=True)
    x = torch.linalg.matrix_exp(SO3.hat(angle[:, None] * laws.unit(3, DOUBLE)))
    scales = torch.full_like(angle, scale).requires_grad_()
    value = IsotropicGaussian(torch.eye(3), scales).log_prob(x)
    close(value, density)
    close(slope(value, scales), by_scale)
    close(slope(value, angle), by_angle, floor=1e-11)
    single = IsotropicGaussian(torch.eye(3), scale).log_prob(x.float())
    assert devices.host(single) == pytest.approx(density, rel=1e-6, abs=1e-6)

    entropy, rise = with_slope(exact_laws.heat_entropy, scale)
    for dtype in TOLERANCES:
        parameter = torch.tensor(scale, dtype=dtype, requires_grad=True)
        value = IsotropicGaussian(torch.eye(3), parameter).entropy()
        close(value, entropy, dtype)
        close(slope(value, parameter), rise, dtype, floor=0)


@pytest.mark.parametrize("scale", [0.3, 0.9, 1.5])
def test_the_heat_kernel_is_flat_at_its_mode_and_at_a_half_turn(scale):
    x = torch.stack([torch.eye(3), torch.tensor([-1.0, -1, 1]).diag()]).double().requires_grad_()
    value = IsotropicGaussian(torch.eye(3).double(), scale).log_prob(x)
    with mpmath.workdps(exact_laws.DIGITS):
        close(value, [float(exact_laws.log_heat_kernel(angle, scale)) for angle in (1e-12, math.pi)])
    assert slope(value, x).abs().max() < FLOOR


def test_float32_keeps_its_digits_in_a_narrow_law():
    """A product of the point with the parameter would be off by 0.1 in each."""
    loc, turn = laws.unit(3, torch.float32), laws.rotation(3, torch.float32)
    for build, parameter, exact in [
        (lambda p: VonMisesFisher(p, 1e6), loc, lambda x, p: VonMisesFisher(p, 1e6).log_prob(gw.Sphere(3).projx(x))),
        (Bingham, 1e6 * loc.outer(loc), lambda x, p: Bingham(p).log_prob(gw.Sphere(3).projx(x))),
        (MatrixFisher, 1e6 * turn, lambda x, p: MatrixFisher(p).log_prob(SO3.projx(x))),
    ]:
        x = build(parameter).sample((20,))
        close(build(parameter).log_prob(x), exact(x.double(), parameter.double()), torch.float32)


FAMILIES = {
    "von Mises-Fisher": lambda p: VonMisesFisher(p[0] / p[0].norm(), p[1].square().sum()),
    "Bingham": Bingham,
    "matrix Fisher": MatrixFisher,
    "isotropic Gaussian": lambda p: IsotropicGaussian(torch.linalg.matrix_exp(p - p.T), 0.4 + p[0, 0] ** 2 / 10),
}
MATRICES = {"generic": devices.randn(3, 3, dtype=DOUBLE), "repeated": 2 * torch.eye(3, dtype=DOUBLE)}


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_in_every_direction(family, matrix):
    build, parameter = FAMILIES[family], MATRICES[matrix].clone().requires_grad_()
    other = build(devices.randn(3, 3, seed=1, dtype=DOUBLE))
    x, uniform = other.mode, Uniform(other.manifold)

    def facts(p):
        law = build(p)
        values = [law.log_prob(x), law.entropy(), law.mean, kl_divergence(law, uniform)]
        if family != "isotropic Gaussian":
            values += [kl_divergence(law, other), kl_divergence(other, law), kl_divergence(uniform, law)]
        if family != "Bingham" or matrix == "generic":
            values.append(other.log_prob(law.mode))  # which is the same for either sign of an axis
        return torch.cat([value.flatten() for value in values])

    assert torch.autograd.gradcheck(facts, parameter, atol=1e-7, rtol=1e-6)
    assert torch.autograd.gradgradcheck(lambda p: build(p).log_prob(x), parameter, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("law", [Bingham, MatrixFisher])
def test_the_zero_matrix_has_finite_gradients(law):
    matrix = torch.zeros(3, 3, requires_grad=True)
    flat = law(matrix)
    assert slope(flat.entropy(), matrix).abs().max() == 0 and slope(flat.mode, matrix).isfinite().all()
    assert flat.entropy().item() == pytest.approx(flat.manifold.log_volume)


@pytest.mark.parametrize("family", list(FAMILIES)[:3])
def test_divergences_are_means_of_log_ratios(family):
    torch.manual_seed(0)
    p, q = (FAMILIES[family](devices.randn(3, 3, seed=seed, dtype=DOUBLE)) for seed in (2, 3))
    uniform = Uniform(p.manifold, dtype=DOUBLE)
    for a, b in [(p, q), (p, uniform), (uniform, p)]:
        x = a.sample((20_000,))
        ratios = a.log_prob(x) - b.log_prob(x)
        assert abs(ratios.mean() - kl_divergence(a, b)) < 4 * ratios.std() / len(x) ** 0.5
    narrow = FAMILIES[family](1e3 * devices.randn(3, 3, dtype=DOUBLE))
    assert kl_divergence(narrow, narrow).abs() < 1e-9 and kl_divergence(uniform, uniform) == 0


@pytest.mark.parametrize("family", [*FAMILIES, "uniform"])
def test_the_engine_finds_each_density_normalised(family):
    law = FAMILIES.get(family, lambda _: Uniform(gw.Stiefel(3, 2)))(2 * devices.randn(3, 3))
    size = gw.log_normalizer(law.manifold, law.log_prob, stderr=0.05, compile=False, seed=0)
    assert size.converged and abs(size.value) < 4 * size.stderr + 1e-6


def test_the_engine_samples_a_density_and_differentiates_it():
    kappa = torch.tensor(5.0, requires_grad=True)
    law = VonMisesFisher([0, 0, 1], kappa)
    height = gw.sample(law.manifold, law.log_prob, ess=20_000, seed=0).mean(lambda x: x[:, 2])
    assert abs(height.value - law.mean[2]) < 4 * height.stderr
    variance = 1 / 25 - 1 / math.sinh(5) ** 2  # whose estimate has a relative error of sqrt(8 / ess)
    assert slope(height.value, kappa).item() == pytest.approx(variance, rel=4 * (8 / 20_000) ** 0.5)
