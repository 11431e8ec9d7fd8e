"""What ``torch.distributions`` promises, and what happens on bad input, on devices and under the compiler."""

import copy
import math
import pickle

import devices
import geoopt
import numpy
import pytest
import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, kl_divergence

import torchgeowalk as gw
from torchgeowalk.distributions import Bingham, IsotropicGaussian, MatrixFisher, Uniform, VonMisesFisher, rotations

S2, SO3, NORTH, EYE = gw.Sphere(3), gw.SpecialOrthogonal(3), torch.tensor([0.0, 0, 1]), torch.eye(3)


def unit(x):
    return torch.nn.functional.normalize(x, dim=-1)


#: Each takes any ``(..., 3, 3)``.
FAMILIES = {
    "von Mises-Fisher on S²": lambda p, **more: VonMisesFisher(unit(p[..., 0]), p[..., 0, 1].exp(), **more),
    "von Mises-Fisher": lambda p, **more: VonMisesFisher(unit(p.flatten(-2)), p[..., 0, 1].exp(), **more),
    "Bingham": Bingham,
    "matrix Fisher": MatrixFisher,
    "isotropic Gaussian": lambda p, **more: IsotropicGaussian(
        rotations.rotation_of(unit(p.flatten(-2)[..., :4])), p[..., 2, 2].exp(), **more
    ),
}
families = pytest.mark.parametrize("build", FAMILIES.values(), ids=FAMILIES)


def draw(law, shape=()):
    return law.rsample(shape) if law.has_rsample else law.sample(shape)


@families
@pytest.mark.parametrize("batch", [(), (2, 1), (0,)])
def test_shapes(build, batch):
    law = build(devices.randn(*batch, 3, 3))
    wider = (4, *(5 if size == 1 else size for size in batch))
    for each, shape in [(law, batch), (law.expand(wider), wider)]:
        x = each.sample((3, 2))
        assert type(each) is type(law) and each.batch_shape == shape and x.shape == (3, 2, *shape, *law.event_shape)
        assert each.support.check(x).all() and x.dtype == torch.float32
        rows = x.flatten(0, -1 - len(law.event_shape)).flatten(1)
        assert len(set(map(tuple, rows.tolist()))) == len(rows)
        assert each.log_prob(x).shape == (3, 2, *shape) and each.log_prob(law.mode).shape == shape
        assert each.entropy().shape == shape == kl_divergence(each, Uniform(law.manifold)).shape
        assert each.mode.shape == each.mean.shape == each.sample().shape == x.shape[2:]
        assert all(getattr(each, name).shape[: len(shape)] == shape for name in law.arg_constraints)
        assert torch.equal(each.log_prob(x), law.log_prob(x)) and (each.log_prob(x) <= each.log_prob(each.mode)).all()


@pytest.mark.parametrize(
    "manifold",
    [
        *(
            gw.Sphere(2),
            SO3,
            gw.SpecialOrthogonal(4),
            gw.Stiefel(4, 2),
            gw.Stiefel(3, 3),
            gw.Grassmann(4, 2),
            gw.Torus(2),
        ),
        *(gw.Unitary(2), gw.SpecialUnitary(2), gw.ComplexProjective(3), gw.Product(S2, gw.Torus(1)), gw.Power(S2, 2)),
        gw.from_geoopt(geoopt.SphereProjection(), (2,)),
    ],
    ids=repr,
)
def test_uniform_on_every_compact_manifold(manifold):
    torch.manual_seed(0)
    law = Uniform(manifold).expand((2,))
    x = law.sample((5,))
    assert x.shape == (5, 2, *manifold.shape) and law.support.check(x).all() and law.support.check(law.mode).all()
    assert devices.host(law.log_prob(x)) == pytest.approx(numpy.full((5, 2), -manifold.log_volume))
    assert torch.allclose(law.entropy(), -law.log_prob(law.mode)) and not law.support.check(x * math.nan).any()


