"""Facts about single manifolds, against closed forms and other libraries."""

import math

import numpy
import pymanopt.manifolds as peer
import pytest
import scipy.stats
import torch
from manifolds.table import both_dtypes, build
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.defects import unit_vectors
from torchgeowalk.randomness import Randomness
from torchgeowalk.testing.manifold import some_points

PI = math.pi


def randomness(dtype=torch.float64):
    return Randomness(0, dtype, torch.get_default_device())


@pytest.mark.parametrize(
    ("manifold", "volume"),
    [
        (gw.Sphere(3), 4 * PI),
        (gw.SpecialOrthogonal(3), 8 * PI**2),
        (gw.SpecialOrthogonal(4), 16 * PI**4),
        (gw.Stiefel(3, 3), 2 * 8 * PI**2 * 2**1.5),
        (gw.Stiefel(3, 2), 8 * PI**2 * 2**0.5),
        (gw.Grassmann(3, 1), 2 * PI),
        (gw.Grassmann(4, 2), 2 * PI**2),
        (gw.SpecialUnitary(2), 2 * PI**2),
        (gw.SpecialUnitary(3), 3**0.5 * PI**5),
        (gw.Unitary(2), 2 * PI**3),
        (gw.ComplexProjective(2), PI),
        (gw.Product(gw.Torus(2), gw.Power(gw.Sphere(3), 2)), 64 * PI**4),
        (gw.from_geoopt(geoopt.Stereographic(4.0), 2), PI),
        (gw.Product(gw.Sphere(3), gw.Hyperbolic(3)), math.inf),
    ],
    ids=str,
)
def test_volume(manifold, volume):
    assert manifold.volume == pytest.approx(volume)


@pytest.mark.parametrize(
    "name", ["sphere", "SO(3)", "SO(4)", "O(3)", "Grassmann(4, 2)", "U(2)", "SU(2)", "SU(3)", "CP2", "SPD", "Poincare"]
)
def test_curvature_bounds(name):
    """Geodesics that leave at right angles are t√2 (1 - K t² / 12) apart."""
    manifold, random, t = build(name), randomness(), 0.01
    x = some_points(manifold, random, 500)
    u, v = (unit_vectors(manifold, x, random.normal(500, manifold.noise_size)) for _ in range(2))
    v = v - manifold.inner(x, u, v, keepdim=True) * u
    v = v / manifold.norm(x, v, keepdim=True)
    apart = manifold.dist(manifold.expmap(x, t * u), manifold.expmap(x, t * v))
    curvature = 12 * (1 - apart / (t * 2**0.5)) / t**2
    low, high = manifold.curvature
    assert low - 1e-3 <= curvature.min() and curvature.max() <= high + 1e-3
    assert curvature.max() - curvature.min() >= 0.5 * (high - low)


@pytest.mark.parametrize(
    ("ours", "theirs", "scale"),
    [
        (gw.Sphere(5), peer.Sphere(5), 1),
        (gw.Stiefel(6, 3), peer.Stiefel(6, 3), None),
        (gw.Grassmann(6, 2), peer.Grassmann(6, 2), 1),
        (gw.SpecialOrthogonal(3), peer.SpecialOrthogonalGroup(3), 0.5**0.5),
        (gw.SpecialOrthogonal(5), peer.SpecialOrthogonalGroup(5), 0.5**0.5),
        (gw.Unitary(3), peer.UnitaryGroup(3), 0.5**0.5),
        (gw.ComplexProjective(4), peer.ComplexGrassmann(4, 1), 1),
        (gw.SPD(3), peer.SymmetricPositiveDefinite(3), 1),
        (gw.from_geoopt(geoopt.Stereographic(-1.0), 3), peer.PoincareBall(3), 1),
    ],
    ids=str,
)
def test_agrees_with_pymanopt(ours, theirs, scale):
    random = randomness()
    x = some_points(ours, random, 1)[0]
    v = 1.2 * unit_vectors(ours, x, random.normal(ours.noise_size))
    y = ours.expmap(x, v)
    in_algebra = isinstance(ours, gw.SpecialOrthogonal | gw.Unitary)  # where pymanopt keeps a group's vectors

    def convert(value, tangent=False):
        value = x.mH @ value if tangent and in_algebra else value
        return (value[:, None] if isinstance(ours, gw.ComplexProjective) else value).cpu().numpy()

    end = torch.as_tensor(theirs.exp(convert(x), convert(v, True))).reshape(ours.shape)
    torch.testing.assert_close(ours.features(y), ours.features(end))
    if scale:
        assert ours.dist(x, y).item() == pytest.approx(scale * theirs.dist(convert(x), convert(y)))
        numpy.testing.assert_allclose(convert(ours.logmap(x, y), True), theirs.log(convert(x), convert(y)), atol=1e-7)


