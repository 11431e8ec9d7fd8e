"""Thomson's problem: place charges on a sphere so that their electrostatic energy is least.

The picture shows each charge's cell. By Euler's formula, pentagons outnumber heptagons by twelve.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy.spatial import SphericalVoronoi
from torch import Tensor

import torchgeowalk as gw

COLOURS = {5: "#d95f4b", 6: "#e9e4d8", 7: "#4b86d9"}


def energy(x: Tensor) -> Tensor:
    """Of arrangements ``(n, charges, 3)``."""
    rows, columns = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    return (2 - 2 * (x @ x.mT)[:, rows, columns]).rsqrt().sum(-1)


def draw(charges: Tensor, title: str, path: Path) -> None:
    points = charges.cpu().numpy()
    cells = SphericalVoronoi(points)
    cells.sort_vertices_of_regions()
    figure = Figure(figsize=(10, 5.3), layout="constrained")
    figure.suptitle(title)
    for panel, side in zip(figure.subplots(1, 2), (1, -1), strict=True):
        for layer, index in enumerate((side * points[:, 2]).argsort()):  # from the back to the front
            corners, (x, y, _) = cells.vertices[cells.regions[index]], points[index]
            colour = COLOURS.get(len(corners), "#8fbf7f")
            panel.fill(side * corners[:, 0], corners[:, 1], facecolor=colour, edgecolor="#444", zorder=layer)
            panel.plot(side * x, y, ".", color="#222", zorder=layer)
        panel.set_aspect("equal")
        panel.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--charges", type=int, default=72)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/thomson"))
    arguments = parser.parse_args()
    if arguments.charges < 4:
        parser.error("--charges must be at least 4")
    arguments.out.mkdir(parents=True, exist_ok=True)

    space = gw.Power(gw.Sphere(3), arguments.charges)
    best = gw.anneal(space, energy, seed=0, dtype=torch.float64, device=arguments.device, writer=arguments.out)
    print(best)
    for other in best.runners_up[:3]:
        print(f"  another minimum: {other.value:.6f}, reached by {other.islands} of the islands")
    draw(
        best.point,
        f"{arguments.charges} charges, front and back: energy {best.value:.6f}",
        arguments.out / "thomson.png",
    )
    print(f"Saved {arguments.out / 'thomson.png'}")


if __name__ == "__main__":
    main()
