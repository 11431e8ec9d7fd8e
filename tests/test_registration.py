"""examples/registration.py, on generated clouds whose true motion is known."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from scipy.spatial.transform import Rotation

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "examples" / "registration.py")))


def chain(random):
    points = random.normal(size=(250, 3)).cumsum(0)
    return points, random.normal(points, 0.1)


def blob(random):
    """No shape at all: only the points themselves can be matched."""
    points = random.uniform(0, 10, (300, 3))
    return points, random.normal(points, 0.05)


def terrain(random):
    """Two independent scans of one surface."""
    hills, heights = random.uniform(0, 10, (40, 2)), random.normal(size=40)

    def scan():
        ground = random.uniform(0, 10, (2500, 2))
        return numpy.column_stack([ground, numpy.exp(-((ground[:, None] - hills) ** 2).sum(-1)) @ heights])

    return scan(), scan()


def problem(shape, overlap=1.0, strays=0, reach=2.0, unit=1.0, offset=0.0, seed=0):
    """Two clouds, each cut by a plane so that ``overlap`` of it is shared; and the source's true points, moved."""
    random = numpy.random.default_rng(seed)
    source, target = shape(random)
    low, high = numpy.quantile(source[:, 0], [(1 - overlap) / (2 - overlap), 1 / (2 - overlap)])
    source, target = source[source[:, 0] <= high], target[target[:, 0] >= low]
    rotation, shift = Rotation.from_quat(random.normal(size=4)).as_matrix(), random.normal(0, 20, 3)
    truth = source @ rotation.T + shift
    clouds = [
        numpy.concatenate([cloud, cloud.mean(0) + reach * cloud.std(0) * random.uniform(-1, 1, (strays, 3))])
        for cloud in (source, target @ rotation.T + shift)
    ]
    return [unit * points + offset for points in (*clouds, truth)]


def misplacement(found, source, truth):
    """Against the cloud's size. One degree is about 0.014."""
    moved = example.move(source[: len(truth)], found.rotation, found.shift)
    return math.sqrt(((moved - truth) ** 2).sum(-1).mean() / truth.var(0).sum())


CASES = {
    "one far stray": {"shape": chain, "strays": 1, "reach": 1e6},
    "many strays": {"shape": chain, "strays": 150},
    "many far strays": {"shape": chain, "strays": 100, "reach": 100},
    "70% overlap": {"shape": chain, "overlap": 0.7},
    "50% overlap, strays, units and offset": {"shape": chain, "overlap": 0.5, "strays": 20, "unit": 1e-6, "offset": 1},
    "blob": {"shape": blob, "overlap": 0.7, "unit": 1e5},
    "terrain": {"shape": terrain, "overlap": 0.7},
}


@pytest.mark.parametrize("name", CASES)
def test_it_finds_the_motion(name):
    source, target, truth = problem(**CASES[name])
    found = example.register(source, target)
    assert found.trusted and misplacement(found, source, truth) < 0.03


def test_a_symmetric_cloud_is_not_trusted():
    half = chain(numpy.random.default_rng(0))[0][:60]
    cloud = numpy.concatenate([half, half * [-1, -1, 1]])
    assert not example.register(cloud, cloud + 1).trusted


def test_unrelated_clouds_end_in_a_message(tmp_path):
    random = numpy.random.default_rng(0)
    numpy.savez(tmp_path / "both.npz", source=chain(random)[0], target=chain(random)[0])
    with pytest.raises(SystemExit, match="cannot be trusted"):
        example.main([str(tmp_path / "both.npz"), "--out", str(tmp_path)])
    assert not numpy.load(tmp_path / "motion.npz")["trusted"]


def test_the_formats(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cloud, other = chain(numpy.random.default_rng(0))
    numpy.save("a.npy", cloud)
    numpy.savez("one.npz", sigma=1.0, points=cloud)
    numpy.savez("two.npz", normals=other, points=cloud)
    numpy.savetxt("a.csv", cloud, delimiter=",")
    numpy.savetxt("a.xyz", cloud)
    for name in ("a.npy", "one.npz", "two.npz:points", "a.csv", "a.xyz"):
        assert numpy.array_equal(example.read_cloud(name), cloud)
    for names in (["two.npz", "a.npy"], ["two.npz"], ["a.npy", "two.npz:pints"]):
        with pytest.raises(SystemExit):
            example.main(names)
        assert "normals (250, 3), points (250, 3)" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"is not a \.npy, \.npz"):
        example.read_cloud("scan.ply")
