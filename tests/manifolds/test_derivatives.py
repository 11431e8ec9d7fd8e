"""Logarithms on the cut locus, and derivatives where eigenvalues repeat, against finite differences."""

import math

import pytest
import torch
from manifolds.table import ADAPTED, INTEGRATED, NATIVE, both_dtypes, build, ring_metric

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds.defects import gap, point_gap, unit_vectors
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.manifold import some_points

DOUBLE = torch.float64
PI = math.pi
WITH_LOGARITHMS = [name for name in NATIVE | ADAPTED if build(name).has_distance and name != "subclass"]


def randomness(dtype=DOUBLE):
    return Randomness(0, dtype, torch.get_default_device())


def rotation(n, *angles):
    planes = [torch.tensor([[math.cos(t), -math.sin(t)], [math.sin(t), math.cos(t)]], dtype=DOUBLE) for t in angles]
    return torch.block_diag(*planes, torch.eye(n - 2 * len(angles), dtype=DOUBLE))


def phases(*angles):
    return torch.diag(torch.exp(1j * torch.tensor(angles, dtype=DOUBLE)))


def far_pairs(short):
    """Manifolds, and the origin and a point on its cut locus or ``short`` of it, and their distance."""
    t, eye = PI - short, torch.eye(6, dtype=DOUBLE)
    yield gw.Sphere(2), eye[0, :2], rotation(2, t)[0], t
    yield gw.Sphere(6), eye[0], rotation(6, t)[0], t
    yield gw.Stiefel(6, 1), eye[:, :1], rotation(6, t)[:, :1], t
    yield gw.ComplexProjective(6), eye[0] + 0j, 1j * rotation(6, t / 2)[0], t / 2
    yield gw.Grassmann(6, 2), eye[:, 0:3:2], rotation(6, t / 2, t / 2)[:, 0:3:2], t / 2**0.5
    yield gw.Grassmann(6, 2), eye[:, 0:3:2], rotation(6, t / 2, 0.3)[:, 0:3:2], math.hypot(t / 2, 0.3)
    for n, angles in [(2, [t]), (3, [t]), (4, [t]), (4, [t, t]), (5, [t, -t]), (6, [t, PI, 1]), (6, [t, t, t])]:
        yield gw.SpecialOrthogonal(n), eye[:n, :n], rotation(n, *angles), math.hypot(*angles)
    yield gw.Stiefel(4, 4), eye[:4, :4], rotation(4, t), t * 2**0.5
    for angles in [[t], [t, t], [t, -t, 0]]:
        yield gw.Unitary(len(angles)), phases(*angles) ** 0 * eye[: len(angles), : len(angles)], phases(*angles), None
    for angles in [[t, -t], [t, -t, 0], [2 * t / 3, 2 * t / 3, -4 * t / 3], [t, t, -t, -t]]:
        n = len(angles)
        yield gw.SpecialUnitary(n), eye[:n, :n] + 0j, phases(*angles), math.hypot(*angles) / 2**0.5


@both_dtypes
@pytest.mark.parametrize("short", [0, 1e-15, 1e-12, 3e-10, 1e-7, 1e-4, 0.1])
def test_logmap_reaches_the_cut_locus(short, dtype):
    random, tolerance = randomness(), 2e-5 if dtype == torch.float32 else 1e-8
    for manifold, x, y, distance in far_pairs(short):
        n = manifold.shape[0]
        group = gw.SpecialUnitary(n) if manifold.is_complex and n > 1 else gw.SpecialOrthogonal(max(n, 2))
        turn = manifold.cast(group.uniform(random.normal(20, group.size))[:, :n, :n], DOUBLE, x.device)
        turn = torch.cat([turn.sgn() if n == 1 else turn, torch.eye(n, dtype=turn.dtype)[None]])
        right = turn.mH if x.shape == (n, n) else None
        x, y = (manifold.cast(turn @ p if right is None else turn @ p @ right, dtype, x.device) for p in (x, y))
        v = manifold.logmap(x, y.requires_grad_())
        assert torch.autograd.grad(manifold.flatten(v).sum(), y)[0].isfinite().all(), manifold
        v, y = v.detach(), y.detach()
        assert point_gap(manifold, manifold.expmap(x, v), y) < tolerance, manifold
        assert gap(v, manifold.proju(x, v)) < tolerance, manifold
        assert gap(manifold.norm(x, v), manifold.dist(x, y)) < tolerance, manifold
        assert distance is None or gap(manifold.dist(x, y), distance) < tolerance, manifold


def test_antipodes_in_products_and_other_coordinates():
    x = torch.tensor([0.5, 0.0, 0.0, 0.6, 0.8, 0.5])
    y = torch.tensor([-2.0, 0.0, 0.0, -0.6, -0.8, 0.5 - PI])
    space = gw.Product(gw.from_geoopt(geoopt.SphereProjection(), 2), gw.Sphere(3), gw.Torus(1))
    torch.testing.assert_close(space.expmap(x, space.logmap(x, y)), y)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_no_logarithm_joins_the_components_of_the_orthogonal_group(n):
    x = torch.eye(n)
    assert gw.Stiefel(n, n).logmap(x, torch.cat([-x[:1], x[1:]])).isnan().all()


