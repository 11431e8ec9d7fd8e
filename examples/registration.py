"""Align two point clouds, with no correspondences and no first guess, by annealing over rigid motions.

Give two .npy files of shape (n, 3), or one .npz with arrays "source" and "target". The default is a random chain and a
copy that has been moved, blurred, shuffled and in part replaced by strays.
"""

import argparse
import math
from pathlib import Path

import numpy
import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchgeowalk as gw

#: Larger clouds are thinned to this many points.
MOST = 600


def chain() -> list[Tensor]:
    """A source and a target. The target is turned a quarter about z, and shifted by (5, -3, 2)."""
    noise = torch.randn(3, 200, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    source = noise[0].cumsum(0)
    target = torch.stack([5 - source[:, 1], source[:, 0] - 3, source[:, 2] + 2], -1) + 0.1 * noise[1]
    target[::4] = target.mean(0) + target.std(0) * noise[2, ::4]
    return [source, target[noise[1, :, 0].argsort()]]


def read(paths: list[Path]) -> list[Tensor]:
    """The source and the target."""
    arrays = []
    for path in paths:
        loaded = numpy.load(path)
        if isinstance(loaded, numpy.ndarray):
            arrays.append(loaded)
        else:
            arrays += [loaded[name] for name in (["source", "target"] if len(paths) == 1 else loaded.files[:1])]
    if len(arrays) != 2 or any(a.ndim != 2 or a.shape[1] != 3 or len(a) < 3 for a in arrays):
        raise ValueError(f"expected two clouds of shape (n, 3), got {[a.shape for a in arrays]}")
    if not all(numpy.isfinite(a).all() for a in arrays):
        raise ValueError("the clouds hold values that are not finite")
    return [torch.tensor(a, dtype=torch.float64) for a in arrays]


def register(source: Tensor, target: Tensor, blur: float | None, outliers: float, log: Path) -> tuple[Tensor, Tensor]:
    """The rotation and the shift that make ``source @ rotation.mT + shift`` most likely to have given ``target``.

    Each target point is an outlier, uniform in the bounding box, or else Gaussian around one of the source points.
    """
    source_middle, target_middle = source.mean(0), target.mean(0)
    a, b = (
        (cloud - cloud.mean(0))[torch.randperm(len(cloud), generator=torch.Generator().manual_seed(0))[:MOST]]
        for cloud in (source, target)
    )
    if blur is None:  # half of the usual gap between neighbours
        blur = float(torch.pdist(a).sort()[0][len(a) // 2]) / 2
    a, b = (a / blur).float(), (b / blur).float()
    stray = outliers / float((b.amax(0) - b.amin(0)).clamp_min(1).prod())
    weight = (1 - outliers) / len(a) / (2 * math.pi) ** 1.5

    def misfit(rotation: Tensor, shift: Tensor) -> Tensor:
        moved = a @ rotation.mT + shift.unsqueeze(-2)
        squares = b.square().sum(-1, keepdim=True) - 2 * b @ moved.mT + moved.square().sum(-1).unsqueeze(-2)
        return -(stray + weight * (-0.5 * squares.clamp_max(120)).exp().sum(-1)).log().sum(-1)

    # First the rotation about the centroids, over all of SO(3); then the whole motion, near that.
    turn = gw.anneal(gw.SpecialOrthogonal(3), lambda r: misfit(r, a[:1] * 0), seed=0, device=a.device, writer=log)
    print(f"Rotation alone: {turn}")
    motions = gw.Product(gw.SpecialOrthogonal(3), gw.Euclidean(3))
    nearby = gw.Ball(motions, motions.pack(turn.point, a[0] * 0), radius=3.0)
    best = gw.anneal(nearby, lambda x: misfit(*motions.unpack(x)), init=nearby.center, seed=0)
    print(f"With the shift: {best}")
    rotation, shift = (part.double() for part in motions.unpack(best.point))
    return rotation, target_middle + blur * shift - rotation @ source_middle


def draw(source: Tensor, moved: Tensor, target: Tensor, path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    for index, (title, cloud) in enumerate({"before": source, "after": moved}.items()):
        panel = figure.add_subplot(1, 2, index + 1, projection="3d", title=title)
        for label, points in {"target": target, "source": cloud}.items():
            panel.plot(*points.cpu().mT, ".", label=label)
    panel.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", type=Path, help="source and target")
    parser.add_argument("--blur", type=float, help="the noise of a point, in the clouds' units")
    parser.add_argument("--outliers", type=float, default=0.4, help="the share of target points with no partner")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/registration"))
    arguments = parser.parse_args()
    if not 0 < arguments.outliers < 1 or (arguments.blur is not None and arguments.blur <= 0):
        parser.error("--outliers must lie between 0 and 1, and --blur must be positive")
    try:
        source, target = (
            cloud.to(arguments.device) for cloud in (read(arguments.clouds) if arguments.clouds else chain())
        )
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"cannot read the clouds: {error}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    rotation, shift = register(source, target, arguments.blur, arguments.outliers, arguments.out)
    moved = source @ rotation.mT + shift
    numpy.savez(arguments.out / "motion.npz", rotation=rotation.cpu(), shift=shift.cpu(), moved=moved.cpu())
    draw(source, moved, target, arguments.out / "registration.png")
    print(f"rotation =\n{rotation.cpu().numpy().round(4)}\nshift = {shift.cpu().numpy().round(4)}")
    print(f"Saved motion.npz and registration.png in {arguments.out}")


if __name__ == "__main__":
    main()
