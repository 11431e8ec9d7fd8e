"""Compiled steps are captured in CUDA graphs. A stand-in does not model graphs, so these need a card."""

import warnings
from unittest import mock

import laws
import pytest
import torch

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk

pytestmark = pytest.mark.card


@pytest.mark.parametrize(
    ("space", "log_prob", "statistic", "truth"),
    [
        (gw.Sphere(3), lambda x: 50 * x[:, 2], lambda x: x[:, 2], 0.98),
        (gw.SpecialOrthogonal(3), lambda x: 10 * laws.trace(x), laws.trace, 2.84797),
        # So slight a tilt moves the mean of an entry by the tilt times its variance, 1/17, to within 1e-4.
        (gw.SpecialOrthogonal(17), lambda x: 0.5 * x[:, 0, 0], lambda x: x[:, 0, 0], 0.5 / 17),
    ],
    ids=["sphere", "SO(3)", "SO(17)"],
)
def test_graphs_are_captured_and_replayed(space, log_prob, statistic, truth):
    replay = torch.cuda.CUDAGraph.replay
    with (
        mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replayed,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        draws = gw.sample(space, log_prob, compile=True, draws=64, thin=2, seed=0)
    assert not [str(warning.message) for warning in caught if "could not be" in str(warning.message)]
    assert replayed.call_count > 10
    laws.assert_right(draws.mean(statistic), truth)


def test_a_function_that_cannot_be_captured_still_gives_the_law():
    """An eigenvalue traces, and then synchronises. That of a rank-one matrix is its trace."""

    def log_prob(x):
        return 50 * x[:, 2] * torch.linalg.eigvalsh(x[:, :, None] * x[:, None, :])[:, -1]

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        draws = gw.sample(gw.Sphere(3), log_prob, kernel=GeodesicWalk(), compile=True, seed=0)
    laws.assert_right(draws.mean(lambda x: x[:, 2]), 0.98)
