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
