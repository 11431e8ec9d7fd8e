"""What a user's function does with tensors that require gradients, including what autograd does not record."""

import contextlib
import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchgeowalk._compat import tree_leaves, tree_map_only

DETACHING = {"detach", "data"}
TO_PYTHON = {"item", "float_scalar", "complex_scalar", "tolist", "numpy", "array"}
#: These hand a tensor's values on without its graph.
_ESCAPING = {*TO_PYTHON, "tensor", "as_tensor", "new_tensor"}
#: Discontinuous with floating-point results. So is any operation that gives bools or integers.
JUMPING = {
    *("sign", "sgn", "copysign", "heaviside", "threshold", "hardshrink", "atan2", "arctan2", "angle"),
    *("floor", "ceil", "round", "trunc", "fix", "frac", "remainder", "fmod", "mod", "rmod", "imod"),
    *("floor_divide", "floordiv", "rfloordiv", "ifloordiv"),
}
#: Continuous, with a slope that jumps.
KINKED = {
    *("abs", "absolute", "relu", "relu6", "leaky_relu", "prelu", "hardtanh", "l1_loss"),
    *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "max", "min", "amax", "amin"),
}
#: With the place of the divisor. A quotient jumps where that passes through zero, as ``u / u.abs()`` does.
_DIVIDING = {"div": 1, "divide": 1, "true_divide": 1, "truediv": 1, "rdiv": 0, "rtruediv": 0, "reciprocal": 0}
#: These read only the shape, dtype or device of their arguments after the first.
_FORMATTING = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_NUDGE = 0.25  # added to an escaped value, both absolutely and relatively, to see whether anything depends on it
_ROUNDING = 64  # units in the last place by which two evaluations may differ and still be the same


class _Origin(enum.IntEnum):
    FIXED, DETACHED, PARAMETER = range(3)


class Trace(TorchFunctionMode):
    """Follows the tensors that require gradients through one evaluation.

    A *switch* is a discontinuous operation on values that depend on them. An *escape* takes such values out of
    autograd's sight.

    Args:
        replay: The switches of another evaluation, whose results then stand in for this one's.
        nudge: Whether to alter every value that escapes.
    """

    def __init__(self, replay: Sequence[Tensor] = (), nudge: bool = False) -> None:
        super().__init__()
        self.replay, self.nudge = replay, nudge
        #: The tensors from outside that require gradients, and were used.
        self.sources: list[Tensor] = []
        self.switches: list[Tensor] = []
        self._quotients: set[int] = set()
        self.operations: set[str] = set()
        #: The most values that one operation with a kink made from them.
        self.kinks = 0
        #: Whether anything escaped, and whether it did so with gradients on. They are off in the ``forward`` of an
        #: ``autograd.Function``, which supplies its own derivative.
        self.escaped = self.lost = False
        self._origins = WeakIdKeyDictionary()

    def run(self, compute: Callable[[], Tensor]) -> Tensor:
        compiles = "torch._dynamo" in sys.modules  # a compiled function would hide its operations
        with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext(), self:
            result = compute()
        self._origin(result)
        return result

    def is_kinked(self, points: int) -> bool:
        """Whether a kink that moves with the sources may lie among so many points, as opposed to in a source alone."""
        try:
            discrete = [switch for index, switch in enumerate(self.switches) if index not in self._quotients]
            switches = [switch.flatten() for switch in discrete if switch.numel() >= points]
            return self.kinks >= points or any(bool((switch != switch[0]).any()) for switch in switches)
        except RuntimeError:  # they were made under vmap, and cannot be read outside it
            return True

    def _origin(self, tensor: Tensor) -> _Origin:
        if tensor.requires_grad and tensor not in self._origins:
            self.sources.append(tensor)
            self._origins[tensor] = _Origin.PARAMETER
        return _Origin.PARAMETER if tensor.requires_grad else self._origins.get(tensor, _Origin.FIXED)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(function), kwargs or {}
        self.operations.add(name)
        read = args[:1] if name in _FORMATTING else args[1:] if name.startswith("new_") else (args, kwargs)
        inputs = [] if name.endswith("_like") else _tensors(read)
        origin = max(map(self._origin, inputs), default=_Origin.FIXED)
        if origin and name in _ESCAPING and not (name == "as_tensor" and isinstance(args[0], Tensor)):
            return self._escape(function, args, kwargs)
        result = function(*args, **kwargs)
        if origin == _Origin.PARAMETER:
            jumps = name in JUMPING or kwargs.get("rounding_mode") is not None
            for output in _tensors(result):
                if jumps or not _continuous(output):
                    self._switch(output)
                elif self._divides_pointwise(name, args, output):
                    self._quotients.add(len(self.switches))
                    self._switch(output)
                elif name in KINKED:
                    self.kinks = max(self.kinks, output.numel())
        for output in _tensors(args[0] if name == "setitem" else result):
            kept = min(origin, _Origin.DETACHED) if name in DETACHING else origin
            self._origins[output] = kept if _continuous(output) else _Origin.FIXED
        return result

    def _divides_pointwise(self, name: str, args: Any, output: Tensor) -> bool:
        """Whether each entry has a divisor of its own, which depends on the parameters."""
        divisor = args[_DIVIDING[name]] if len(args) > _DIVIDING.get(name, len(args)) else None
        if not isinstance(divisor, Tensor) or self._origin(divisor) != _Origin.PARAMETER:
            return False
        return divisor.numel() == output.numel() > 1

    def _switch(self, output: Tensor) -> None:
        index = len(self.switches)
        if index < len(self.replay) and self.replay[index].shape == output.shape:
            output.copy_(self.replay[index])
        self.switches.append(output.detach().clone())

    def _escape(self, function: Any, args: Any, kwargs: Any) -> Any:
        self.escaped = True
        self.lost |= torch.is_grad_enabled()
        nudge = self.nudge and torch.is_grad_enabled()

        def released(tensor: Tensor) -> Tensor:
            value = tensor.detach()
            moves = nudge and self._origin(tensor)
            return value + _NUDGE * (1 + value.abs()) if moves else value

        return function(*tree_map_only(Tensor, released, args), **kwargs)


def traced(compute: Callable[[], Tensor]) -> tuple[Tensor, Trace, bool]:
    """The result, its trace, and whether it depends on a value that escaped. One that is only logged does no harm."""
    trace = Trace()
    result = trace.run(compute)
    return result, trace, trace.lost and depends_on_escapes(compute, result)


def depends_on_escapes(compute: Callable[[], Tensor], result: Tensor) -> bool:
    """Whether ``compute`` gives something other than ``result`` once the values that escape are altered."""
    trace = Trace(nudge=True)
    try:
        with numpy.errstate(all="ignore"):
            other = trace.run(compute)
    except Exception:  # the altered value was used, and was out of range
        return True
    rounding = _ROUNDING * torch.finfo(result.dtype).eps if _continuous(result) else 0
    return trace.lost and not torch.allclose(other, result, rtol=rounding, atol=0, equal_nan=True)


def _name(function: Any) -> str:
    """One name for a function, its method, its operator and its in-place form."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "")
    return name.strip("_") + ("_scalar" if name in ("__float__", "__complex__") else "")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
