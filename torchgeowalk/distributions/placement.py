"""Points of a sphere at given angles from a centre, in uniform directions."""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg

_NUDGE = 1e-18  # a float32 normal is exactly 0 once in 10⁷ draws, and has no direction. This changes no other value
_BLOCK = 2**19  # numbers that a CPU places at once, so that its temporaries stay in cache
_SHORT = 16  # coordinates: a CPU cannot vectorise along vectors this short, so their coordinates go on the first axis


def around(center: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """``(..., n)``, from unit vectors that broadcast to that shape, and the angles' cosines and sines ``(...)``."""
    size = cos.numel() * center.shape[-1]
    repeats = cos.ndim >= center.ndim  # along the first axis
    if torch.compiler.is_compiling() or not (repeats and linalg.on_host(center) and size > _BLOCK):
        return _reflected(center, cos, sin).contiguous()
    rows = max(1, _BLOCK * len(cos) // size)
    blocks = zip(cos.split(rows), sin.split(rows), strict=True)
    return torch.cat([_reflected(center, *block).contiguous() for block in blocks])


def _reflected(center: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The points are reflected from whichever of ±e₁ is further from the centre, which keeps derivatives bounded."""
    n = center.shape[-1]
    axis = 0 if n <= _SHORT else cos.ndim
    center = center.reshape(*[1] * (cos.ndim + 1 - center.ndim), *center.shape).movedim(-1, axis).contiguous()
    first, rest = center.split([1, n - 1], axis)
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    across = _across(sin, n - 1, axis)
    sign, overlap = linalg.sign(first.detach()), (across * rest).sum(axis, keepdim=True)
    tail = (rest * (cos - overlap / (1 + sign * first))).add_(across)
    return torch.cat([(first * cos).sub_(sign * overlap), tail], axis).movedim(axis, -1)


def _across(length: Tensor, size: int, axis: int) -> Tensor:
    """Vectors of these lengths in uniform directions, with ``size`` coordinates along ``axis``."""
    if size == 1:
        return length * torch.rand_like(length).mul_(2).floor_().mul_(2).sub_(1)
    if size == 2:
        angle = torch.rand_like(length).mul_(2 * math.pi)
        return length * torch.cat([angle.cos(), angle.sin_()], axis)
    shape = (*length.shape[:axis], size, *length.shape[axis + 1 :])
    # float32 normals cost a quarter of float64 ones on a CPU, and no test can tell the directions apart.
    z = torch.randn(shape, dtype=torch.float32, device=length.device).add_(_NUDGE).to(length.dtype)
    return z * (length * z.square().sum(axis, keepdim=True).rsqrt_())
