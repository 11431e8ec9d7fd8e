"""Inverse Hessians for many islands, learned by the BFGS formula. Vectors are rows, ``(islands, 1, n)``.

Each class works on its own entries of a solver's state, which it first replaces by copies that it may edit.
"""

from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds.linalg import dot

DENSE = 256  # with more coordinates than this, it is L-BFGS
MEMORY = 16  # steps that L-BFGS remembers
MOST_GROWTH = 3.0  # of the matrix's root in one step


class InverseHessian:
    """The whole matrix, which can learn the many ridges that meet at a kink.

    It is kept as ``root @ root.mT``, so that rounding cannot make it indefinite however badly it is conditioned.
    """

    @staticmethod
    def init(scale: Tensor, n: int) -> dict[str, Any]:
        """``scale`` times the identity."""
        return {"root": scale.sqrt() * torch.eye(n, dtype=scale.dtype, device=scale.device)}

    def __init__(self, state: dict[str, Any]) -> None:
        self.root = state["root"] = state["root"].clone()

    def apply(self, g: Tensor) -> Tensor:
        self.white = torch.bmm(g, self.root)
        return torch.bmm(self.white, self.root.mT)

    def learn(self, s: Tensor, y: Tensor, rho: Tensor) -> None:
        """From a step ``s``, against the last result of ``apply``, that changed the gradient by ``y``.

        ``rho`` is ``1 / (s·y)``, or 0 to learn nothing.
        """
        along = self.white * (rho.sqrt() / torch.linalg.vector_norm(self.white, dim=-1, keepdim=True))
        change = torch.bmm(y, self.root)
        # BFGS soon mends a matrix that is too large, but one that is too small only a direction at a time. So it is
        # scaled up whenever the step shows it to be (Al-Baali 1998), as after a start beside a pole.
        growth = (rho * dot(change, change)).rsqrt_().nan_to_num_(1, 1).clamp_(1, MOST_GROWTH)
        self.root.mul_(growth)
        self.root.addcmul_(s.mT, torch.addcmul(along, change, growth * rho).nan_to_num_(0, 0, 0), value=-1)

    def forget(self, islands: Tensor, rate: float) -> None:
        """Enlarge the matrix. Each kink that is crossed shrinks it, and old kinks would soon stifle the steps."""
        self.root *= torch.where(islands, 1 + rate / 2, 1.0)


class LBFGSMemory(InverseHessian):
    """``(I - WᵀY) scale (I - YᵀW) + WᵀDW``: the compact form, with its triangular solve folded into ``W``."""

    @staticmethod
    def init(scale: Tensor, n: int) -> dict[str, Any]:
        rows = scale.new_zeros(len(scale), MEMORY, n)
        return {"scale": scale, "w": rows, "y": rows, "d": scale.new_zeros(len(scale), 1, MEMORY), "slot": 0}

    def __init__(self, state: dict[str, Any]) -> None:
        state.update({name: state[name].clone() for name in "wyd"})
        self.state, self.w, self.y, self.d = state, state["w"], state["y"], state["d"]

    def apply(self, g: Tensor) -> Tensor:
        a = torch.bmm(g, self.w.mT)
        r = torch.baddbmm(g, a, self.y, alpha=-1) * self.state["scale"]
        return torch.baddbmm(r, torch.baddbmm(a * self.d, r, self.y.mT, alpha=-1), self.w)

    def learn(self, s: Tensor, y: Tensor, rho: Tensor) -> None:
        state, row, product = self.state, rho * s, dot(s, y)
        self.w.addcmul_(torch.bmm(self.w, y.mT), row, value=-1)
        slot = slice(state["slot"], state["slot"] + 1)
        self.w[:, slot] = row
        self.y[:, slot] = y
        self.d[..., slot] = product
        state["scale"] = torch.where(rho > 0, product / dot(y, y), state["scale"])
        state["slot"] = slot.stop % MEMORY

    def forget(self, islands: Tensor, rate: float) -> None:
        """A limited memory forgets by itself."""


def kind_for(n: int) -> type[InverseHessian]:
    return InverseHessian if n <= DENSE else LBFGSMemory


def numbers_for(n: int) -> int:
    """How many numbers an island keeps."""
    return n * (n if n <= DENSE else 2 * MEMORY)
