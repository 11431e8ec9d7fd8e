"""Checks for a manifold, a region or a kernel of your own. The library's tests use the same ones.

Each returns nothing, or raises an ``AssertionError`` that names the property that failed.
"""

from torchgeowalk.testing.kernel import check_kernel
from torchgeowalk.testing.manifold import check_manifold
from torchgeowalk.testing.region import check_region

__all__ = ["check_kernel", "check_manifold", "check_region"]
