"""Find the subspace of handwritten zeros, in a pile of images of which half are other digits.

Principal components minimise the sum of squared distances to a subspace, so outliers drag them away. Least trimmed
squares counts only the nearest images. That ignores outliers, but has kinks and local minima on the Grassmann manifold.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor

import torchgeowalk as gw

RANK = 3
#: The share of the pile that the subspace must fit.
KEPT = 0.4


def distances(points: Tensor, basis: Tensor) -> Tensor:
    """Squared, from unit vectors ``(m, n)`` to subspaces ``(..., n, RANK)``."""
    return 1 - (points @ basis).square().sum(-1)


def draw(images: Tensor, bases: dict[str, Tensor], path: Path) -> None:
    rows = {"image": images} | {name: images @ basis @ basis.mT for name, basis in bases.items()}
    figure = Figure(figsize=(len(images), 1.2 * len(rows)), layout="constrained")
    for panels, (label, pictures) in zip(figure.subplots(len(rows), len(images)), rows.items(), strict=True):
        panels[0].set_ylabel(label)
        for panel, picture in zip(panels, pictures.cpu(), strict=True):
            panel.imshow(picture.view(8, 8), cmap="gray_r", vmin=0)
            panel.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/robust_subspace"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    images, labels = (torch.tensor(array, device=arguments.device) for array in load_digits(return_X_y=True))
    images = torch.nn.functional.normalize(images.float(), dim=-1)
    zeros = images[labels == 0]
    pile = torch.cat([zeros, images[labels != 0][: len(zeros)]])

    def cost(bases: Tensor) -> Tensor:
        return distances(pile, bases).topk(int(KEPT * len(pile)), largest=False).values.sum(-1)

    best = gw.anneal(gw.Grassmann(64, RANK), cost, seed=0, device=arguments.device, writer=arguments.out)
    print(best)
    bases = {"PCA": torch.linalg.svd(pile, full_matrices=False)[2][:RANK].mT, "robust": best.point}
    for name, basis in bases.items():
        nearest = distances(pile, basis).argsort()[: len(zeros)]
        print(f"{name}: {(nearest < len(zeros)).float().mean():.1%} of the nearer half of the pile are zeros")
    draw(torch.cat([zeros[:4], pile[-8:]]), bases, arguments.out / "robust_subspace.png")
    print(f"Saved {arguments.out / 'robust_subspace.png'}")


if __name__ == "__main__":
    main()
