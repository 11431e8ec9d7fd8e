import dataclasses
import subprocess
import sys

import devices
import matplotlib
import numpy
import pytest
import torch
from matplotlib import pyplot

import torchgeowalk as gw

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")


@pytest.fixture(scope="module")
def draws():
    return gw.sample(gw.Sphere(3), lambda x: 20 * x[:, 1], seed=0)


def scattered(collection):
    return numpy.stack(collection._offsets3d, -1)


def test_sphere_shows_the_draws_and_faces_them(draws):
    ax = gw.plot.sphere(draws, most=500)
    dots = ax.collections[-1]
    x = scattered(dots)
    assert x.shape == (500, 3) and numpy.isin(x[:, 0], devices.host(draws.points[..., 0])).all()
    assert numpy.allclose(dots.get_array(), 20 * x[:, 1], atol=1e-4)
    assert abs(ax.azim - 90) < 5 and abs(ax.elev) < 5


def test_sphere_takes_axes_points_and_style():
    ax = pyplot.figure().add_subplot(projection="3d")
    assert gw.plot.sphere(torch.eye(3, requires_grad=True), ax, color="red", s=50) is ax
    assert numpy.array_equal(scattered(ax.collections[-1]), numpy.eye(3))


def test_rotations_show_where_each_axis_goes():
    turn = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    images = [scattered(dots)[0].tolist() for dots in gw.plot.rotations(turn).collections[-3:]]
    assert images == [[0, 1, 0], [-1, 0, 0], [0, 0, 1]]


def test_traces_follow_walkers(draws):
    ax = gw.plot.traces(draws, most=3)
    assert len(ax.lines) == 3 and numpy.array_equal(ax.lines[-1].get_ydata(), devices.host(draws.log_prob[-1]))
    assert ax.lines[0].get_xdata()[1] == draws.thin
    heights = gw.plot.traces(draws, f=lambda x: x[:, 2]).lines[0].get_ydata()
    assert numpy.array_equal(heights, devices.host(draws.points[0, :, 2]))


@pytest.mark.parametrize("manifold", [gw.Unitary(2), gw.Grassmann(4, 2)], ids=str)
def test_traces_of_a_uniform_law_vary(manifold):
    assert numpy.ptp(gw.plot.traces(gw.sample(manifold, seed=0)).lines[0].get_ydata()) > 0


def test_one_problem_of_a_batch_must_be_picked(draws):
    both = dataclasses.replace(
        draws, points=torch.stack([draws.points, -draws.points]), log_prob=draws.log_prob.expand(2, -1, -1)
    )
    assert abs(gw.plot.sphere(both, problem=1).azim + 90) < 5
    for problem in (None, 2):
        with pytest.raises(ValueError, match="2 problems"):
            gw.plot.traces(both, problem=problem)


@pytest.mark.parametrize("schedule", [None, gw.schedules.GoyalShetty(0.1, 0.1)], ids=["adaptive", "fixed"])
def test_history_ends_at_the_result(schedule):
    best = gw.anneal(gw.Sphere(3), lambda x: -x[:, 2], schedule=schedule, seed=0)
    ax = gw.plot.history(best)
    assert ax.lines[0].get_xydata()[-1].tolist() == [best.evaluations, best.value]
    if schedule:
        assert ax.figure.axes[1].lines[0].get_ydata()[-1] == pytest.approx(schedule.final(2))


def test_bad_input(draws):
    for mistake, error, message in [
        (lambda: gw.plot.sphere(torch.eye(4)), ValueError, "gw.plot.traces"),
        (lambda: gw.plot.sphere(torch.ones(5, 3)), ValueError, "unit vectors"),
        (lambda: gw.plot.sphere(draws, pyplot.figure().add_subplot()), ValueError, "3d"),
        (lambda: gw.plot.rotations(draws), ValueError, "SO\\(3\\)"),
        (lambda: gw.plot.rotations(torch.ones(3, 3)), ValueError, "orthogonal"),
        (lambda: gw.plot.traces(draws.points), TypeError, "gw.sample"),
        (lambda: gw.plot.history(draws), TypeError, "gw.anneal"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_matplotlib_is_optional():
    code = "import sys; sys.modules['matplotlib'] = None; import torchgeowalk as gw; gw.plot.sphere([0, 0, 1])"
    assert "torchgeowalk[plot]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
