"""Random numbers for compiled steps on a CPU, where torch's serial generator would take a third of the time."""

import math

import torch
from torch import Tensor

from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.compiler import Jit, any_count

#: For fewer numbers than this, torch's own are faster.
_MANY = 2**15
_ROW = 256  # counters in a row, which fills vector registers
_WORD = 32  # bits
_PARITY = 0x1BD11BDA  # Threefry's constant for the third key
_GROUPS = 5  # of four rounds each
_HALF_RANGE = 2 ** (_WORD - 1)
_TURNS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(key: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011): the bits for counters ``(a, b)``, in int32."""
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = a + keys[0], b + keys[1]
    for group in range(1, _GROUPS + 1):
        for turn in _TURNS[(group - 1) % 2]:
            a = a + b
            b = ((b << turn) | ((b >> (_WORD - turn)) & ((1 << turn) - 1))) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def _normal(seed: Tensor, rows: Tensor) -> Tensor:
    """For each of the ``rows``, ``2 * _ROW`` normals by Box and Muller's transform."""
    a, b = threefry(seed, rows.unsqueeze(-1), seed[2] ^ torch.arange(_ROW, dtype=rows.dtype, device=rows.device))
    radius = (-2 * (((a & (_HALF_RANGE - 1)).float() + 0.5) / _HALF_RANGE).log()).sqrt()
    angle = b.float() * (math.pi / _HALF_RANGE)
    return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)


class CompiledNoise(Randomness):
    """Normals from a counter-based generator, which fills vector registers on all cores. ``source`` keys each draw."""

    def __init__(self, source: Randomness, jit: Jit) -> None:
        vars(self).update(vars(source))
        self.jit = jit

    def normal(self, *size: int) -> Tensor:
        if (count := math.prod(size)) < _MANY:
            return super().normal(*size)
        seed = torch.randint(
            -_HALF_RANGE, _HALF_RANGE, (3,), generator=self.generator, dtype=torch.int32, device=self.device
        )
        rows = any_count(torch.arange(math.ceil(count / 2 / _ROW), dtype=torch.int32, device=self.device))
        return self.jit(_normal)(seed, rows).view(-1)[:count].view(size).to(self.dtype)
