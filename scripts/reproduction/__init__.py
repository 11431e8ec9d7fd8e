"""Experiments on the claims of Goyal and Shetty (2019)."""
