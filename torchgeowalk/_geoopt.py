"""geoopt, imported without the deprecation warnings that its use of ``torch.jit.script`` sets off."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    import geoopt

__all__ = ["geoopt"]
