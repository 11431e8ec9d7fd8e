"""A small network with an orthogonal layer, and a loop that suits both optimizers."""

from functools import partial

import devices
import torch
from torch import nn

import torchgeowalk as gw
from torchgeowalk._geoopt import geoopt

OPTIMIZERS = {
    "annealing": partial(gw.optim.GeodesicAnnealing, walkers=12),
    "population": partial(gw.optim.GeodesicAnnealing, walkers=6, schedule=gw.schedules.Geometric(0.01, 0.9)),
    "langevin": partial(gw.optim.AnnealedLangevin, lr=0.05),
}


class Network(nn.Module):
    """Every instance starts with the same weights."""

    def __init__(self, dropout=0.0, normalise=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.frame = geoopt.ManifoldParameter(torch.linalg.qr(torch.randn(6, 4))[0], manifold=geoopt.Stiefel())
            self.norm = nn.BatchNorm1d(4) if normalise else nn.Identity()
            self.drop, self.head = nn.Dropout(dropout), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.drop(self.norm(x.to(self.frame.dtype) @ self.frame).tanh()))

    def loss(self, data):
        return nn.functional.cross_entropy(self(data[0]), data[1])


def batch(index):
    x = devices.randn(32, 6, seed=index)
    return x, x[:, :3].argmax(1)


def train(model, optimizer, batches):
    for index in batches:

        def closure(data=batch(index)):  # noqa: B008
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(data[0]), data[1])
            loss.backward()
            return loss

        loss = optimizer.step(closure)
    return loss.detach()


def descend(optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def equal(a, b):
    return all(torch.equal(p, q) for p, q in zip(a.state_dict().values(), b.state_dict().values(), strict=True))
