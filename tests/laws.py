"""The laws of ``problems.laws``, and the assertion that an estimate agrees with one."""

import torch

from problems.laws import *  # noqa: F403
from problems.laws import errors


def assert_right(estimate, truth, limit=4):
    """With 32 islands, a right answer is 4 standard errors off once in 2700 times."""
    assert torch.as_tensor(estimate.converged).all()
    assert errors(estimate, truth).abs().max() < limit, f"{estimate} against {truth}"
