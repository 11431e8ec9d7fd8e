import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchgeowalk as gw
from torchgeowalk.randomness import Randomness

S3 = gw.Sphere(4)
POLE = [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gw.Ball(S3, POLE, 0), "radius"),
        (lambda: gw.Ball(S3, POLE, -1), "radius"),
        (lambda: gw.Ball(S3, POLE, math.nan), "radius"),
        (lambda: gw.Ball(S3, [0, 0, 1], 1), "center"),
        (lambda: gw.Ball(S3, [0, 0, 0, 2], 1), "not on"),
        (lambda: gw.Ball(gw.Stiefel(4, 2), torch.eye(4, 2), 1), "Sublevel"),
        (lambda: gw.Polytope(S3, torch.eye(3)), "4 columns"),
        (lambda: gw.Polytope(S3, torch.eye(4), [1, 2]), "b must"),
        (lambda: gw.Polytope(S3, [[math.inf, 0, 0, 0]]), "finite"),
        (lambda: gw.Region(S3, 3), "contains"),
        (lambda: gw.Region("sphere", bool), "manifold"),
        (lambda: gw.Region(S3, lambda x: x[:, 0]).contains(torch.eye(4)), "Sublevel"),
        (lambda: gw.Sublevel(S3, lambda x: x[:, 0] > 0).contains(torch.eye(4)), "Region"),
        (lambda: gw.Ball(S3, POLE, 1) & gw.Ball(gw.Euclidean(4), POLE, 1), "intersected"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_an_intersection_of_every_kind():
    region = gw.Ball(S3, POLE, 2) & gw.Polytope(S3, [[-1, 0, 0, 0]]) & gw.Sublevel(S3, lambda x: x[:, 1], 0.5)
    region &= gw.Region(S3, lambda x: x[:, 2] > 0)
    x = S3.random(1000, 4, seed=0)
    expected = (x[:, 3] >= math.cos(2)) & (x[:, 0] >= 0) & (x[:, 1] <= 0.5) & (x[:, 2] > 0)
    assert torch.equal(region.contains(x), expected) and expected.any()


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.floats(0.01, 3), st.floats(-0.3, 0.3), st.sampled_from([S3, gw.Euclidean(4)]))
def test_chords_end_on_the_boundary(radius, offset, manifold):
    random = Randomness(0, torch.float64, torch.get_default_device())
    regions = [gw.Ball(manifold, POLE, radius)] + [gw.Polytope(S3, [[0, 0, 1, -1], [1, 0, 0, -1]], offset)] * (
        manifold is S3
    )
    for region in regions:
        x = manifold.walk(torch.tensor(POLE).double().expand(200, 4), random.normal(200, 4) * radius / 4)[0]
        x = x[region.contains(x)]
        v = manifold.gaussian(x, random.normal(len(x), 4))
        for time in region.chord(x, v):
            ends = time.isfinite()
            level = region.levels(manifold.expmap(x[ends], time[ends, None] * v[ends])).amax(-1)
            assert (level.abs() < 1e-7).all()
            assert region.contains(manifold.expmap(x, 0.9 * time.clamp(-9, 9)[:, None] * v)).all()


PI = math.pi
BOX = [[1, 0], [-1, 0], [0, 1], [0, -1]]
DIAMOND = [[1, 1], [-1, -1], [1, -1], [-1, 1]]
ON_A_TORUS = {
    "a box across both seams": (BOX, [4, -2.5, -3, 5], 1.5 * 2),
    "several turns away": (BOX, [20, -19, 1, 1], 2),
    "more than a turn": (BOX, [7, 0, 1, 0], 2 * PI),
    "one angle free": (BOX[:2], [4, -2.5], 1.5 * 2 * PI),
    "scaled and repeated rows": ([[2, 0], [-3, 0], [1, 0]], [8, -7.5, 9], 1.5 * 2 * PI),
    "a triangle on the corner": ([[-1, 0], [0, -1], [1, 1]], [-2, -2, 7], 4.5),
    "a diamond on the seam": (DIAMOND, [PI + 1, 1 - PI, PI + 1, 1 - PI], 2),
    "a range of the difference": (DIAMOND[2:], [1, 1], 2 * 2 * PI),
    "a slanted strip": ([*BOX[:2], [-0.7, 1], [0.7, -1]], [5, -2, 1.5, 0], 3 * 1.5),
    "as stored: one bound": (BOX[:1], [1], (PI + 1) * 2 * PI),
    "as stored: an order": (DIAMOND[2:3], [0], 2 * PI**2),
    "as stored: with the stored bounds": (BOX + DIAMOND[2:], [3.1416] * 4 + [1, 1], 4 * PI - 1),
}


@pytest.mark.parametrize("name", ON_A_TORUS)
def test_a_polytope_of_angles_keeps_all_its_area(name):
    a, b, area = ON_A_TORUS[name]
    ticks = (torch.arange(500) + 0.5) * (2 * PI / 500) - PI
    grid = torch.cartesian_prod(ticks, ticks + 1e-3)
    circle, chart = gw.Torus(1), gw.Chart(lambda x: torch.diag_embed(1 + 0 * x), 2, periods=2 * PI)
    for space in (gw.Torus(2), gw.Power(circle, 2), gw.Product(circle, circle), chart):
        inside = gw.Polytope(space, a, b).prepared(grid.dtype, grid.device, None).contains(space.unflatten(grid))
        assert inside.float().mean().item() * 4 * PI**2 == pytest.approx(area, rel=0.01)


def test_an_angle_that_follows_a_length_winds_around():
    space = gw.Product(gw.Euclidean(1), gw.Torus(1))
    helix = gw.Polytope(space, [*BOX[:2], *DIAMOND[2:]], [20, 0, 0.5, 0.5])
    t = torch.linspace(0.1, 19.9, 50)[:, None]
    assert helix.contains(space.projx(torch.cat([t, t + 0.4], -1))).all()
    assert not helix.contains(space.projx(torch.cat([t, t + 0.6], -1))).any()


def test_the_volume_of_an_arc_across_the_seam():
    size = gw.log_volume(gw.Polytope(gw.Torus(1), [[1], [-1]], [4, -2.5]), seed=0)
    assert abs(size.value - math.log(1.5)) < 4 * size.stderr + 1e-6


@pytest.mark.parametrize(("a", "b", "message"), [(DIAMOND, 4, "overlaps itself"), (BOX[:1], 4, "both ends")])
def test_an_ambiguous_polytope_of_angles_is_refused(a, b, message):
    with pytest.raises(ValueError, match=message):
        gw.Polytope(gw.Torus(2), a, b)
