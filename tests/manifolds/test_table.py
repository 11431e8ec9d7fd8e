"""What must hold on every manifold."""

import copy
import pickle

import pytest
import torch
from manifolds.table import ADAPTED, INTEGRATED, NATIVE, TABLE, both_dtypes, build

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.manifold import some_points


def points(manifold, n=6, dtype=torch.float64):
    random = Randomness(1, dtype, torch.get_default_device())
    return some_points(manifold, random, n), random


@both_dtypes
@pytest.mark.parametrize("name", TABLE)
def test_geometry(name, dtype):
    tolerance = 1e-9 if dtype == torch.float64 else None
    gw.testing.check_manifold(build(name), dtype=dtype, steps=20, tolerance=tolerance)


@pytest.mark.parametrize("name", ["sphere", "SO(3)", "SO(4)", "Stiefel(5, 2)", "Grassmann(4, 2)", "SU(3)", "CP2"])
def test_a_step_removes_rounding_error(name):
    """So drift cannot build up, however long the walk."""
    manifold = build(name)
    x, random = points(manifold)
    y = x + 1e-6 * manifold.unflatten(random.normal(6, manifold.size))
    z = 0.3 * random.normal(6, manifold.noise_size)
    for end in (manifold.walk(y, z)[0], manifold.flow(y, manifold.gaussian(y, z))[0]):
        torch.testing.assert_close(end, manifold.projx(end), atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", [name for name in NATIVE | ADAPTED if build(name).has_distance and name != "subclass"])
def test_distance_resolves_a_millionth_in_float32(name):
    manifold = build(name)
    x, random = points(manifold, 32, torch.float32)
    z = random.normal(32, manifold.noise_size)
    z = z * (1e-6 / manifold.norm(x, manifold.gaussian(x, z)))[:, None]
    wide = manifold.projx(manifold.cast(x, torch.float64, x.device))
    y = manifold.cast(manifold.walk(wide, z.double())[0], torch.float32, x.device)
    assert manifold.dist(x, x).max() < 1e-7
    assert (manifold.dist(x, y) - 1e-6).abs().median() < 1e-7


@pytest.mark.parametrize("name", [name for name in NATIVE | ADAPTED if name not in ("subclass", "geoopt product")])
def test_logmap_inverts_expmap(name):
    manifold = build(name)
    x, random = points(manifold)
    v = 0.2 * manifold.gaussian(x, random.normal(6, manifold.noise_size))
    if manifold.has_distance:
        torch.testing.assert_close(manifold.logmap(x, manifold.expmap(x, v)), v)
        torch.testing.assert_close(manifold.logmap(x, x), 0 * v)
    else:
        with pytest.raises(NotImplementedError):
            manifold.dist(x, x)


def hot_path(manifold, parametrization, x, z, q, c):
    v = manifold.gaussian(x, z)
    results = [*manifold.flow(x, v), *manifold.walk(x, z), manifold.components(x, v), manifold.features(x)]
    facts = [manifold.compact, manifold.log_volume, manifold.injectivity_radius, manifold.longest_step]
    results += [manifold.retract(x, z), *[fact for fact in facts if fact is not None], *(manifold.curvature or ())]
    if parametrization is not None:
        moved = parametrization.move(q, c)
        results += [
            *parametrization.lower(moved),
            parametrization.offset(q, moved),
            parametrization.log_jacobian(c),
            parametrization.components(q, moved),
        ]
        results += [parametrization.center(q), parametrization.glide(q, c)]
    return results


def hot_arguments(manifold, device=None):
    x = points(manifold, dtype=torch.float32)[0].to(device or torch.get_default_device())
    random, parametrization = Randomness(2, torch.float32, x.device), manifold.parametrization()
    lifted = (
        (parametrization.lift(x, random), 0.2 * random.normal(6, parametrization.dim))
        if parametrization
        else (None, None)
    )
    return manifold, parametrization, x, 0.2 * random.normal(6, manifold.noise_size), *lifted


@pytest.mark.parametrize("name", TABLE)
def test_no_host_reads_or_stray_tensors(name):
    results = hot_path(*hot_arguments(build(name), "meta"))
    assert all(result.is_meta for result in results if isinstance(result, torch.Tensor))


def assert_traceable(manifold):
    torch.compiler.reset()
    arguments = hot_arguments(manifold)
    compiled = torch.compile(hot_path, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), hot_path(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["pose", "Stiefel(5, 2)", "SU(2)", "Poincare", "power of SPD", "ring chart"])
def test_traceable_in_one_graph(name):
    with torch.device(torch.get_default_device()):  # as under set_default_device, which some methods do not survive
        assert_traceable(build(name).current())


@pytest.mark.parametrize("name", TABLE)
def test_copies_and_pickles(name):
    manifold = build(name)
    x, random = points(manifold)
    z = 0.1 * random.normal(6, manifold.noise_size)
    for twin in (copy.deepcopy(manifold), pickle.loads(pickle.dumps(manifold))):
        assert repr(twin) == repr(manifold)
        assert torch.equal(twin.walk(x, z)[0], manifold.walk(x, z)[0])


@pytest.mark.parametrize("name", TABLE)
def test_random_and_origin(name):
    manifold, state = build(name), torch.get_rng_state()
    x = manifold.random(2, 3, *manifold.shape, seed=0, dtype=torch.float64)
    assert x.shape == (2, 3, *manifold.shape)
    assert manifold.check_point_on_manifold(x) and manifold.check_point_on_manifold(manifold.origin())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", TABLE)
def test_parameter_under_geoopts_adam(name):
    manifold = build(name)
    x, random = points(manifold, 1)
    goal = manifold.features(manifold.walk(x, 0.15 * random.normal(1, manifold.noise_size))[0])
    parameter = geoopt.ManifoldParameter(x.clone(), manifold=manifold)
    optimizer = geoopt.optim.RiemannianAdam([parameter], lr=0.02, betas=(0.5, 0.99), stabilize=10)
    losses = []
    for _ in range(30 if name in INTEGRATED else 60):
        optimizer.zero_grad()
        loss = ((manifold.features(parameter) - goal) ** 2).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.1 * losses[0]
    assert manifold.check_point_on_manifold(parameter.detach())


@pytest.mark.parametrize("name", ["sphere", "SO(3)", "Stiefel(5, 2)", "U(2)", "hyperbolic", "SPD", "pose", "linkage"])
def test_accept_rounds_typed_points_and_refuses_others(name):
    manifold = build(name)
    x = points(manifold)[0]
    typed = manifold.unflatten(manifold.flatten(x).round(decimals=4))
    assert manifold.check_point_on_manifold(manifold.accept("init", typed), atol=1e-12, rtol=1e-12)
    typed[4] *= -1.5
    with pytest.raises(ValueError, match=r"init\[4\]"):
        manifold.accept("init", typed)


@pytest.mark.parametrize("name", TABLE)
def test_interpolate(name):
    manifold = build(name)
    x, random = points(manifold)
    y = manifold.walk(x, 0.3 * random.normal(6, manifold.noise_size))[0]
    y = manifold.regauge(y, random.normal(6, manifold.uniform_size))
    path = manifold.interpolate(x, y, torch.tensor([[0], [0.25], [1]], dtype=torch.float64, device=x.device))
    if path is None:
        assert name in ("ring surface", "linkage", "subclass")
        return
    torch.testing.assert_close(path, manifold.projx(path))
    torch.testing.assert_close(manifold.features(path[::2]), manifold.features(torch.stack([x, y])))
    if manifold.has_distance:
        torch.testing.assert_close(manifold.dist(x, path[1]), manifold.dist(x, y) / 4)


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("name", [name for name in TABLE if not build(name).is_complex])
def test_as_a_factor_of_geoopts_product(name, batch):
    manifold = build(name)
    product = geoopt.ProductManifold((geoopt.Euclidean(1), 2), (manifold, manifold.shape))
    own, random = points(manifold, 4)
    own = own if batch else own[0]
    x = product.pack_point(random.normal(*batch, 2), own)
    v = product.proju(x, 0.01 * random.normal(*x.shape))
    torch.testing.assert_close(product.projx(x), x)
    y, w = product.retr_transp(x, v, product.egrad2rgrad(x, v))
    assert product.check_point_on_manifold(y) and product.check_vector_on_tangent(y, w)
    assert product.inner(x, v).shape == batch and product.component_inner(x, v).shape == x.shape
    if manifold.has_distance:
        torch.testing.assert_close(product.dist(x, product.expmap(x, v)), product.norm(x, v))
    assert gw.from_geoopt(product, x.shape[-1]).dim == manifold.dim + 2
