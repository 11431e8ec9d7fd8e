"""Ours beside the peers, on problems with known answers. Run them with scripts/benchmark."""