def test_hyperbolic_agrees_with_lorentz():
    ours, theirs, random = gw.Hyperbolic(4), geoopt.Lorentz().double(), randomness()
    x, y, u = some_points(ours, random, 5), some_points(ours, random, 5), random.normal(5, 4)
    v = ours.proju(x, u)
    for method, arguments in {
        "proju": (x, u),
        "egrad2rgrad": (x, u),
        "inner": (x, v, ours.logmap(x, y)),
        "expmap": (x, v),
        "logmap": (x, y),
        "dist": (x, y),
        "transp": (x, y, v),
    }.items():
        expected = getattr(theirs, method)(*[argument.clone() for argument in arguments])
        torch.testing.assert_close(getattr(ours, method)(*arguments), expected, msg=method)
    torch.testing.assert_close(ours.transp(x, x, v), v)


@pytest.mark.parametrize("manifold", [gw.Hyperbolic(4), gw.from_geoopt(geoopt.PoincareBall(), 3)], ids=str)
def test_hyperbolic_geometry_at_radius_nine_in_float32(manifold):
    """Coordinates of size e⁹ / 2 are 2.4e-4 apart there, so a few thousandths is all that float32 can give."""
    random = randomness(torch.float32)
    direction = random.normal(200, 3)
    x = manifold.assemble(9 * direction / linalg.norm(direction), direction)
    z = 0.5 * random.normal(200, 3)
    v, length = manifold.gaussian(x, z), z.norm(dim=-1)
    y, w, _ = manifold.flow(x, v)
    errors = {
        "radius": manifold.dist(x, manifold.base_point(x.dtype, x.device)) - 9,
        "isotropy": manifold.norm(x, v) - length,
        "proju": manifold.norm(x, manifold.proju(x, v) - v),
        "speed": manifold.norm(y, w) - length,
        "distance": manifold.dist(x, y) - length,
        "walk": manifold.dist(y, manifold.walk(x, z)[0]),
        "reversal": manifold.dist(x, manifold.flow(y, -w)[0]),
        "logmap": manifold.norm(x, manifold.logmap(x, y) - v),
        "transp": manifold.norm(y, manifold.transp(x, y, v) - w),
    }
    assert {name: float(error.abs().max()) for name, error in errors.items() if not error.abs().max() < 1e-2} == {}


@pytest.mark.parametrize("manifold", [gw.Hyperbolic(3), gw.SPD(3), gw.SPD(10)], ids=str)
def test_the_longest_flow_comes_back_in_float32(manifold):
    random = randomness(torch.float32)
    x = manifold.base_point(random.dtype, random.device).expand(200, *manifold.shape)
    y, w, _ = manifold.flow(x, manifold.gaussian(x, 100 * random.normal(200, manifold.dim)))
    assert manifold.dist(x, manifold.flow(y, -w)[0]).max() < 5e-3


@both_dtypes
def test_spd_gives_no_matrix_that_rounds_to_singular(dtype):
    manifold, random = gw.SPD(3), randomness(dtype)
    spread = torch.tensor([3.0] * 3 + [torch.finfo(dtype).eps ** -0.25] * 3)  # condition numbers near 1 / eps
    x = manifold.assemble(spread * random.normal(4000, 6), random.normal(4000, 9))
    kept = x[x.isfinite().all((-1, -2))]
    assert 400 < len(kept) < 4000 and (torch.linalg.cholesky_ex(kept.flip(-1, -2))[1] == 0).all()
    units = torch.tensor([1e-8, 1, 1e8], dtype=dtype).diag()
    assert manifold.walk(units, random.normal(6))[0].isfinite().all()