@pytest.mark.parametrize("family", list(FAMILIES)[:4])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_unnormalized_density_differs_by_a_constant(family, batch):
    law = FAMILIES[family](devices.randn(*batch, 3, 3, dtype=torch.float64))
    x = law.sample((5,))
    assert (law.unnormalized_log_prob(x) - law.log_prob(x)).std(0).max() < 1e-12


@families
def test_they_compose_with_torchs_own(build):
    law = build(devices.randn(2, 3, 3))
    mixture = MixtureSameFamily(Categorical(torch.ones(2)), law)
    x = mixture.sample((4,))
    assert torch.allclose(mixture.log_prob(x), law.log_prob(x.unsqueeze(1)).logsumexp(-1) - math.log(2), atol=1e-5)
    assert torch.allclose(Independent(law, 1).log_prob(x[:2]), law.log_prob(x[:2]).sum())
    for twin in (pickle.loads(pickle.dumps(law)), copy.deepcopy(law)):
        assert torch.equal(twin.entropy(), law.entropy())


@pytest.mark.parametrize("build", [lambda p: VonMisesFisher(NORTH, p[0, 0]), Bingham, MatrixFisher])
def test_a_law_follows_an_optimizer(build):
    parameter = torch.nn.Parameter(torch.tensor([3.0, 2, 1]).diag())
    law, optimizer = build(parameter), torch.optim.SGD([parameter], lr=1)
    for _ in range(2):
        law.entropy().backward()
        optimizer.step()
        assert law.entropy() == build(parameter).entropy()
    parameter.data.mul_(2)
    assert law.entropy() == build(parameter).entropy() or (not parameter.is_cpu and law.entropy().isnan())


def test_lists_arrays_and_integers():
    truth = VonMisesFisher(NORTH, torch.tensor(2.0)).log_prob(NORTH)
    for loc in ([0, 0, 1], numpy.array([0, 0, 1]), NORTH.long(), [0, 0, 1.0004]):
        value = VonMisesFisher(loc, 2).log_prob(loc)
        assert value == truth and value.dtype == torch.float32
    assert MatrixFisher(EYE.tolist()).entropy() == MatrixFisher(EYE).entropy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: VonMisesFisher([[0, 0, 1], [0, 0, 2]], 1), r"loc\[1\] = .* is not on Sphere\(3\).*projx"),
        (lambda: VonMisesFisher(NORTH, [1, -1]), r"concentration must be finite and >= 0, but concentration\[1\] = -1"),
        (lambda: VonMisesFisher(NORTH, math.inf), "concentration must be finite"),
        (lambda: VonMisesFisher([1], 1), "n at least 2"),
        (lambda: VonMisesFisher(EYE, [1, 2]), r"\(3,\) of loc and \(2,\) of concentration"),
        (lambda: VonMisesFisher(NORTH, 1).log_prob(2 * NORTH), "value = .* is not on"),
        (lambda: VonMisesFisher(NORTH, 1).log_prob(torch.ones(1)), r"must end with \(3,\)"),
        (lambda: VonMisesFisher(NORTH, [1, 2]).log_prob(EYE), "do not broadcast"),
        (lambda: VonMisesFisher(NORTH, [1, 2]).expand((3,)), r"to which \(2,\) broadcasts"),
        (lambda: Bingham(torch.ones(2, 3)), "must be square"),
        (lambda: Bingham(EYE * math.nan), "matrix must be finite"),
        (lambda: MatrixFisher(torch.ones(9)), r"\(..., 3, 3\)"),
        (lambda: MatrixFisher(EYE).log_prob(-EYE), "is not on SpecialOrthogonal"),
        (lambda: IsotropicGaussian(0 * EYE, 1), "(?s)loc = .* is not on SpecialOrthogonal"),
        (lambda: IsotropicGaussian(EYE, 0), "scale must be finite and > 0"),
        (lambda: Uniform(gw.Euclidean(2)), "known and finite"),
        (lambda: kl_divergence(VonMisesFisher(NORTH, 1), Uniform(gw.Torus(3))), "one manifold"),
        (lambda: kl_divergence(Uniform(gw.Power(S2, 2)), Uniform(gw.Power(gw.Torus(3), 2))), "one manifold"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@families
def test_without_validation_a_bad_parameter_gives_nan(build):
    law = build(torch.stack([EYE + 1, EYE * math.nan]), validate_args=False)
    x = law.sample((3,))
    assert x[:, 0].isfinite().all() and x[:, 1].isnan().all() and law.entropy().isnan().tolist() == [False, True]


def test_what_cannot_be_differentiated_raises():
    kappa = torch.tensor(2.0, requires_grad=True)

    def derivative(value, order):
        for _ in range(order):
            (value,) = torch.autograd.grad(value, kappa, create_graph=True)
        return value

    for law in (VonMisesFisher(NORTH, kappa), Bingham(kappa * NORTH.diag())):
        for value, order in [(law.log_prob(NORTH), 3), (law.entropy(), 2)]:
            with pytest.raises(ValueError, match="too high an order"):
                derivative(value, order)
    for law in (VonMisesFisher(NORTH, kappa), IsotropicGaussian(EYE, kappa), MatrixFisher(kappa * EYE)):
        with pytest.raises(ValueError, match="too high an order"):
            derivative(law.rsample().sum(), 2)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda k: VonMisesFisher(NORTH, k).rsample(), (kappa,), (kappa,))
    with pytest.raises(NotImplementedError, match=r"up to Sphere\(4\)"):
        Bingham(torch.eye(5)).rsample()
    with pytest.raises(ValueError, match="curvature"):
        Uniform(gw.from_geoopt(geoopt.SphereProjection(learnable=True), (2,))).entropy().backward()


