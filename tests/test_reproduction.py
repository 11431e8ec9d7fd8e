"""The experiments of scripts/reproduce agree with closed forms."""

import math

import pytest

import reproduction

pytestmark = pytest.mark.cpu  # the script has no --device


@pytest.fixture
def rows(tmp_path):
    def conduct(name):
        table = reproduction.conduct(name, [2, 3, 5], tmp_path)
        assert {path.name for path in tmp_path.iterdir()} == {f"theory-{name}.png", f"theory-{name}.md"}
        return table.rows

    return conduct


def near(value):
    """The extremes are taken over a grid of temperatures."""
    return pytest.approx(value, rel=0.005)


def test_the_gap(rows):
    assert rows("gap")["distance, cap"] == near([2 / 3, 3 / 4, 5 / 6])


def test_concavity(rows):
    assert rows("concavity")["distance², cap"] == near([0.5] * 3)


def test_overlap(rows):
    assert rows("overlap")["hot against cold, as stated"][-1] == near((1 + 1 / (5 - 2 * math.sqrt(5))) ** 5)


def test_the_boundary(rows):
    assert rows("boundary")["cap"][0] == near(10 * (1 - (1 - math.cos(0.95)) / (1 - math.cos(1))))


def test_mixing(rows):
    """With 8192 signs, the time at which their excess falls to 0.1 has a relative error of about 4%."""
    times = rows("mixing")
    predicted = times["largest safe step, from the slowest mode"]
    assert times["largest safe step, simulated"] == pytest.approx(predicted, rel=0.16)
