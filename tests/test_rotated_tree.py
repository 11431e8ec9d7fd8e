"""examples/rotated_tree.py: its surrogate is faithful, and annealing beats it all the same."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "rotated_tree.py"))


def loss(budget):
    images, labels = load_digits(return_X_y=True)
    return EXAMPLE["Loss"](PCA(8, whiten=True, svd_solver="full").fit_transform(images[::3]), labels[::3], budget)


def test_a_hard_soft_tree_has_the_trees_own_impurity(monkeypatch):
    fitted, soft_impurity = loss(1), EXAMPLE["soft_impurity"]
    fitted(torch.eye(8))
    monkeypatch.setitem(soft_impurity.__globals__, "SOFTNESS", 1e-7)
    nodes = fitted.tree.tree_
    exact = (nodes.impurity * nodes.n_node_samples)[nodes.children_left < 0].sum() / len(fitted.labels)
    classes = torch.nn.functional.one_hot(torch.tensor(fitted.labels)).double()
    assert float(soft_impurity(fitted.tree, torch.tensor(fitted.features), classes)) == pytest.approx(exact)


def test_annealing_beats_the_gradient_surrogate(tmp_path):
    records = []
    for method in ("annealing", "soft_tree_adam"):
        torch.manual_seed(0)
        spent = loss(1600)
        with contextlib.suppress(EXAMPLE["Spent"]):
            EXAMPLE[method](spent, torch.eye(8), 0, tmp_path)
        records.append(spent.records[-1])
    assert records[0] < records[1]
