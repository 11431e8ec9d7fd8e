"""Find the rotation under which a weight matrix loses least by being rounded to 4 bits.

A layer computes x Wᵀ = (x R)(W R)ᵀ for any rotation R, so W R can be stored in place of W. Random rotations already
help, by spreading outlying columns over the others. Annealing finds a better one, although rounding has no useful
gradient. See the curves with `tensorboard --logdir runs`.
"""

import argparse
from pathlib import Path

import geoopt
import torch
from torch import Tensor

import torchgeowalk as gw


def weights(rows: int, columns: int) -> Tensor:
    """Heavy-tailed entries and two outlying columns, as a stand-in for a trained layer."""
    matrix = torch.distributions.StudentT(5.0).sample((rows, columns))
    matrix[:, :2] *= 4
    return matrix


def quantisation_error(matrix: Tensor) -> Tensor:
    """Of rounding each row to the whole multiples -7, ..., 7 of its own scale, relative to the matrix's norm."""
    scale = matrix.abs().amax(-1, keepdim=True) / 7
    return torch.linalg.matrix_norm((matrix / scale).round() * scale - matrix) / torch.linalg.matrix_norm(matrix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--columns", type=int, default=16)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/quantisation"))
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    n, device = arguments.columns, arguments.device
    matrix, rotations = weights(arguments.rows, n).to(device), gw.SpecialOrthogonal(n)

    rotation = geoopt.ManifoldParameter(torch.eye(n, device=device), manifold=rotations)
    optimizer = gw.optim.GeodesicAnnealing(
        [rotation], total_steps=arguments.steps, vectorize=True, writer=arguments.out
    )
    for _ in range(arguments.steps):
        error = optimizer.step(lambda: quantisation_error(matrix @ rotation))

    batches = (rotations.random(256, n, n, device=device) for _ in range(0, optimizer.evaluations, 256))
    random = torch.cat([quantisation_error(matrix @ batch) for batch in batches])
    print(f"{quantisation_error(matrix):6.2%} with no rotation")
    print(f"{random.median():6.2%} with the median random rotation")
    print(f"{random.min():6.2%} with the best of {len(random):,} random rotations")
    print(f"{error:6.2%} annealed, after {optimizer.evaluations:,} evaluations")
    torch.save({"weights": matrix.cpu(), "rotation": rotation.detach().cpu()}, arguments.out / "rotation.pt")
    print(f"Saved {arguments.out / 'rotation.pt'}")


if __name__ == "__main__":
    main()
