from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.distributions.base import ManifoldDistribution
from torchgeowalk.gradients.attach import FIXED_MANIFOLD, refusal
from torchgeowalk.manifolds import Manifold


class Uniform(ManifoldDistribution):
    """The normalised Riemannian volume of a compact manifold. On a group it is the Haar measure.

    Args:
        manifold: Any whose volume is known and finite. The event shape is that of its points.
        batch_shape: Of as many copies of the law.
        dtype, device: Of draws. By default the manifold's, or else torch's.
        validate_args: Whether ``log_prob`` checks that its points are on the manifold.

    Example:
        >>> import torchgeowalk as gw
        >>> Uniform(gw.Stiefel(5, 2)).sample((10,)).shape
        torch.Size([10, 5, 2])

    References:
        Chikuse (2003), Statistics on Special Manifolds, Springer.
    """

    arg_constraints: dict[str, Any] = {}
    has_rsample = True

    def __init__(
        self,
        manifold: Manifold,
        batch_shape: Sequence[int] = (),
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(manifold, Manifold):
            raise TypeError(
                f"manifold must be a manifold such as gw.Sphere(3), got {manifold!r}. Convert a geoopt one with "
                f"gw.from_geoopt(manifold, shape). For a region, use gw.Gibbs with a log_prob of 0."
            )
        if not manifold.compact:
            raise ValueError(
                f"manifold must have a volume that is known and finite, but that of {manifold} is {manifold.volume}. "
                f"Use gw.Gibbs, with a density or on a bounded region."
            )
        like = torch.empty(0, dtype=dtype or manifold.dtype, device=device or manifold.device)
        if like.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
            raise TypeError(f"dtype must be torch.float32 or torch.float64, got {like.dtype}.")
        self._like = like.real if like.is_complex() else like
        super().__init__(manifold, batch_shape, validate_args)

    def __repr__(self) -> str:
        return f"Uniform({self.manifold}, batch_shape={tuple(self.batch_shape)})"

    @property
    def _device(self) -> torch.device:
        return self._like.device

    @property
    def mode(self) -> Tensor:
        """Every point is a mode. This is always the same one."""
        point = self.manifold.current().base_point(self._like.dtype, self._device)
        return self._guarded(point).expand(self.batch_shape + self.event_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        manifold = self.manifold.current()
        z = self._like.new_empty((*sample_shape, *self.batch_shape, manifold.uniform_size)).normal_()
        if z.is_meta:  # which has no autocast to turn off
            return manifold.uniform(z)
        with torch.autocast(z.device.type, enabled=False):
            return self._guarded(manifold.uniform(z))

    def log_prob(self, value: Any) -> Tensor:
        x = self._point(value)
        shape = torch.broadcast_shapes(x.shape[: x.ndim - len(self.event_shape)], self.batch_shape)
        dtype = torch.promote_types(self._like.dtype, x.real.dtype) if isinstance(value, Tensor) else self._like.dtype
        return -self._entropy_like(x.new_empty(0, dtype=dtype)).expand(shape)

    def entropy(self) -> Tensor:
        return self._entropy_like(self._like).expand(self.batch_shape)

    def _entropy_like(self, like: Tensor) -> Tensor:
        return self._guarded(like.new_full((), self._log_volume))

    def _guarded(self, x: Tensor) -> Tensor:
        """With a backward that raises if the manifold has a curvature or a scale that is being learned."""
        sources = self.manifold.learnable() if torch.is_grad_enabled() else []
        return x + refusal(x.real, FIXED_MANIFOLD, sources) if sources else x
