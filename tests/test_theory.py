import math
import pickle

import devices
import pytest
import scipy.stats
import torch

import torchgeowalk as gw
from torchgeowalk import theory

S2, POLE = gw.Sphere(3), [0.0, 0.0, 1.0]
CAP = gw.Ball(S2, POLE, 1.0)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def depth(x):
    return -x[:, -1]


def origin(manifold, dtype=torch.float64):
    return manifold.base_point(dtype, torch.get_default_device())


# R


def rotation_tensor(n):
    """<[a, b], [c, d]> / 4 over an orthonormal basis of so(n), for the metric tr(AᵀB)/2."""
    rows, columns = torch.triu_indices(n, n, 1)
    basis = torch.zeros(len(rows), n, n, dtype=torch.float64)
    basis[range(len(rows)), rows, columns] = 1
    basis = basis - basis.mT
    brackets = basis[:, None] @ basis[None] - basis[None] @ basis[:, None]
    return torch.einsum("abij,cdij->abcd", brackets, brackets) / 8


def projective_tensor(m):
    """Of CPᵐ, with holomorphic curvature 4."""
    g = torch.eye(2 * m, dtype=torch.float64)
    j = torch.kron(g[:m, :m].contiguous(), g.new_tensor([[0, 1], [-1, 0]]))
    wedges = [torch.einsum("ac,bd->abcd", k, k) - torch.einsum("ad,bc->abcd", k, k) for k in (g, j)]
    return wedges[0] + wedges[1] + 2 * torch.einsum("ab,cd->abcd", j, j)


@pytest.mark.parametrize(
    ("manifold", "norm", "sharp"),
    [
        (gw.Sphere(11), math.sqrt(180), True),
        (gw.Torus(4), 0.0, True),
        (gw.SpecialOrthogonal(3), rotation_tensor(3).norm(), True),
        (gw.ComplexProjective(2), projective_tensor(1).norm(), True),
        (gw.SpecialOrthogonal(4), rotation_tensor(4).norm(), False),
        (gw.SpecialOrthogonal(6), rotation_tensor(6).norm(), False),
        (gw.ComplexProjective(3), projective_tensor(2).norm(), False),
        (gw.ComplexProjective(6), projective_tensor(5).norm(), False),
        (gw.Power(S2, 2), math.sqrt(8), False),
    ],
    ids=str,
)
def test_curvature_norm_bounds_the_true_tensor(manifold, norm, sharp):
    bound = theory.curvature_norm(manifold)
    assert bound == pytest.approx(float(norm)) if sharp else bound >= norm


@pytest.mark.parametrize("tensor", [rotation_tensor(4), projective_tensor(3)])
def test_the_identity_behind_the_curvature_norm(tensor):
    u = devices.randn(40_000, len(tensor), dtype=torch.float64)
    squares = torch.einsum("abcd,nbc->nad", tensor, u[:, :, None] * u[:, None]).square().sum((1, 2))
    exact = torch.einsum("abbd->ad", tensor).square().sum() + 1.5 * tensor.square().sum()
    assert abs(squares.mean() - exact) < 4 * squares.std() / math.sqrt(len(u))


# The formulas


def test_geometry_finds_radii():
    orthant = theory.geometry(gw.Polytope(gw.Sphere(9), -torch.eye(9)))
    assert (orthant.inner_radius, orthant.diameter) == pytest.approx((math.asin(1 / 3), math.pi))
    lune = gw.Polytope(S2, [[0, -1, 0]]) & gw.Polytope(S2, [[-math.sin(0.2), math.cos(0.2), 0], [0, 0, 0]])
    assert theory.geometry(lune).inner_radius == pytest.approx(0.1)
    assert theory.geometry(CAP, diameter=3) == theory.Geometry(2, 2.0, 1.0, 3.0)


def test_each_limit_on_the_step_can_bind():
    assert float(theory.safe_step(theory.Geometry(16, 1, 2, 4), s=0.25)) == pytest.approx(0.25 * 2 / 256)
    assert float(theory.safe_step(theory.Geometry(16, 1e4, 2, 4), s=0.25)) == pytest.approx(1 / 2000)


