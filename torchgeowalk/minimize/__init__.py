"""Global minimisation: ``anneal``, the solvers that it restarts, and the archive of their minima."""

from torchgeowalk.minimize.anneal import anneal
from torchgeowalk.minimize.bfgs import descend
from torchgeowalk.minimize.maximum import Max
from torchgeowalk.minimize.result import History, LocalMinimum, Minimum

__all__ = ["History", "LocalMinimum", "Max", "Minimum", "anneal", "descend"]