def test_charts_correction_is_its_jacobian():
    chart, random = build("graph chart"), randomness()
    for state in random.normal(4, 4):
        y, w, correction = chart.flow(*state.split(2))
        jacobian = torch.autograd.functional.jacobian(lambda s: torch.cat(chart.flow(*s.split(2))[:2]), state)
        liouville = chart.metric(y).logdet() - chart.metric(state[:2]).logdet()  # its density is det g
        torch.testing.assert_close(correction, jacobian.slogdet()[1] + liouville)


@both_dtypes
@pytest.mark.parametrize("name", ["ring chart", "ring surface"])
def test_correction_keeps_the_law_at_long_steps(name, dtype):
    manifold, random, n = build(name), randomness(dtype), 60000
    angles = gw.Torus(2).uniform(random.normal(n, 2))
    angles = angles[3 * random.uniform(n) < 2 + angles[:, 0].cos()]
    (tube, axial), n = angles.unbind(-1), len(angles)
    embedded = torch.stack([(2 + tube.cos()) * axial.cos(), (2 + tube.cos()) * axial.sin(), tube.sin()], -1)
    start = angles if name == "ring chart" else embedded

    def score(corrected):
        x = start
        for _ in range(8):
            v = manifold.gaussian(x, random.normal(n, manifold.noise_size))
            y, w, correction = manifold.flow(x, 1.2 * v)
            rise = 0.5 * (manifold.inner(y, w) / 1.2**2 - manifold.inner(x, v))
            x = torch.where((random.uniform(n).log() < correction - rise)[:, None] | (not corrected), y, x)
        cos = x[:, 0].cos() if name == "ring chart" else x[:, :2].norm(dim=-1) - 2
        assert (x != start).any(-1).float().mean() > 0.9
        return abs(cos.mean() - 0.25) / cos.std() * n**0.5

    assert score(True) < 4 < score(False)


def test_level_set_refuses_steps_that_do_not_come_back():
    surface, random = build("ring surface"), randomness()
    x = some_points(surface, random, 2000)
    y, w, correction = surface.flow(x, 2 * surface.gaussian(x, random.normal(2000, 3)))
    kept = correction == 0
    assert 0.1 < kept.float().mean() < 0.9 and torch.equal(x[~kept], y[~kept])
    torch.testing.assert_close(surface.flow(y, -w)[0][kept], x[kept])


@pytest.mark.parametrize("manifold", [gw.Sphere(3), gw.Stiefel(3, 2), gw.ComplexProjective(2), gw.Sphere(20)], ids=str)
def test_frame_parametrizations_energy_integrates_to_the_volume(manifold):
    parametrization, random = manifold.parametrization(), randomness()
    spread = parametrization.lift(manifold.uniform(random.normal(1000, manifold.size)), random).std()
    z = random.normal(40000, parametrization.size)
    log_proposal = -0.5 * (z * z).sum(-1) - parametrization.size * (spread * math.sqrt(2 * PI)).log()
    weights = (-parametrization.lower(spread * z)[1] - log_proposal).exp() / manifold.volume
    assert abs(weights.mean() - 1) <= 4 * weights.std() / 200 < 0.1


@pytest.mark.parametrize("name", ["SO(3)", "SO(4)", "SU(2)", "torus", "ring chart"])
def test_log_jacobian_rules_out_just_the_offsets_that_do_not_come_back(name):
    parametrization, random = build(name).parametrization(), randomness()
    q = parametrization.lift(some_points(parametrization.manifold, random, 200), random)
    c = random.normal(200, parametrization.dim) * 10 ** (6 * random.uniform(200, 1) - 1)
    back = torch.isclose(parametrization.offset(q, parametrization.move(q, c)), c).all(-1)
    assert torch.equal(parametrization.log_jacobian(c).isfinite(), back) and 0 < back.sum() < 200


def test_wide_frames_orthonormalize_by_qr():
    gw.testing.check_manifold(gw.Stiefel(10, 9), steps=10, draws=1000)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size] + [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)])
        return result