@families
def test_gradients_for_each_example_by_vmap(build):
    parameters = devices.randn(2, 3, 3).requires_grad_()
    x = build(parameters).sample()
    each = torch.vmap(torch.func.grad(lambda p, y: build(p, validate_args=False).log_prob(y)))(parameters, x)
    assert torch.allclose(each, torch.autograd.grad(build(parameters).log_prob(x).sum(), parameters)[0], atol=1e-5)


@families
def test_nothing_reads_from_the_device(build):
    """A tensor on ``meta`` has no values to read."""
    parameter = torch.empty(5000, 3, 3, device="meta", requires_grad=True)
    law = build(parameter)
    (law.log_prob(draw(law, (2,))).sum() + law.entropy().sum()).backward()
    assert parameter.grad.shape == parameter.shape


def loss(build, parameter):
    law = build(parameter)
    x = draw(law, (2,))
    return x, (law.log_prob(x) + kl_divergence(law, Uniform(law.manifold, device=x.device))).sum()


def seeded_gradient(function, build, parameter):
    torch.manual_seed(0)
    x, value = function(build, parameter)
    return x, value, torch.autograd.grad(value, parameter)[0]


@families
def test_autocast_changes_nothing(build):
    parameter = devices.randn(4, 3, 3).requires_grad_()
    plain = seeded_gradient(loss, build, parameter)
    with torch.autocast(parameter.device.type, torch.bfloat16):
        mixed = seeded_gradient(loss, build, parameter)
        half = build(parameter.bfloat16())
        assert half.sample().dtype == torch.float32 and half.log_prob(half.sample()).isfinite().all()
    assert all(map(torch.equal, plain, mixed))


@pytest.mark.parametrize(
    ("family", "backend"),
    [("von Mises-Fisher", "aot_eager"), ("matrix Fisher", "aot_eager"), ("isotropic Gaussian", "eager")],
)
def test_a_step_compiles_to_one_graph(family, backend):
    parameter = devices.randn(4, 3, 3).requires_grad_()
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    results = [seeded_gradient(function, FAMILIES[family], parameter) for function in (loss, compiled)]
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(*results, strict=True))
