"""Sample the steady-state fluxes of a metabolic model, uniformly, and draw some marginals.

The model is read by cobra: an SBML file, or the name of one that cobra ships, such as textbook (the E. coli core) or
iJO1366. Its stoichiometric matrix and bounds go in as they are.
"""

import argparse
from pathlib import Path

import cobra
import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchgeowalk as gw

ROWS, COLUMNS = 3, 4


def draw(fluxes: Tensor, names: list[str], path: Path) -> None:
    """Of the reactions that vary the most."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    widest = fluxes.std(0).argsort(descending=True).tolist()
    for panel, index in zip(figure.subplots(ROWS, COLUMNS).flat, widest, strict=False):
        panel.hist(fluxes[:, index].numpy(), bins=40, density=True, color="#4b86d9")
        panel.set(title=names[index], yticks=[])
    figure.supxlabel("Flux, mmol / gDW / h")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="textbook")
    parser.add_argument("--out", type=Path, default=Path("fluxes.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    shipped = Path(cobra.__file__).parent / "data" / f"{arguments.model}.xml.gz"
    if not (shipped.is_file() or Path(arguments.model).is_file()):
        parser.error(f"{arguments.model} is neither a file nor a model that cobra ships")
    model = cobra.io.read_sbml_model(str(shipped) if shipped.is_file() else arguments.model)

    lower, upper = zip(*[reaction.bounds for reaction in model.reactions], strict=True)
    stoichiometry = cobra.util.create_stoichiometric_matrix(model)
    body = gw.Polytope(gw.Euclidean(len(lower)), A_eq=stoichiometry, lower=lower, upper=upper)
    draws = gw.sample(body, seed=0, device=arguments.device)

    print(f"{len(lower)} reactions leave {body.dim} degrees of freedom. The worst ESS is {draws.ess:,.0f}.")
    fluxes, names = draws.points.flatten(0, 1).cpu(), [reaction.id for reaction in model.reactions]
    for reaction in cobra.util.linear_reaction_coefficients(model):
        flux = fluxes[:, names.index(reaction.id)]
        print(f"The model's objective, {reaction.id}, is {flux.mean():.3g} ± {flux.std():.2g}.")
    draw(fluxes, names, arguments.out)
    print(f"Marginals: {arguments.out}")


if __name__ == "__main__":
    main()