@pytest.mark.parametrize("manifold", [gw.Stiefel(2000, 5), gw.Grassmann(2000, 5)], ids=str)
def test_memory_is_linear_in_n(manifold):
    random, parametrization = randomness(), manifold.parametrization()
    with LargestTensor() as largest:
        z = random.normal(2, manifold.size)
        x = manifold.accept("x", manifold.uniform(z))
        y = manifold.flow(x, manifold.gaussian(manifold.walk(x, z)[0], z))[0]
        manifold.features(parametrization.lower(parametrization.lift(y, random))[0])
        if manifold.has_distance:
            manifold.dist(x, y), manifold.logmap(x, y)
    assert largest.size <= 2 * 2 * manifold.size


@both_dtypes
@pytest.mark.parametrize("bound", [1e-3, 1.0, 20.0])
def test_expm1(bound, dtype):
    a = randomness().normal(5, 4, 4)
    a = (a - a.mT) * (bound / torch.linalg.matrix_norm(a - a.mT, 2, keepdim=True))
    error = linalg.expm1(a.to(dtype), bound) - (torch.linalg.matrix_exp(a) - torch.eye(4))
    assert error.abs().max() < 10 * max(bound, 1) * torch.finfo(dtype).eps


def test_product_packs_as_geoopt_does():
    ours = gw.Product(gw.Stiefel(3, 2), gw.Euclidean(2))
    theirs = geoopt.ProductManifold((geoopt.Stiefel(), (3, 2)), (geoopt.Euclidean(1), 2))
    parts = torch.eye(3)[:, :2], torch.tensor([1.0, 2.0])
    assert torch.equal(ours.pack(*parts), theirs.pack_point(*parts))
    assert ours.pack(parts[0], torch.zeros(7, 2)).shape == (7, 8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: gw.Sphere(1), ValueError, "at least 2"),
        (lambda: gw.Sphere(2.5), TypeError, "whole number"),
        (lambda: gw.Stiefel(2, 3), ValueError, "less than p"),
        (lambda: gw.Grassmann(3, 3), ValueError, "exceed p"),
        (lambda: gw.Product(geoopt.Sphere()), TypeError, "from_geoopt"),
        (lambda: gw.Chart(torch.diag_embed, 2, periods=[1.0]), ValueError, "periods"),
        (lambda: gw.Chart(torch.exp, 2).metric(torch.zeros(3, 2)), ValueError, "2 x 2"),
        (lambda: gw.LevelSet(lambda x: x, 3), ValueError, "fewer"),
        (lambda: gw.LevelSet(lambda x: (x * x).sum(-1) + 1, 3).origin(), ValueError, "No point"),
        (lambda: gw.SPD(2).accept("init", torch.zeros(2, 2)), ValueError, "singular"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def distortion(manifold, x):
    error = x * (0.5 * torch.finfo(x.dtype).eps) * randomness(x.dtype).normal(*x.shape)
    return manifold.distortion(x, error).nan_to_num(1).clamp_max(1).mean()


def test_a_subclass_that_clips_far_from_its_start_is_distorted_there():
    ball = gw.from_geoopt(type("Mine", (geoopt.PoincareBall,), {})(), (3, 2))
    rays = torch.nn.functional.normalize(randomness(torch.float32).normal(200, 3, 2), dim=-1)
    assert distortion(ball, math.tanh(1) * rays) < 1e-3 and distortion(ball, math.tanh(3.1) * rays) > 0.1


@pytest.mark.parametrize(("freedom", "cut"), [(0.3, True), (3, False)])
def test_spd_is_distorted_where_its_limits_cut_a_law_off(freedom, cut):
    """Wishart laws by Bartlett's decomposition. The first has an eighth of its mass beyond the reach of float32."""
    spd, random = gw.SPD(2), randomness(torch.float32)
    last = torch.as_tensor(scipy.stats.chi.ppf((numpy.arange(1000) + 0.5) / 1000, freedom), dtype=torch.float32)
    root = torch.stack([random.normal(1000, 2).norm(dim=-1), 0 * last, random.normal(1000), last], -1).view(-1, 2, 2)
    x = spd.walk(root @ root.mT, torch.zeros(3))[0]
    x = x[x.isfinite().all((-1, -2))]
    assert (len(x) < 950) == cut and (distortion(spd, x) > 0.1 if cut else distortion(spd, x) < 0.01)
