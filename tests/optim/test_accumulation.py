import pytest
import torch

import torchgeowalk as gw


def test_batches_accumulated_outside_the_closure_are_noticed():
    x = torch.nn.Parameter(torch.ones(2))
    optimizer = gw.optim.GeodesicAnnealing([x], seed=0)
    optimizer.step(lambda: x.square().sum())
    x.sum().backward()
    with pytest.warns(UserWarning, match="accumulated outside"):
        optimizer.step(lambda: x.square().sum())
