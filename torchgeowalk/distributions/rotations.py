"""Rotations of space, and unit quaternions (w, x, y, z)."""

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg

_NEWTON_SCHULZ_STEPS = 3  # each squares the error, so they take that of half precision below float64's rounding


def nearest_rotation(x: Tensor) -> Tensor:
    """Of a matrix that is one but for rounding, which a concentration of 10⁶ would otherwise magnify."""
    for _ in range(_NEWTON_SCHULZ_STEPS):
        x = linalg.reorthonormalize(x)
    return x


def rotation_of(q: Tensor) -> Tensor:
    """``(..., 3, 3)`` from a unit quaternion ``(..., 4)``."""
    return mean_rotation(q.unsqueeze(-1) * q.unsqueeze(-2))


def mean_rotation(scatter: Tensor) -> Tensor:
    """A rotation is linear in qqᵀ. This is that map, from ``(..., 4, 4)``."""
    (x, y, z), outer = scatter[..., 0, 1:].unbind(-1), scatter[..., 1:, 1:]
    diagonal = (scatter[..., 0, 0] - outer.diagonal(dim1=-2, dim2=-1).sum(-1)) / 2
    return 2 * (outer + torch.stack([diagonal, -z, y, z, diagonal, -x, -y, x, diagonal], -1).reshape(outer.shape))


def quaternion_form(matrix: Tensor) -> Tensor:
    """The symmetric K ``(..., 4, 4)`` for which qᵀKq is tr(matrixᵀ rotation_of(q))."""
    trace, skew = matrix.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True), matrix - matrix.mT
    axis = torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)
    block = matrix + matrix.mT - trace.unsqueeze(-1) * linalg.eye(matrix)
    return torch.cat([torch.cat([trace, axis], -1).unsqueeze(-2), torch.cat([axis.unsqueeze(-1), block], -1)], -2)
