"""Rotate the features of handwritten digits so that a small decision tree classifies them best.

A tree splits along the axes, so its error depends on the basis. The loss fits one of scikit-learn's trees and counts
its mistakes: it is piecewise constant, and autograd cannot enter it. Every method gets the same number of fits. The
gradient method softens the splits of each fitted tree, and follows that tree's impurity with Adam, from many starts.
CMA-ES runs in the Lie algebra, if the cma package is installed. See the curves with `tensorboard --logdir runs`.
"""

import argparse
import contextlib
import importlib.util
import math
from pathlib import Path

import geoopt
import numpy
import sklearn
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor

import torchgeowalk as gw

DEPTH = 4
WALKERS = 16
CMA_STEP = 0.3  # radians
SOFTNESS, RATE, RESTART = 0.3, 0.1, 30  # the width of a soft split, Adam's rate, and its steps from each start


class Spent(Exception):
    """The budget of fits."""


class Loss:
    """The training error of a tree on rotated features. It keeps the best rotation, and the record after each fit."""

    def __init__(self, features: numpy.ndarray, labels: numpy.ndarray, budget: int) -> None:
        self.features, self.labels, self.budget = features, labels, budget
        self.records: list[float] = []

    def __call__(self, rotation: Tensor) -> float:
        if len(self.records) == self.budget:
            raise Spent
        matrix = rotation.detach().cpu().numpy().copy()
        rotated = (self.features @ matrix).astype(numpy.float32)
        self.tree = DecisionTreeClassifier(max_depth=DEPTH, random_state=0).fit(rotated, self.labels, check_input=False)
        error = float((self.tree.predict(rotated, check_input=False) != self.labels).mean())
        record = self.records[-1] if self.records else math.inf
        if error < record:
            self.best = matrix, self.tree
        self.records.append(min(error, record))
        return error


def annealing(loss: Loss, start: Tensor, seed: int, log: Path) -> None:
    rotation = geoopt.ManifoldParameter(start.clone(), manifold=gw.SpecialOrthogonal(len(start)))
    steps = math.ceil(loss.budget / WALKERS)
    optimizer = gw.optim.GeodesicAnnealing([rotation], walkers=WALKERS, total_steps=steps, seed=seed, writer=log)
    for _ in range(steps):
        optimizer.step(lambda: loss(rotation))


def cma_es(loss: Loss, start: Tensor, seed: int, log: Path) -> None:
    import cma

    rows, columns = torch.triu_indices(len(start), len(start), 1, device=start.device)

    def turned(angles: numpy.ndarray) -> float:
        upper = torch.zeros_like(start).index_put((rows, columns), start.new_tensor(angles))
        return loss(start @ torch.matrix_exp(upper - upper.mT))

    cma.fmin2(turned, numpy.zeros(len(rows)), CMA_STEP, {"seed": seed + 1, "verbose": -9}, restarts=9)


def soft_impurity(tree: DecisionTreeClassifier, rotated: Tensor, classes: Tensor) -> Tensor:
    """The Gini impurity of the leaves, if each point goes down both sides of each split, by a sigmoid."""
    nodes = tree.tree_
    right = ((rotated[:, nodes.feature.clip(0).tolist()] - rotated.new_tensor(nodes.threshold)) / SOFTNESS).sigmoid()
    reach = {0: torch.ones_like(rotated[:, 0])}
    for node, share in enumerate(right.unbind(1)):  # parents come before their children
        if nodes.children_left[node] >= 0:
            here = reach.pop(node)
            reach |= {nodes.children_left[node]: here * (1 - share), nodes.children_right[node]: here * share}
    counts = torch.stack(list(reach.values())) @ classes
    return 1 - (counts.square().sum(1) / counts.sum(1).clamp_min(1e-6)).sum() / len(rotated)


def soft_tree_adam(loss: Loss, start: Tensor, seed: int, log: Path) -> None:
    rotations, features = gw.SpecialOrthogonal(len(start)), start.new_tensor(loss.features)
    classes = start.new_tensor(loss.labels[:, None] == numpy.unique(loss.labels))
    while True:
        rotation = geoopt.ManifoldParameter(start.clone(), manifold=rotations)
        optimizer = geoopt.optim.RiemannianAdam([rotation], lr=RATE)
        for _ in range(RESTART):
            loss(rotation)
            optimizer.zero_grad()
            soft_impurity(loss.tree, features @ rotation, classes).backward()
            optimizer.step()
        start = rotations.random(device=start.device).data


def random_search(loss: Loss, start: Tensor, seed: int, log: Path) -> None:
    for rotation in gw.SpecialOrthogonal(len(start)).random(loss.budget, *start.shape, device=start.device).data:
        loss(rotation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=8, help="how many principal components to rotate")
    parser.add_argument("--fits", type=int, default=1600, help="of a tree, for each method")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/rotated_tree"))
    arguments = parser.parse_args()
    if not 2 <= arguments.features <= 60 or arguments.fits < WALKERS or arguments.seeds < 1:
        parser.error(f"--features must be from 2 to 60, --fits at least {WALKERS}, and --seeds at least 1")
    sklearn.set_config(skip_parameter_validation=True)
    images, labels = load_digits(return_X_y=True)
    train = numpy.arange(len(labels)) % 3 == 0
    features = PCA(arguments.features, whiten=True, svd_solver="full").fit(images[train]).transform(images)
    start, marks = torch.eye(arguments.features, device=arguments.device), [arguments.fits // k for k in (16, 4, 1)]
    methods = {"GeodesicAnnealing": annealing, "CMA-ES": cma_es, "soft tree": soft_tree_adam, "random": random_search}
    if importlib.util.find_spec("cma") is None:
        del methods["CMA-ES"]

    print(f"With no rotation, the training error is {Loss(features[train], labels[train], 1)(start):.1%}.")
    print(f"{'After so many fits':18}", *(f"{mark:8}" for mark in marks), "held out")
    for name, method in methods.items():
        rows = []
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            loss = Loss(features[train], labels[train], arguments.fits)
            with contextlib.suppress(Spent):
                method(loss, start, seed, arguments.out / f"seed{seed}")
            rotation, tree = loss.best
            held_out = 1 - tree.score(features[~train] @ rotation, labels[~train])
            rows.append([*(loss.records[:mark][-1] for mark in marks), held_out])
        print(f"{name:18}", *(f"{error:8.1%}" for error in numpy.mean(rows, 0)), flush=True)


if __name__ == "__main__":
    main()
