"""Align two point clouds that overlap in part, with stray points, no correspondences and no first guess.

Neighbourhoods that look alike propose rigid motions, and annealing searches on from the best of them. If a different
motion fits nearly as well, the script says that the alignment cannot be trusted, and exits with status 1.

It reads clouds of shape (n, 3), both in the same units, from these formats and no others:

  SOURCE TARGET   two files, each one of
                    .npy              the array
                    .npz              its only array of that shape; or name one, as in scans.npz:left
                    .csv .txt .xyz    three numbers on each line, with commas or spaces between, and no header
  BOTH.npz        one file, with arrays named "source" and "target"

With no files, it aligns a random chain with a part of it that has been moved, blurred, shuffled and mixed with strays.
"""

import argparse
import itertools
import math
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from matplotlib.figure import Figure
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from torch import Tensor

import torchgeowalk as gw

# Lengths are in units of the usual gap between neighbours.
BLUR = 0.5  # how far a point may be from its partner
RADII = (2, 4, 8, 16)  # of the neighbourhoods that are compared
ELSEWHERE = 3  # motions that put the points so far apart, or that differ by ANGLE, are rivals
ANGLE = math.radians(20)
PATCH, FLAT = 10, 0.3  # a cloud samples a surface if most patches of so many points are this thin for their width
SLIDE = 0.85  # the share of an offset along such a surface that is forgiven

MOST = 3000  # points of each cloud that the search uses
ANCHORS = 200  # source points whose neighbourhoods propose motions
LOOKALIKES = 8  # target neighbourhoods that are tried for each
#: In each round: the steps of refinement, the source points used, and the motions that are kept.
ROUNDS = ((0, 48, 1500), (6, 64, 200), (16, 200, 32))
DAMPING = 0.01  # of a step, for motions under which too few points have partners
EVALUATIONS = 3000
JUDGES = 500  # source points that score a motion in the end
#: A trusted motion beats its best rival by this factor, and by so many standard errors.
LEAD, SIGNIFICANCE = 1.25, 3


class Alignment(NamedTuple):
    """``source @ rotation.T + shift`` lies on the target."""

    rotation: ndarray
    shift: ndarray
    trusted: bool
    #: The share of the source that found a partner, weighted by nearness, and the same for the best rival motion.
    fit: float
    rival: float


def chain() -> list[ndarray]:
    """A source and a target. The target is turned a quarter about z, and shifted by (5, -3, 2)."""
    random = numpy.random.default_rng(0)
    source = random.normal(size=(200, 3)).cumsum(0)
    target = numpy.stack([5 - source[:, 1], source[:, 0] - 3, source[:, 2] + 2], -1)[60:]
    strays = random.normal(target.mean(0), target.std(0), (50, 3))
    return [source, random.permutation(numpy.concatenate([random.normal(target, 0.1), strays]))]


def read(names: list[str]) -> list[ndarray]:
    """The source and the target."""
    if len(names) == 1 and names[0].lower().endswith(".npz"):
        names = [f"{names[0]}:source", f"{names[0]}:target"]
    if len(names) != 2:
        raise ValueError('give two files, or one .npz with arrays named "source" and "target"')
    return [read_cloud(name) for name in names]


def read_cloud(name: str) -> ndarray:
    file, _, key = name.rpartition(":") if ".npz:" in name.lower() else (name, "", "")
    suffix = Path(file).suffix.lower()
    if suffix == ".npz":
        with numpy.load(file) as archive:
            arrays = dict(archive)
        keys = [key] if key else [key for key, array in arrays.items() if array.shape[1:] == (3,)]
        if len(keys) != 1 or keys[0] not in arrays:
            listing = ", ".join(f"{key} {array.shape}" for key, array in arrays.items())
            raise ValueError(f"{name} does not pick out one array. The file holds {listing}. Choose with {file}:NAME")
        cloud = arrays[keys[0]]
    elif suffix == ".npy":
        cloud = numpy.load(file)
    elif suffix in (".csv", ".txt", ".xyz"):
        cloud = numpy.loadtxt(Path(file).read_text().replace(",", " ").splitlines())
    else:
        raise ValueError(f"{name} is not a .npy, .npz, .csv, .txt or .xyz file")
    if cloud.shape[1:] != (3,) or cloud.dtype.kind not in "fiu" or not numpy.isfinite(cloud).all():
        raise ValueError(f"{name} must hold finite real numbers of shape (n, 3), got {cloud.dtype} {cloud.shape}")
    if len(numpy.unique(cloud, axis=0)) < 4:
        raise ValueError(f"{name} must hold at least 4 distinct points")
    return cloud.astype(float)


