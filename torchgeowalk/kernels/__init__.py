"""The moves of a walker. Pass one as ``kernel=``; by default the run picks."""

from torchgeowalk.kernels.base import Info, Kernel
from torchgeowalk.kernels.hamiltonian import Hamiltonian
from torchgeowalk.kernels.slice import HitAndRun, Slice
from torchgeowalk.kernels.walk import GeodesicWalk

__all__ = ["GeodesicWalk", "Hamiltonian", "HitAndRun", "Info", "Kernel", "Slice"]
