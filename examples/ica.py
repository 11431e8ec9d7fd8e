"""Unmix six photographs from six blends of them, by annealing over the rotations SO(6).

Independent component analysis first whitens the blends. What is left unknown is a rotation, and the right one makes
the edges of each picture as sparse as they can be.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from torch import Tensor

import torchgeowalk as gw

SIDE = 200
#: The top left corners of the crops, in the two photographs that scikit-learn ships.
CORNERS = {"china.jpg": [(20, 80), (150, 60), (120, 330), (225, 430)], "flower.jpg": [(130, 220), (220, 330)]}


def photographs() -> Tensor:
    """Grey crops, ``(6, SIDE, SIDE)``."""
    crops = []
    for name, corners in CORNERS.items():
        grey = torch.tensor(load_sample_image(name)).float().mean(-1)
        crops += [grey[top : top + SIDE, left : left + SIDE] for top, left in corners]
    return torch.stack(crops)


def unmix(blends: Tensor, log: Path) -> tuple[Tensor, gw.Minimum]:
    edges = blends.diff(dim=-1).flatten(1)[:, ::7]
    variances, axes = torch.linalg.eigh(edges.double().cov())
    whiten = (axes / variances.sqrt()).mT.float()
    white = whiten @ edges

    def density(rotations: Tensor) -> Tensor:
        """The mean size of the edges, which at unit variance is least when they are sparse."""
        return ((rotations @ white).square() + 0.01).sqrt().mean((-1, -2))

    best = gw.anneal(gw.SpecialOrthogonal(len(blends)), density, seed=0, device=blends.device, writer=log)
    separate = best.point @ whiten
    # A picture and its negative are equally sparse. Light only adds, so choose the signs that make the blend positive.
    separate *= separate.inverse().sum(0).sign().unsqueeze(-1)
    return (separate @ blends.flatten(1)).view_as(blends), best


def draw(rows: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(12, 2.1 * len(rows)), layout="constrained")
    for panels, (label, pictures) in zip(figure.subplots(len(rows), 6), rows.items(), strict=True):
        panels[0].set_ylabel(label, fontsize=14)
        for panel, picture in zip(panels, pictures.cpu(), strict=True):
            panel.imshow(picture, cmap="gray")
            panel.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/ica"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    originals = photographs().to(arguments.device)
    weights = 0.2 + torch.rand(6, 6, generator=torch.Generator().manual_seed(0))
    blends = (weights.to(originals) @ originals.flatten(1)).view_as(originals)
    unmixed, best = unmix(blends, arguments.out)
    print(best)

    # The originals serve only to score the result, and to put it in their order.
    def likeness(pictures: Tensor) -> Tensor:
        return torch.cat([originals, pictures]).flatten(1).corrcoef()[:6, 6:]

    after, order = likeness(unmixed).max(-1)
    print(f"Least correlation with an original: {likeness(blends).amax(-1).min():.3f} before, {after.min():.3f} after")
    draw({"blends": blends, "unmixed": unmixed[order], "originals": originals}, arguments.out / "ica.png")
    print(f"Before and after: {arguments.out / 'ica.png'}")
    print(f"Temperature and objective: tensorboard --logdir {arguments.out}")


if __name__ == "__main__":
    main()
