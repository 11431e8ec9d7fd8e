"""Inverse Hessians for a batch of walkers, learned by BFGS. Vectors are rows, ``(walkers, 1, n)``."""

import torch
from torch import Tensor

#: With more coordinates than this, only the last ``MEMORY`` steps are remembered.
DENSE, MEMORY = 128, 16


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


class Dense:
    """The whole matrix. Unlike a limited memory, it can learn the many ridges that meet at a kink."""

    def __init__(self, scale: Tensor, n: int) -> None:
        self.matrix = scale * torch.eye(n, dtype=scale.dtype, device=scale.device)

    def apply(self, g: Tensor) -> Tensor:
        return torch.bmm(g, self.matrix)

    def learn(self, s: Tensor, y: Tensor, rho: Tensor) -> None:
        """From a step ``s`` that changed the gradient by ``y``. ``rho`` is ``1 / (s·y)``, or 0 to learn nothing."""
        u = self.apply(y)
        ratio = rho * dot(y, u)
        v = rho * torch.addcmul(-u, s, 1 + ratio, value=0.5)
        self.matrix.baddbmm_(torch.cat([s, v], 1).mT, torch.cat([v, s], 1))

    def keep(self, index: Tensor) -> None:
        self.matrix = self.matrix[index]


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

    def keep(self, index: Tensor) -> None:
        self.scale, self.w, self.y, self.d = self.scale[index], self.w[index], self.y[index], self.d[index]
