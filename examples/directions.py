"""Fit densities on the sphere to real directions by maximum likelihood: the colours of a photograph's pixels.

A pixel's direction is its whitened RGB vector, normalised. The photograph is one of scikit-learn's samples.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

import torchgeowalk as gw


class Bingham(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.zeros(3, 3))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.matrix * x).sum(-1)


def colour_directions(count: int) -> Tensor:
    pixels = torch.tensor(load_sample_image("china.jpg")).reshape(-1, 3).float()
    pixels = pixels[torch.randperm(len(pixels))[:count]]
    white = torch.linalg.svd(pixels - pixels.mean(0), full_matrices=False).U
    return nn.functional.normalize(white, dim=-1)


def fit(energy: nn.Module, data: Tensor, steps: int) -> gw.Gibbs:
    law = gw.Gibbs(gw.Sphere(3), energy, seed=0, device=data.device)
    optimizer = torch.optim.Adam(energy.parameters(), lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        (-law.log_prob(data).mean()).backward()
        optimizer.step()
    return law


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/directions"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    train, test = colour_directions(8000).to(arguments.device).chunk(2)
    network = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    print(f"Held-out log likelihood of the uniform law: {-math.log(4 * math.pi):.3f}")
    clouds = {"pixels": test}
    for name, energy in (("Bingham", Bingham()), ("network", network)):
        law = fit(energy.to(arguments.device), train, arguments.steps)
        with torch.no_grad():
            print(f"Held-out log likelihood of the {name}: {law.log_prob(test).mean():.3f}")
        clouds[name] = law.sample((len(test),))

    figure = Figure(figsize=(12, 3), layout="constrained")
    for axes, (name, x) in zip(figure.subplots(1, 3), clouds.items(), strict=True):
        axes.scatter(torch.atan2(x[:, 1], x[:, 0]).cpu(), x[:, 2].cpu(), s=2)  # a projection that keeps areas
        axes.set(title=name, xlabel="longitude", ylabel="height")
    arguments.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out / "directions.png")
    print(f"Saved {arguments.out / 'directions.png'}")


if __name__ == "__main__":
    main()
