"""The most stable cluster of a few water molecules, each a rigid body with an orientation and a place.

The energy is that of the TIP4P model, in kJ/mol. For six molecules its least value is -197.78, and for eight -305.52
(Cambridge Cluster Database).
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchgeowalk as gw

BOND, HALF_ANGLE, CHARGE_OFFSET = 0.9572, math.radians(52.26), 0.15  # lengths are in ångströms
HYDROGEN_CHARGE, COULOMB = 0.52, 1389.3545
REPULSION, DISPERSION = 2_510_400.0, 2552.24  # between oxygens
HYDROGEN_BOND = 2.2  # the longest that is drawn


def charged_sites(p: dict[str, Tensor]) -> Tensor:
    """``(..., molecules, 3, 3)``: the two hydrogens, and the negative charge beside the oxygen."""
    across, along = BOND * math.sin(HALF_ANGLE), BOND * math.cos(HALF_ANGLE)
    own = p["places"].new_tensor([[across, 0, along], [-across, 0, along], [0, 0, CHARGE_OFFSET]])
    return p["places"].unsqueeze(-2) + own @ p["turns"].mT


def energy(p: dict[str, Tensor]) -> Tensor:
    places, sites = p["places"], charged_sites(p)
    first, second = torch.triu_indices(places.shape[1], places.shape[1], 1, device=places.device)
    charges = HYDROGEN_CHARGE * places.new_tensor([1, 1, -2])
    distances = (sites[:, first].unsqueeze(3) - sites[:, second].unsqueeze(2)).norm(dim=-1)
    sixth = (places[:, first] - places[:, second]).square().sum(-1) ** -3
    pairs = COULOMB * (charges.outer(charges) / distances).sum((2, 3)) + sixth * (REPULSION * sixth - DISPERSION)
    return pairs.sum(-1)


def draw(point: dict[str, Tensor], path: Path) -> None:
    oxygens, hydrogens = point["places"].cpu(), charged_sites(point)[:, :2].flatten(0, 1).cpu()
    figure = Figure(figsize=(5, 5), layout="constrained")
    panel = figure.add_subplot(projection="3d")
    distances = torch.cdist(oxygens, hydrogens)
    for oxygen, hydrogen in (distances < HYDROGEN_BOND).nonzero():
        style = "-" if distances[oxygen, hydrogen] < 1.1 * BOND else ":"
        panel.plot(*torch.stack([oxygens[oxygen], hydrogens[hydrogen]]).T.numpy(), style, color="#444")
    panel.scatter(*oxygens.T.numpy(), s=400, color="#d95f4b")
    panel.scatter(*hydrogens.T.numpy(), s=130, color="#e9e4d8", edgecolor="#444")
    panel.set_aspect("equal")
    panel.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecules", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("molecules.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    n = arguments.molecules
    space = gw.Product(turns=gw.Power(gw.SpecialOrthogonal(3), n), places=gw.Euclidean(n, 3))
    best = gw.anneal(space, energy, dtype=torch.float64, device=arguments.device, seed=0)
    print(f"{n} molecules: {best.value:.2f} kJ/mol, which {best.agreeing} of {best.islands} islands reached.")
    print("The next minima:", ", ".join(f"{other.value:.2f}" for other in best.runners_up[:3]))
    draw(best.point, arguments.out)
    print(f"Picture: {arguments.out}")


if __name__ == "__main__":
    main()
