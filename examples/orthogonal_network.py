"""Train a network with an orthogonal layer on scikit-learn's digits. The optimizer is the one line that differs.

The script trains twice, with geoopt's RiemannianAdam and with AnnealedLangevin. See the second run's curves with
`tensorboard --logdir runs`.
"""

import argparse
from pathlib import Path

import geoopt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import torchgeowalk as gw

Data = tuple[Tensor, Tensor]


def digits(device: str) -> tuple[Data, Data]:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, test_size=0.3, random_state=0)
    train_x, test_x, train_y, test_y = (torch.as_tensor(part, device=device) for part in parts)
    return (train_x, train_y), (test_x, test_y)


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    orthogonal = nn.Linear(64, 64)
    orthogonal.weight = geoopt.ManifoldParameter(nn.init.orthogonal_(torch.empty(64, 64)), manifold=geoopt.Stiefel())
    return nn.Sequential(orthogonal, nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, epochs: int) -> None:
    images, labels = data
    for epoch in range(epochs):
        for rows in torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    return float((model(data[0]).argmax(1) == data[1]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/orthogonal_network"))
    arguments = parser.parse_args()
    training, test = digits(arguments.device)

    for annealed in (False, True):
        model = network(arguments.seed).to(arguments.device)
        if annealed:
            steps = arguments.epochs * len(training[0].split(64))
            optimizer = gw.optim.AnnealedLangevin(model.parameters(), lr=0.01, total_steps=steps, writer=arguments.out)
        else:
            optimizer = geoopt.optim.RiemannianAdam(model.parameters(), lr=0.01)
        train(model, optimizer, training, arguments.epochs)
        weight = next(model.parameters()).detach()
        error = (weight.mT @ weight - torch.eye(64, device=weight.device)).abs().max()
        print(f"{type(optimizer).__name__}: test accuracy {accuracy(model, test):.1%}, orthogonal to {error:.0e}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), arguments.out / "network.pt")
    print(f"Saved {arguments.out / 'network.pt'}")


if __name__ == "__main__":
    main()
