"""What ``AnnealedLangevin`` keeps for one parameter."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.manifolds.momentum import GeodesicMomentum, Momentum
from torchgeowalk.optim.parameters import Slot, is_sharded, local, working
from torchgeowalk.optim.walls import momentum_within

SAMPLE = 2048  # entries of each parameter, on which distances are measured to a few percent
SCATTER = 2654435761  # a prime, whose multiples spread those entries over rows and columns
LARGEST_STACKED = 2**18  # entries; a larger matrix fills a device by itself, and copying it would only cost memory
FUSED = ("cpu", "cuda", "mps", "xpu")  # the kinds of device that have a fused Adam


class Operands(NamedTuple):
    """The tensors that a step edits in place. If they are copies, ``store`` puts them back."""

    point: Tensor
    gradient: Tensor
    average: Tensor
    square: Tensor
    remainder: Tensor | None
    store: Callable[[], None] | None


class Member:
    """A parameter with its group, the way that it steps, and its state, which is made or brought up to date here.

    The state has Adam's ``step``, ``exp_avg`` and ``exp_avg_sq``; in half precision a ``remainder``; and for the
    default temperature ``anchor``, ``kick``, ``distance`` and ``amplitude``. Its keys and shapes never change, since
    ``torch.distributed.checkpoint`` loads into those of a new optimizer.
    """

    def __init__(self, slot: Slot, group: dict[str, Any], state: dict[str, Any], sampling: bool) -> None:
        parameter = slot.parameter
        self.slot, self.group, self.state = slot, group, state
        self.dtype, self.device = parameter.dtype, parameter.device
        self.momentum: Momentum = slot.manifold.momentum()
        if slot.region is not None:
            self.momentum = momentum_within(slot.region, sampling)
        elif sampling:
            self.momentum = GeodesicMomentum(self.momentum.manifold)
        self.elementwise = slot.plain and not sampling
        self.fusable = self.elementwise and self.device.type in FUSED
        sharded = is_sharded(parameter)
        #: Whether each rank steps its own shard. Other sharded parameters are gathered, and their state is whole.
        self.local = sharded and self.elementwise and not parameter.is_complex()
        #: Whether the parameter is laid out as the manifold's points are.
        self.direct = not sharded and not slot.transposed and parameter.shape == slot.manifold.shape
        #: Whether rows can be stepped apart from the others. Sampling moves them all.
        self.has_rows = self.direct and not sampling and self.momentum.manifold.ndim < parameter.ndim
        #: Whether its step must stay out of a compiled graph, as it branches on values or draws noise.
        self.eager = sampling or slot.region is not None
        stackable = not self.eager and slot.manifold.size <= LARGEST_STACKED
        kind = (
            "elementwise" if self.elementwise else (self.momentum.key, slot.manifold.shape) if stackable else id(self)
        )
        #: Members whose keys are equal can share a batch.
        self.key = slot.group, self.dtype, self.device, kind
        # A change of manifold or of mode leaves averages that mean something else.
        layout = zlib.crc32(f"{type(self.momentum).__name__} {slot.manifold.shape} {slot.manifold.dim}".encode())
        if state.get("layout") != layout:
            self._start(layout, sampling)
        self._follow()

    def _start(self, layout: int, sampling: bool) -> None:
        slot, state = self.slot, self.state
        old = dict(state)
        state.clear()
        x = slot.checked()
        like = slot.parameter.detach() if self.local else x
        average = torch.zeros_like(like, dtype=x.dtype)
        if sampling:
            square = x.real.new_zeros(())
        else:
            square = average.clone() if slot.plain else self.momentum.blend(x, average, average, 0.0)[1].clone()
        state.update(layout=layout, step=0, exp_avg=average, exp_avg_sq=square)
        self._follow()
        if not slot.plain:
            self.write(x)
        anchor = sampled(x)
        state.update(anchor=anchor, kick=torch.zeros_like(anchor), distance=0.0, amplitude=0.0)
        if "velocity" in old:
            self._migrate(old, x, sampling)

    def _migrate(self, old: dict[str, Any], x: Tensor, sampling: bool) -> None:
        """Format 1 kept the last step, and the second moment with its bias corrected."""
        (beta1, beta2), lr, step = self.group["betas"], float(self.group["lr"]), old["step"]
        square = old["square"].to(x.real)
        rate = lr**0.5 if sampling else lr
        size = square.sqrt() * (-(1 - beta1**step) / rate if lr else 0.0)
        self._store("exp_avg", self.momentum.stored(x, old["velocity"].to(x) * size))
        self._store("exp_avg_sq", square if sampling else square * (1 - beta2**step))
        self.state["step"] = step

    def _follow(self) -> None:
        """Give the state the parameter's present device and precision."""
        state, dtype = self.state, working(self.dtype.to_real())
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = value.to(self.device, dtype.to_complex() if value.is_complex() else dtype)
        if dtype == self.dtype.to_real():
            state.pop("remainder", None)
        elif "remainder" not in state:
            state["remainder"] = torch.zeros_like(state["exp_avg"])

    def whole(self, name: str) -> Tensor:
        """A tensor of the state, gathered from all ranks."""
        return self.slot.view(self.state[name]) if self.local else self.state[name]

    def _store(self, name: str, value: Tensor) -> None:
        local(self.state[name]).copy_(self.slot.shard(value) if self.local else value)

    def read(self) -> Tensor:
        """The value, with what half precision has rounded away."""
        x = self.slot.read()
        return x + self.whole("remainder") if "remainder" in self.state else x

    def write(self, x: Tensor) -> None:
        self.slot.write(x)
        if "remainder" in self.state:
            self._store("remainder", x - self.slot.read())

    def displacement(self) -> Tensor:
        """Of the sampled entries, since the last call."""
        before = self.state["anchor"]
        self.state["anchor"] = sampled(self.read())
        return self.state["anchor"] - before

    def operands(self, gradient: Tensor) -> Operands:
        slot, state = self.slot, self.state
        x, m, v, remainder = slot.parameter, state["exp_avg"], state["exp_avg_sq"], state.get("remainder")
        if gradient.is_sparse:
            if self.has_rows and gradient.sparse_dim() == 1 and not self.group["weight_decay"]:
                return _rows(gradient.coalesce(), x.detach(), m, v, remainder)
            gradient = gradient.to_dense()
        if self.direct:
            return Operands(x, gradient, m, v, remainder, None)
        if self.local:
            gradient = gradient.redistribute(placements=x.placements)  # type: ignore[attr-defined]
            remainder = None if remainder is None else local(remainder)
            return Operands(local(x), local(gradient), local(m), local(v), remainder, None)
        point = slot.view(x.detach()).clone()
        return Operands(point, slot.view(gradient), m, v, remainder, lambda: slot.write(point))


def _rows(gradient: Tensor, x: Tensor, m: Tensor, v: Tensor, remainder: Tensor | None) -> Operands:
    rows = gradient.indices()[0]
    wholes = [x, m, v] if remainder is None else [x, m, v, remainder]
    parts = [whole.index_select(0, rows) for whole in wholes]

    def store() -> None:
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)

    return Operands(parts[0], gradient.values(), parts[1], parts[2], None if remainder is None else parts[3], store)


def sampled(x: Tensor) -> Tensor:
    """A fixed choice of distinct entries."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.flatten()[torch.arange(min(x.numel(), SAMPLE), device=x.device) * SCATTER % x.numel()]
