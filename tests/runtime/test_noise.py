import math

import pytest
import scipy.stats
import torch

from torchgeowalk.kernels.base import eager
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.noise import CompiledNoise, threefry


def words(*values):
    return torch.tensor([value - 2**32 * (value >= 2**31) for value in values], dtype=torch.int32)


@pytest.mark.parametrize(
    ("key", "counter", "bits"),
    [  # the known answers that come with Random123
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry(key, counter, bits):
    assert torch.equal(torch.stack(threefry(words(*key), *words(*counter))), words(*bits))


def test_the_normals_are_normal_and_independent():
    random = CompiledNoise(Randomness(0, torch.float64, torch.get_default_device()), eager)
    first, second = random.normal(999, 1001).flatten(), random.normal(999, 1001).flatten()
    assert scipy.stats.kstest(first.cpu(), "norm").pvalue > 1e-4
    assert scipy.stats.binomtest(int((first.abs() > 4).sum()), len(first), 2 * scipy.stats.norm.sf(4)).pvalue > 1e-4
    for other in (second, first.roll(1), first.roll(256), first.roll(512)):
        for power in (1, 2):
            assert torch.stack([first, other]).pow(power).corrcoef()[0, 1].abs() < 4 / math.sqrt(len(first))