def neighbourhoods(centres: ndarray, cloud: ndarray, radius: float) -> tuple[ndarray, ndarray]:
    """The principal axes around each centre, and a description of the points there that no rotation changes."""
    offsets = cloud - centres[:, None]
    weights = numpy.exp(-2 * (offsets**2).sum(-1, keepdims=True) / radius**2)
    weighted = offsets * weights / weights.sum(1, keepdims=True)
    variances, axes = numpy.linalg.eigh(weighted.swapaxes(1, 2) @ offsets)
    axes *= numpy.linalg.det(axes)[:, None, None]
    return axes, numpy.concatenate([abs(variances) ** 0.5, abs(weighted.sum(1, keepdims=True) @ axes)[:, 0]], -1)


def propose(source: ndarray, target: ndarray) -> tuple[ndarray, ndarray]:
    """Rotations and shifts that lay a neighbourhood of the source on a similar one of the target."""
    anchors, rotations, shifts = source[:ANCHORS], [], []
    flips = [signs for signs in itertools.product((1, -1), repeat=3) if math.prod(signs) == 1]
    for radius in RADII:
        axes, looks = neighbourhoods(anchors, source, radius)
        pieces = [neighbourhoods(part, target, radius) for part in numpy.array_split(target, len(target) // 100 + 1)]
        their_axes, their_looks = map(numpy.concatenate, zip(*pieces, strict=True))
        alike = cdist(looks, their_looks).argsort(1)[:, :LOOKALIKES]
        for signs in flips:
            turns = their_axes[alike] * signs @ axes.swapaxes(1, 2)[:, None]
            rotations.append(turns.reshape(-1, 3, 3))
            shifts.append((target[alike] - (turns @ anchors[:, None, :, None])[..., 0]).reshape(-1, 3))
    return numpy.concatenate(rotations), numpy.concatenate(shifts)


def move(points: ndarray, rotations: ndarray, shifts: ndarray) -> ndarray:
    return points @ rotations.swapaxes(-1, -2) + shifts[..., None, :]


class Target:
    """A cloud to match points against. If it samples a surface, a partner may lie between its points."""

    def __init__(self, cloud: ndarray) -> None:
        self.cloud, self.tree = cloud, KDTree(cloud)
        patches = cloud[self.tree.query(cloud, min(PATCH, len(cloud)))[1]]
        _, spreads, axes = numpy.linalg.svd(patches - patches.mean(1, keepdims=True), full_matrices=False)
        slide = SLIDE if numpy.mean(spreads[:, 2] < FLAT * spreads[:, 1]) > 0.5 else 0
        #: For each point, the matrix that shortens offsets along the surface.
        self.metrics = numpy.eye(3) - slide * axes[:, :2].swapaxes(1, 2) @ axes[:, :2]

    def match(self, points: ndarray, blur: float) -> tuple[ndarray, ndarray, ndarray]:
        """The metric of each point's partner, the offset in it, and its squared length in blurs, or ``inf``."""
        distances, index = self.tree.query(points, distance_upper_bound=4 * blur)
        metrics = self.metrics.take(index, 0, mode="clip")
        offsets = numpy.einsum("...ij,...j->...i", metrics, self.cloud.take(index, 0, mode="clip") - points)
        return metrics, offsets, numpy.where(distances < math.inf, (offsets**2).sum(-1) / blur**2, math.inf)

    def nearness(self, points: ndarray) -> ndarray:
        """1 for a point on the target, and 0 far from it. The narrow half tells partners from chance."""
        squares = self.match(points, BLUR)[2]
        return (numpy.exp(-squares / 2) + numpy.exp(-4 * squares)) / 2

    def refine(self, points: ndarray, rotations: ndarray, shifts: ndarray, blur: float) -> tuple[ndarray, ndarray]:
        """A Gauss-Newton step of iterative closest points, in which points with no partner nearby have no say."""
        moved = move(points, rotations, shifts)
        metrics, offsets, squares = self.match(moved, blur)
        rows = numpy.concatenate([numpy.cross(moved[..., None, :], metrics), metrics, offsets[..., None]], -1)
        rows = (rows * numpy.exp(-squares / 4)[..., None, None]).reshape(len(moved), -1, 7)
        normal = rows.swapaxes(1, 2)[:, :6] @ rows
        step = numpy.linalg.solve(normal[..., :6] + DAMPING * numpy.eye(6), normal[..., 6:])[..., 0]
        turns = Rotation.from_rotvec(step[:, :3]).as_matrix()
        return turns @ rotations, (turns @ shifts[..., None])[..., 0] + step[:, 3:]


def differ(points: ndarray, rotations: ndarray, shifts: ndarray, rotation: ndarray, shift: ndarray) -> ndarray:
    """Which of the motions are rivals of the last."""
    distances = numpy.linalg.norm(move(points, rotations - rotation, shifts - shift), axis=-1)
    return (numpy.median(distances, -1) > ELSEWHERE) | ((rotations * rotation).sum((1, 2)) < 1 + 2 * math.cos(ANGLE))


def anneal(points: ndarray, target: Target, rotations: ndarray, shifts: ndarray, **options: Any) -> list[ndarray]:
    """The best motion that annealing finds over all of them, with these as its starts."""
    motions = gw.Product(gw.SpecialOrthogonal(3), gw.Euclidean(3))

    def misfit(x: Tensor) -> Tensor:
        moved = move(points, *(part.cpu().numpy() for part in motions.unpack(x)))
        return torch.from_numpy(-target.nearness(moved).mean(-1))

    init = motions.pack(torch.as_tensor(rotations), torch.as_tensor(shifts))
    with warnings.catch_warnings():  # the basin is too narrow for islands to agree by chance; rivals are the test here
        warnings.simplefilter("ignore", gw.ConvergenceWarning)
        best = gw.anneal(motions, misfit, init=init, gradient=False, max_evaluations=EVALUATIONS, seed=0, **options)
    return [part.cpu().numpy() for part in motions.unpack(best.point)]


def register(source: ndarray, target: ndarray, gap: float | None = None, **options: Any) -> Alignment:
    """``gap`` is the usual distance between neighbours, or twice the noise if that is more. Options go to anneal."""
    random = numpy.random.default_rng(0)
    # Only medians and near neighbours are used, so no stray matters, however far.
    source, target = (random.permutation(numpy.unique(cloud, axis=0)) for cloud in (source, target))
    middles = [numpy.median(cloud, 0) for cloud in (source, target)]
    gap = gap or max(numpy.quantile(KDTree(c[:MOST]).query(c[:MOST], 2)[0][:, 1], 0.4) for c in (source, target))
    source, target = (source[:MOST] - middles[0]) / gap, (target - middles[1]) / gap
    model, judges = Target(target), source[:JUDGES]

    rotations, shifts = propose(source, target[:MOST])
    for steps, size, kept in ROUNDS:
        points = source[:size]
        for blur in numpy.geomspace(2 * BLUR, BLUR, steps):
            rotations, shifts = model.refine(points, rotations, shifts, blur)
        order = (-model.nearness(move(points, rotations, shifts)).mean(-1)).argsort()
        # Copies of the leader must not crowd out its rivals.
        others = differ(points, rotations, shifts, rotations[order[0]], shifts[order[0]])[order]
        order = numpy.concatenate([order[~others][: kept // 4], order[others]])[:kept]
        rotations, shifts = rotations[order], shifts[order]
    rotation, shift = anneal(judges, model, rotations, shifts, **options)

    ours, others = model.nearness(move(judges, rotation, shift)), differ(judges, rotations, shifts, rotation, shift)
    rival = max(model.nearness(move(judges, rotations[others], shifts[others])), key=numpy.mean, default=0 * ours)
    significant = (ours - rival).mean() > SIGNIFICANCE * (ours - rival).std() / math.sqrt(len(ours))
    trusted = significant and ours.mean() > LEAD * rival.mean()
    shift = middles[1] + gap * shift - rotation @ middles[0]
    return Alignment(rotation, shift, bool(trusted), ours.mean(), rival.mean())


def draw(source: ndarray, moved: ndarray, target: ndarray, path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    for index, (title, cloud) in enumerate({"before": source, "after": moved}.items()):
        panel = figure.add_subplot(1, 2, index + 1, projection="3d", title=title)
        for label, points in {"target": target, "source": cloud}.items():
            distances = numpy.linalg.norm(points - numpy.median(points, 0), axis=-1)
            panel.plot(*points[distances < 5 * numpy.median(distances)].T, ".", label=label)  # without far strays
    panel.legend()
    figure.savefig(path, dpi=100)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clouds", nargs="*", help="SOURCE TARGET, or BOTH.npz")
    parser.add_argument("--blur", type=float, help="the noise of a point; by default half the gap between neighbours")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/registration"))
    arguments = parser.parse_args(argv)
    if arguments.blur is not None and not 0 < arguments.blur < math.inf:
        parser.error(f"--blur must be positive, got {arguments.blur}")
    try:
        source, target = read(arguments.clouds) if arguments.clouds else chain()
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        parser.error(f"cannot read the clouds: {error}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    gap = arguments.blur and arguments.blur / BLUR
    found = register(source, target, gap, device=arguments.device, writer=arguments.out)
    moved = move(source, found.rotation, found.shift)
    numpy.savez(arguments.out / "motion.npz", moved=moved, **found._asdict())
    draw(source, moved, target, arguments.out / "registration.png")
    print(f"rotation =\n{found.rotation.round(4)}\nshift = {found.shift}")
    print(f"The fit is {found.fit:.2f} out of 1, and that of the best different motion {found.rival:.2f}.")
    print(f"Saved motion.npz and registration.png in {arguments.out}")
    if not found.trusted:
        sys.exit(
            "This alignment cannot be trusted: a different one fits nearly as well. The clouds may overlap too little, "
            "be symmetric, or be in different units. If their noise exceeds the gaps between points, give it as --blur."
        )


if __name__ == "__main__":
    main()
