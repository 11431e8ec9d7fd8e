"""Inverse Hessians for a batch of walkers, learned by BFGS. Vectors are rows, ``(walkers, 1, n)``."""

import torch
from torch import Tensor

from torchgeowalk.manifolds.linalg import dot

#: With more coordinates than this, only the last ``MEMORY`` steps are remembered.
DENSE, MEMORY = 256, 16


class Dense:
    """The whole matrix, which can learn the many ridges that meet at a kink.

    It is kept as ``root @ root.mT``, so that rounding cannot make it indefinite however badly it is conditioned.
    """

    def __init__(self, scale: Tensor, n: int) -> None:
        self.root = scale.sqrt() * torch.eye(n, dtype=scale.dtype, device=scale.device)

    def apply(self, g: Tensor) -> Tensor:
        self.white = torch.bmm(g, self.root)
        return torch.bmm(self.white, self.root.mT)

    def learn(self, s: Tensor, y: Tensor, rho: Tensor) -> None:
        """From a step ``s``, against the last result of ``apply``, that changed the gradient by ``y``.

        ``rho`` is ``1 / (s·y)``, or 0 to learn nothing.
        """
        along = self.white * (rho.sqrt() / torch.linalg.vector_norm(self.white, dim=-1, keepdim=True))
        self.root.addcmul_(s.mT, torch.addcmul(along, torch.bmm(y, self.root), rho).nan_to_num_(0, 0, 0), value=-1)

    def forget(self, walkers: Tensor, rate: float) -> None:
        """Enlarge the matrix. Each kink that is crossed shrinks it, and old kinks would soon stifle the steps."""
        self.root *= torch.where(walkers, 1 + rate / 2, 1.0)

    def keep(self, index: Tensor) -> None:
        """Only these walkers, in a copy that ``learn`` may edit."""
        self.root = self.root[index]


class Limited:
    """``(I - WᵀY) scale (I - YᵀW) + WᵀDW``: the compact form, with its triangular solve folded into ``W``."""

    def __init__(self, scale: Tensor, n: int) -> None:
        self.scale, self.slot = scale, 0
        self.w, self.y = scale.new_zeros(len(scale), MEMORY, n), scale.new_zeros(len(scale), MEMORY, n)
        self.d = scale.new_zeros(len(scale), 1, MEMORY)

    def apply(self, g: Tensor) -> Tensor:
        a = torch.bmm(g, self.w.mT)
        r = torch.baddbmm(g, a, self.y, alpha=-1) * self.scale
        return torch.baddbmm(r, torch.baddbmm(a * self.d, r, self.y.mT, alpha=-1), self.w)

    def learn(self, s: Tensor, y: Tensor, rho: Tensor) -> None:
        row, product = rho * s, dot(s, y)
        self.w.addcmul_(torch.bmm(self.w, y.mT), row, value=-1)
        slot = slice(self.slot, self.slot + 1)
        self.w[:, slot], self.y[:, slot], self.d[..., slot] = row, y, product
        self.scale = torch.where(rho > 0, product / dot(y, y), self.scale)
        self.slot = (self.slot + 1) % MEMORY

    def forget(self, walkers: Tensor, rate: float) -> None:
        """A limited memory forgets by itself."""

    def keep(self, index: Tensor) -> None:
        self.scale, self.w, self.y, self.d = self.scale[index], self.w[index], self.y[index], self.d[index]
