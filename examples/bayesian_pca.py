"""Bayesian PCA of Fisher's iris measurements, with the evidence for each rank.

The data are Gaussian with covariance ``axes @ diag(scales²) @ axes.T + noise² I``. The axes are a point of a Stiefel
manifold, under its uniform prior. Each scale is the sum of the gaps from it onwards, which puts the scales in order.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from sklearn.datasets import load_iris
from torch import Tensor
from torch.distributions import LogNormal, constraints

import torchgeowalk as gw


def scales(p: dict[str, Tensor]) -> Tensor:
    return p["gaps"].flip(-1).cumsum(-1).flip(-1)


def model(data: Tensor, rank: int) -> tuple[gw.Product, Callable[[dict[str, Tensor]], Tensor]]:
    rows, columns = data.shape
    scatter, frames = data.T @ data, gw.Stiefel(columns, rank)
    prior = LogNormal(data.new_tensor(-1.0), data.new_tensor(1.0))  # in centimetres
    space = gw.Product(
        axes=frames, gaps=gw.Constrained(constraints.positive, rank), noise=gw.Constrained(constraints.positive)
    )

    def log_prob(p: dict[str, Tensor]) -> Tensor:
        noise = p["noise"] ** 2
        variances = scales(p) ** 2 + noise[:, None]
        along = (p["axes"] * (scatter @ p["axes"])).sum(-2)
        squares = (along / variances).sum(-1) + (scatter.trace() - along.sum(-1)) / noise
        log_det = (2 * torch.pi * variances).log().sum(-1) + (columns - rank) * (2 * torch.pi * noise).log()
        priors = prior.log_prob(p["gaps"]).sum(-1) + prior.log_prob(p["noise"]) - frames.log_volume
        return priors - (squares + rows * log_det) / 2

    return space, log_prob


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    iris = load_iris()
    data = torch.tensor(iris.data - iris.data.mean(0), device=arguments.device)
    options: dict[str, Any] = {"seed": 0, "dtype": data.dtype, "device": data.device}

    evidence = {rank: gw.log_normalizer(*model(data, rank), **options) for rank in arguments.ranks}
    for rank, estimate in evidence.items():
        print(f"Rank {rank}: log evidence {estimate.value:.2f} ± {estimate.stderr:.2f}")
    best = max(evidence, key=lambda rank: float(evidence[rank]))
    draws = gw.sample(*model(data, best), init=evidence[best], **options)
    print(f"At rank {best}, the scales are", ", ".join(f"{s:.2f}" for s in draws.mean(scales).value), "cm")
    print(f"and the noise is {draws.points['noise'].mean():.3f} ± {draws.points['noise'].std():.3f} cm.")
    shares = draws.mean(lambda p: p["axes"][..., 0] ** 2).value  # an axis has no sign
    for name, share in zip(iris.feature_names, shares, strict=True):
        print(f"  {share:4.0%} of the first axis is {name}")


if __name__ == "__main__":
    main()