def assert_derivatives(function, orders=1, tolerance=1e-5):
    """Of a function of a number, at 0."""
    t, h = torch.zeros((), dtype=DOUBLE, requires_grad=True), 1e-4
    value = function(t)
    weights = randomness().normal(*value.shape)
    with torch.no_grad():
        low, middle, high = ((function(t + s) * weights).sum() for s in (-h, 0, h))
    result = (value * weights).sum() + t**3  # so that a linear function has a second derivative too
    for expected in [(high - low) / (2 * h), (high - 2 * middle + low) / h**2][:orders]:
        result = torch.autograd.grad(result, t, create_graph=True)[0]
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("length", [0.0, 0.7])
@pytest.mark.parametrize("name", WITH_LOGARITHMS)
def test_derivatives_of_logmap_and_dist(name, length):
    manifold, random = build(name), randomness()
    x = torch.cat([some_points(manifold, random, 2), manifold.base_point(DOUBLE, random.device)[None]])
    y = manifold.expmap(x, length * unit_vectors(manifold, x, random.normal(3, manifold.noise_size)))
    u, v = (manifold.gaussian(p, random.normal(3, manifold.noise_size)) for p in (x, y))

    def ends(t):
        return manifold.expmap(x, t * u), manifold.expmap(y, t * v)

    assert_derivatives(lambda t: manifold.flatten(manifold.logmap(*ends(t))), orders=2)
    assert_derivatives(lambda t: manifold.flatten(manifold.transp(*ends(t), u)))
    assert_derivatives(lambda t: manifold.dist(*ends(t)) ** 2)


@both_dtypes
@pytest.mark.parametrize("name", WITH_LOGARITHMS)
def test_at_one_point_logmap_has_the_identity_for_its_derivative(name, dtype):
    manifold, random = build(name), randomness(dtype)
    x = torch.cat([some_points(manifold, random, 8), manifold.base_point(dtype, random.device)[None]])
    y, weights = x.clone().requires_grad_(), random.normal(9, manifold.size)
    slope = torch.autograd.grad(manifold.flatten(manifold.logmap(x, y)), y, weights)[0]
    assert gap(manifold.components(x, slope), manifold.components(x, manifold.unflatten(weights))) < 1e-4
    assert torch.autograd.grad(manifold.dist(x, y).sum(), y)[0].isfinite().all()


@pytest.mark.parametrize(
    ("manifold", "make"),
    [
        (gw.SpecialOrthogonal(6), lambda: rotation(6, 1, 1)),
        (gw.Unitary(3), lambda: phases(2, 2, 2)),
        (gw.SpecialUnitary(4), lambda: phases(1, 1, -1, -1)),
        (gw.SPD(3), lambda: torch.tensor([2.0, 2.0, 1e-3], dtype=DOUBLE).diag()),
        (gw.Grassmann(6, 3), lambda: rotation(6, 1, 1, 0)[:, ::2]),
    ],
    ids=lambda value: str(value) if isinstance(value, gw.Manifold) else "",
)
def test_derivatives_at_repeated_eigenvalues(manifold, make):
    y = make()
    x = torch.eye(len(y), dtype=y.dtype)[:, :: len(y) // y.shape[1]]
    v = manifold.gaussian(y, randomness().normal(manifold.noise_size))
    assert_derivatives(lambda t: manifold.flatten(manifold.logmap(x, manifold.expmap(y, t * v))), orders=2)
    assert_derivatives(lambda t: manifold.dist(x, manifold.expmap(y, t * v)))


@pytest.mark.parametrize("off", [0.0, 0.1])
@pytest.mark.parametrize("name", NATIVE | INTEGRATED | ADAPTED)
def test_derivatives_of_projx(name, off):
    manifold, random = build(name), randomness()
    x = torch.cat([some_points(manifold, random, 2), manifold.base_point(DOUBLE, random.device)[None]])
    away, u = manifold.unflatten(0.3 * random.normal(2, 3, manifold.size))
    assert_derivatives(lambda t: manifold.flatten(manifold.projx(x + off * away + t * u)))


def test_forward_mode_is_not_lost():
    group, x = gw.SpecialOrthogonal(4), torch.eye(4)
    u = group.gaussian(x, torch.arange(6.0))
    torch.testing.assert_close(torch.func.jvp(lambda y: group.logmap(x, group.projx(y)), (x,), (u,))[1], u)


@pytest.mark.parametrize("name", INTEGRATED)
def test_derivatives_of_integrated_geodesics(name):
    manifold, random = build(name), randomness()
    x = some_points(manifold, random, 2)
    u, v = 0.05 * random.normal(2, 2, manifold.size)

    def end(t):
        start = manifold.projx(x + t * u)
        return manifold.expmap(start, manifold.proju(start, (1 + t) * v))

    assert_derivatives(end)


def test_derivatives_in_a_parameter_of_the_constraint_or_the_metric():
    def on_sphere(t):
        sphere = gw.LevelSet(lambda x: x.square().sum(-1) - (1 + t) ** 2, 3)
        return sphere.expmap(sphere.projx(2 * axes[0]), 0.2 * axes[1])

    axes = torch.eye(3, dtype=DOUBLE)
    assert_derivatives(on_sphere)
    assert_derivatives(lambda t: gw.Chart(lambda x: ring_metric(x * (1 + t)), 2).expmap(axes[0, :2], axes[1, :2] / 9))


@both_dtypes
@pytest.mark.parametrize("radius", [1e-4, 1e4])
def test_an_integrated_geodesic_in_any_units(radius, dtype):
    x, v = radius * torch.eye(3, dtype=dtype)[:2]
    y = gw.LevelSet(lambda x: x.square().sum(-1) - radius**2, 3).expmap(x, 1.5 * v)
    assert gap(y / radius, (x * math.cos(1.5) + v * math.sin(1.5)) / radius) < 3e-4
