"""What the laws share: their arguments, their validation, and their batch shapes."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchgeowalk import checks
from torchgeowalk.distributions.support import Support, require
from torchgeowalk.manifolds import Manifold


class ManifoldDistribution(Distribution):
    """A law on a manifold, with a density against the Riemannian volume.

    Parameters are read at each call, so a law follows an optimizer's steps.
    """

    manifold: Manifold

    def __init__(self, manifold: Manifold, batch_shape: Sequence[int], validate_args: bool | None) -> None:
        self.manifold = manifold
        super().__init__(torch.Size(batch_shape), torch.Size(manifold.shape), validate_args=False)
        self._validate_args = Distribution._validate_args if validate_args is None else validate_args

    @property
    def support(self) -> Support:
        return Support(self.manifold)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """The same law with a larger batch shape. Nothing is copied or computed again for each new row."""
        old, new = tuple(self.batch_shape), tuple(batch_shape)
        if len(new) < len(old) or any(a not in (1, b) for a, b in zip(old[::-1], new[::-1], strict=False)):
            raise ValueError(f"batch_shape must be a shape to which {old} broadcasts, got {new}.")
        expanded = copy.copy(self) if _instance is None else _instance
        if _instance is not None:
            vars(expanded).update(vars(self))
        expanded._batch_shape = torch.Size(new)
        return expanded

    @property
    def _log_volume(self) -> float:
        assert self.manifold.log_volume is not None
        return self.manifold.log_volume

    def _checks(self, x: Tensor) -> bool:
        """Whether to validate, which reads from the device."""
        return self._validate_args and not torch.compiler.is_compiling() and not x.is_meta

    def _point(self, value: Any) -> Tensor:
        """The argument of ``log_prob``, with its shape checked, and if validation is on its values."""
        x = value if isinstance(value, Tensor) else checks.tensor("value", value).to(self._device)
        self.manifold._assert_check_shape(x.shape, "value")
        if x.is_complex() and not self.manifold.is_complex:
            raise TypeError(f"value is complex, but the points of {self.manifold} are real.")
        broadcast(value=x.shape[: x.ndim - len(self.event_shape)], law=self.batch_shape)
        if self._checks(x):
            require("value", x, self.support)
        return x

    @property
    def _device(self) -> torch.device:
        raise NotImplementedError


class ParametricDistribution(ManifoldDistribution):
    """One with tensors for parameters. It computes in float64, which autocast and TF32 leave alone."""

    def __init__(self, manifold: Manifold, validate_args: bool | None, **parameters: Tensor) -> None:
        #: As they were given, and not broadcast, so that what rows share is computed once.
        self._given = parameters
        self.manifold = manifold
        rules = self.arg_constraints
        shapes = {name: x.shape[: x.ndim - rules[name].event_dim] for name, x in parameters.items()}
        super().__init__(manifold, broadcast(**shapes), validate_args)
        for name, x in parameters.items():
            if self._checks(x):
                require(name, x, rules[name])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(on {self.manifold}, batch_shape={tuple(self.batch_shape)})"

    @property
    def _dtype(self) -> torch.dtype:
        """Of results. Half precision cannot hold a point of a manifold, so it gives float32."""
        dtype = torch.float32
        for x in self._given.values():
            dtype = torch.promote_types(dtype, x.dtype)
        return dtype

    @property
    def _device(self) -> torch.device:
        return next(iter(self._given.values())).device

    def _parameter(self, name: str) -> Tensor:
        x = self._given[name]
        return x.expand(self.batch_shape + x.shape[x.ndim - self.arg_constraints[name].event_dim :])

    def _per_law(self, values: Tensor) -> Tensor:
        return values.to(self._dtype).expand(self.batch_shape)

    def _points_per_law(self, points: Tensor) -> Tensor:
        return points.to(self._dtype).expand(self.batch_shape + self.event_shape)

    def log_prob(self, value: Any) -> Tensor:
        """The log density against the Riemannian volume, at points ``(..., *shape)`` that broadcast with the batch."""
        x = self._point(value)
        density = self._log_ratio(x.double()) - self._log_volume
        dtype = torch.promote_types(self._dtype, x.dtype) if isinstance(value, Tensor) else self._dtype
        return density.to(dtype).expand(torch.broadcast_shapes(density.shape, self.batch_shape))

    def entropy(self) -> Tensor:
        """Against the Riemannian volume, shaped like the batch."""
        return self._per_law(self._log_volume - self._divergence_from_uniform())

    def _log_ratio(self, x: Tensor) -> Tensor:
        """The log density against the uniform law, in float64, at the nearest point of the manifold to ``x``."""
        raise NotImplementedError

    def _divergence_from_uniform(self) -> Tensor:
        """The mean of ``_log_ratio`` under this law."""
        raise NotImplementedError


def broadcast(**shapes: Sequence[int]) -> torch.Size:
    """The common batch shape of some named things."""
    try:
        return torch.broadcast_shapes(*shapes.values())
    except RuntimeError as error:
        listed = " and ".join(f"{tuple(shape)} of {name}" for name, shape in shapes.items())
        raise ValueError(
            f"The batch shapes {listed} do not broadcast. Give one value for each law, with no axis of size 1 left "
            f"at the end, or add axes to pair each with each."
        ) from error


def as_parameters(**values: Any) -> list[Tensor]:
    """Real floating-point tensors on one device. Numbers, lists and arrays follow the tensors, or torch's defaults."""
    tensors = [x for x in values.values() if isinstance(x, Tensor)]
    dtypes = [x.dtype for x in tensors if x.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32) if dtypes else torch.get_default_dtype()
    device = tensors[0].device if tensors else None
    result = []
    for name, value in values.items():
        if isinstance(value, int | float):
            value = torch.full((), value, dtype=dtype, device=device)
        x = value if isinstance(value, Tensor) else checks.tensor(name, value)
        if x.is_complex():
            raise TypeError(f"{name} must be real, got {x.dtype}.")
        if x is not value or not x.is_floating_point():
            x = x.to(device or torch.get_default_device(), dtype)
        if device is not None and x.device != device:
            if x.ndim:
                raise ValueError(f"{name} is on {x.device}, but the other parameter is on {device}. Move it there.")
            x = x.to(device)
        result.append(x)
    return result
