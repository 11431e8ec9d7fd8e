"""``gw.anneal``: the searches, shared out and restarted until they agree."""

from torchgeowalk.annealing.anneal import anneal
from torchgeowalk.annealing.minimum import History, LocalMinimum, Minimum

__all__ = ["History", "LocalMinimum", "Minimum", "anneal"]