def test_orders_follow_the_statements_and_say_that_they_are_orders():
    geometry, start = theory.Geometry(4, 2, 0.5, 3), {"epsilon": 0.1, "warmness": 5}
    uniform = 25 * 9 * 64 * 3 / (0.25 * 0.01) * math.log(50)
    calls = 9 * 4**7.5 * 3 * 49 / (0.25 * 0.01 * 0.2**6) * math.log(20 * math.log(21 * 250)) * math.log(4200) ** 5
    for bound, value in [
        (theory.mixing_time(geometry, **start), uniform),
        (theory.gibbs_mixing_time(geometry, lipschitz=3, temperature=0.5, **start), 36 * uniform),
        (theory.gibbs_mixing_time(geometry, lipschitz=3, temperature=1e9, **start), uniform),
        (theory.mixing_time_from_conductance(geometry, step=0.01, conductance=0.54, **start), 144e4 * math.log(50)),
        (theory.annealing_calls(geometry, lipschitz=7, epsilon=0.1, failure_probability=0.2), calls),
    ]:
        assert bound.value == pytest.approx(value)
        assert bound.order_only and "order only" in repr(bound)
    assert not theory.safe_step(geometry).order_only


def test_a_bound_serves_as_a_number_and_survives_saving():
    step = theory.safe_step(theory.geometry(CAP))
    assert gw.kernels.GeodesicWalk(step).length == step.value
    assert repr(pickle.loads(pickle.dumps(step))) == repr(step)


