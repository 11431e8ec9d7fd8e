"""Gauss-Legendre rules."""

import numpy
import torch
from torch import Tensor

from torchgeowalk.manifolds.linalg import Constant


class GaussLegendre:
    """A rule on [0, 1]."""

    def __init__(self, size: int) -> None:
        nodes, weights = numpy.polynomial.legendre.leggauss(size)
        self.table = Constant(torch.from_numpy(numpy.stack([(nodes + 1) / 2, weights / 2])))

    def like(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes and the weights, in the dtype and on the device of ``x``."""
        table = self.table.like(x)
        return table[0], table[1]