def test_schedule_length_is_that_of_a_run():
    options = {"epsilon": 0.1, "failure_probability": 0.1, "start": 2.0}
    best = gw.anneal(CAP, depth, schedule=gw.schedules.GoyalShetty(**options), seed=0)
    length = theory.schedule_length(theory.geometry(CAP), lipschitz=1, **options).value
    assert length == len(best.history.temperature[best.history.temperature.isfinite()].unique())
    assert length - 1 <= math.ceil(math.sqrt(2) * math.log(2.0 * 3 / 0.01))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda g: theory.geometry(gw.Ball(gw.Hyperbolic(3), [1, 0, 0], 1)), ValueError, "non-negative"),
        (lambda g: theory.geometry(gw.Ball(S2, POLE, 2)), ValueError, "strongly convex"),
        (lambda g: theory.geometry(S2), ValueError, "inner_radius"),
        (lambda g: theory.geometry(gw.Polytope(S2, [[1, 0, 0], [-1, 0, 0]])), ValueError, "no interior"),
        (lambda g: theory.geometry(CAP, inner_radius=2, diameter=1), ValueError, "swapped"),
        (lambda g: theory.curvature_norm(gw.LevelSet(lambda x: x[..., 0], 3)), ValueError, "not known"),
        (lambda g: theory.safe_step(CAP), TypeError, "gw.theory.geometry"),
        (lambda g: theory.safe_step(g, s=0.6), ValueError, "at most 0.5"),
        (lambda g: theory.mixing_time(g, epsilon=0.1, warmness=0.5), ValueError, "at least 1"),
        (lambda g: theory.mixing_time(g, epsilon=2, warmness=2), ValueError, "epsilon"),
        (
            lambda g: theory.mixing_time_from_conductance(g, step=1, conductance=0.5, epsilon=0.1, warmness=2),
            ValueError,
            "step of at most",
        ),
        (
            lambda g: theory.mixing_time_from_conductance(g, step=0.01, conductance=0.01, epsilon=0.1, warmness=2),
            ValueError,
            "above 0.04",
        ),
        (lambda g: theory.local_conductance(CAP, [1, 0, 0], 0.1), ValueError, "outside"),
        (lambda g: theory.applicability(CAP, lambda x: x), ValueError, "pointwise"),
        (lambda g: theory.equilibrium_gap(CAP, depth, 0, convex=True), ValueError, "temperature"),
    ],
)
def test_bad_input(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(theory.geometry(CAP))


# The hypotheses


@DTYPES
@pytest.mark.parametrize(
    ("manifold", "radius"),
    [
        (S2, 1e-3),
        (gw.Sphere(50), 1.5),
        (gw.SpecialOrthogonal(4), 1.5),
        (gw.Grassmann(5, 2), 0.7),
        (gw.ComplexProjective(3), 0.7),
        (gw.Torus(3), 1.5),
        (gw.Product(S2, gw.Euclidean(2)), 1.0),
    ],
    ids=str,
)
def test_convex_problems_are_not_refuted(manifold, radius, dtype):
    center = origin(manifold, dtype)
    ball = gw.Ball(manifold, center, radius)

    def distance(x):
        assert ball.contains(x).all()
        return manifold.dist(center, x)

    assert theory.applicability(ball, seed=0).region.status == "holds"
    found = theory.applicability(gw.Region(manifold, ball.contains), distance, init=center, seed=0)
    assert found.applies and found.curvature.status == "holds"
    assert found.region.status == found.objective.status == "not refuted"


@DTYPES
def test_rounding_is_not_mistaken_for_concavity(dtype):
    space = gw.Hyperbolic(4)
    for where, f in [
        (gw.Euclidean(3), lambda x: x.sum(-1)),
        (gw.Euclidean(3), lambda x: x.float().sum(-1).to(x.dtype)),
        (CAP, lambda x: 1e6 + depth(x)),
        (CAP, lambda x: torch.ones(len(x), dtype=torch.int64)),
        (space, lambda x: space.dist(origin(space, dtype), x)),
    ]:
        assert theory.applicability(where, f, dtype=dtype, seed=0).objective.status == "not refuted"


def test_ill_conditioned_points_do_not_refute_a_linear_function():
    reports = [theory.applicability(gw.SPD(2), torch.logdet, seed=seed) for seed in range(4)]
    assert all(report.objective.status == "not refuted" for report in reports)


def assert_on_a_shortest_path(manifold, a, middle, b):
    assert float(manifold.dist(a, middle) + manifold.dist(middle, b)) == pytest.approx(float(manifold.dist(a, b)))


@pytest.mark.parametrize(
    "region",
    [
        gw.Ball(S2, POLE, 1.7),
        gw.Ball(gw.Sphere(51), torch.eye(51)[0], 1.7),
        gw.Region(S2, lambda x: x[:, 2].abs() > 0.9),
        gw.Polytope(S2, [[0, 0, 1]], 0.5) & gw.Ball(S2, POLE, 1.5),
        gw.Sublevel(gw.Euclidean(2), lambda x: (x.norm(dim=-1) - 1).abs(), 0.5),
    ],
    ids=str,
)
def test_a_region_is_refuted_by_a_path_that_leaves_it(region):
    found = theory.applicability(region, dtype=torch.float64, seed=0)
    assert found.region.status == "fails" and not found.applies and "do not all hold" in repr(found)
    points = found.region.counterexample.points
    assert region.contains(points).tolist() == [True, False, True]
    assert_on_a_shortest_path(region.manifold, *points)


def test_a_cap_just_larger_than_a_hemisphere_is_refuted_whatever_the_seed():
    assert all(theory.applicability(gw.Ball(S2, POLE, 1.7), seed=seed).region.status == "fails" for seed in range(20))


@pytest.mark.parametrize("space", [S2, gw.SpecialOrthogonal(3), gw.Sublevel(gw.Torus(2), lambda x: x[:, 0].abs(), 1)])
def test_a_region_is_refuted_by_a_second_geodesic(space):
    manifold = getattr(space, "manifold", space)
    points = theory.applicability(space, seed=0).region.counterexample.points
    assert manifold.dist(points[:-1], points[1:]).sum() > 1.01 * manifold.dist(points[0], points[-1])


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("f", [lambda x: x[:, 0], lambda x: depth(x) + 0.01 * (30 * x[:, 0]).cos()])
def test_an_objective_is_refuted_by_a_midpoint(f, scale):
    finding = theory.applicability(CAP, lambda x: scale * f(x), dtype=torch.float64, seed=0).objective
    points, values, _ = finding.counterexample
    assert finding.status == "fails" and CAP.contains(points).all()
    assert torch.allclose(values, scale * f(points), atol=0) and values[1] > (values[0] + values[2]) / 2
    assert_on_a_shortest_path(S2, *points)
    assert float(S2.dist(points[0], points[1])) == pytest.approx(float(S2.dist(points[1], points[2])))


def test_an_objective_with_no_value_is_refuted():
    finding = theory.applicability(CAP, lambda x: x[:, 0].log(), seed=0).objective
    assert finding.status == "fails" and finding.counterexample.points[0, 0] <= 0


@DTYPES
@pytest.mark.parametrize(
    ("manifold", "ricci"), [(gw.Hyperbolic(4), "fails"), (gw.SPD(2), "fails"), (gw.Stiefel(5, 2), "unknown")], ids=str
)
def test_negative_curvature_comes_with_its_plane(manifold, ricci, dtype):
    found = theory.applicability(manifold, dtype=dtype, seed=0)
    assert (found.curvature.status, found.ricci.status) == ("fails", ricci)
    (x,), _, (u, v) = found.curvature.counterexample
    if manifold.has_distance:  # Toponogov: with no negative curvature, a hinge opens no wider than in the plane
        assert manifold.dist(manifold.expmap(x, u), manifold.expmap(x, v)) > 1.01 * math.sqrt(2)
    else:  # Gauss's equation, with the second fundamental form -x sym(uᵀv)
        assert ((u.mT @ u) * (v.mT @ v)).sum() - ((u.mT @ v + v.mT @ u) / 2).square().sum() < -0.1


@pytest.mark.parametrize(("bend", "status"), [(0.0, "not refuted"), (1.0, "fails")])
def test_unknown_curvature_is_probed(bend, status):
    """The surface of revolution with profile 1 + bend z² is a flat cylinder, or has a negatively curved waist."""
    surface = gw.LevelSet(lambda x: x[..., :2].norm(dim=-1) - 1 - bend * x[..., 2] ** 2, 3)
    found = theory.applicability(
        gw.Sublevel(surface, lambda x: x[:, 2].abs(), 0.5), init=[1.0, 0, 0], probes=16, dtype=torch.float64, seed=0
    )
    assert (found.curvature.status, found.region.status, found.applies) == (status, "unknown", False)


def test_a_seed_reproduces_the_report_and_leaves_the_global_generator_alone():
    state = devices.rng_state()
    first, second = (theory.applicability(S2, depth, seed=3).objective.counterexample.points for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, devices.rng_state())


# Theorem 57


@pytest.mark.parametrize("kernel", [None, gw.kernels.GeodesicWalk()], ids=str)
def test_the_gap_is_bounded_at_equilibrium(kernel):
    gap = theory.equilibrium_gap(CAP, depth, 0.1, convex=True, kernel=kernel, seed=0)
    width = 1 - math.cos(1)  # the height is exponential, and cut off at the rim
    assert abs(gap.mean.value - (-1 + 0.1 - width / math.expm1(10 * width))) < 4 * gap.mean.stderr
    assert gap.bound.value == pytest.approx(0.3) and not gap.withheld and "equilibrium" in repr(gap)
    assert gap.floor(0.999) < gap.floor() < gap.mean.value - 0.3 < -1


class Drift(gw.kernels.GeodesicWalk):
    """Nothing is known of a user's kernel."""


@pytest.mark.parametrize(
    ("space", "objective", "options", "reason"),
    [
        (CAP, depth, {"convex": False}, "not declared"),
        (CAP, lambda x: x[:, 0], {}, "objective is not convex"),
        (gw.Ball(S2, POLE, 2.0), lambda x: 0 * x[:, 0], {}, "region is not convex"),
        (gw.Ball(gw.Hyperbolic(3), [1, 0, 0], 1.0), lambda x: x[:, 0], {}, "Ricci"),
        (CAP, depth, {"kernel": Drift()}, "reversible"),
    ],
)
def test_each_condition_alone_withholds_the_bound(space, objective, options, reason):
    gap = theory.equilibrium_gap(space, objective, 0.1, seed=0, **{"convex": True, **options})
    assert gap.bound is None and len(gap.withheld) == 1
    with pytest.raises(ValueError, match=reason):
        gap.floor()


def test_a_run_that_has_not_converged_gives_no_bound():
    with pytest.warns(gw.ConvergenceWarning):
        gap = theory.equilibrium_gap(
            CAP, depth, 0.01, convex=True, kernel=gw.kernels.GeodesicWalk(1e-7), max_seconds=1, seed=0
        )
    assert gap.bound is None and "equilibrium" in gap.withheld[0]


# Local conductance


def test_local_conductance_at_the_centre_and_at_corners():
    ball = theory.local_conductance(gw.Ball(gw.Sphere(6), torch.eye(6)[0], 1), torch.eye(6)[0], 0.4, seed=0)
    assert ball.value.shape == () and abs(ball.value - scipy.stats.chi.cdf(1 / 0.4, 5)) < 4 * ball.stderr
    points = [[[0, 0, 1], [0, 0.6, 0.8], [0.48, 0.6, 0.64]]]
    octant = theory.local_conductance(gw.Polytope(S2, -torch.eye(3)), points, 0.01, trials=200_000, seed=0)
    assert octant.value.shape == (1, 3) and octant.stderr.max() < 0.002
    assert ((octant.value - torch.tensor([0.25, 0.5, 1])).abs() < 4 * octant.stderr).all()


def test_local_conductance_counts_the_filter():
    """From the mode of a standard Gaussian, a step of size s is accepted with chance (1 + s²)^(-n/2)."""
    found = theory.local_conductance(gw.Euclidean(4), [0.0] * 4, 1, lambda x: -x.square().sum(-1) / 2, seed=0)
    assert abs(found.value - 0.25) < 4 * found.stderr < 0.1
