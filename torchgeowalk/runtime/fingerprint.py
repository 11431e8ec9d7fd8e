"""What tells one problem from another: its numbers, and what its functions gave all over the space.

A function is known in two ways. The numbers that it combines with its argument are traced, which shows a change
anywhere, if it is torch code. And a sample of the run's own calls is kept, to be made again, which works for any code.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchgeowalk._compat import tree_leaves
from torchgeowalk.functions import Function, call

CALL_SPACING = 1.3  # sampled calls are spaced by this ratio: the first cover the space, later ones the walkers
POINTS_PER_CALL = 128  # at most, of each sampled call
MOST_NUMBERS = 2**19  # in all the points kept for a function, so that the file stays small
# Between machines and sizes of batch, values differ by up to so many epsilons of their variation and of their size.
ROUNDINGS, CONSTANT_ROUNDINGS = 1e3, 16
TYPICAL = 0.9  # the quantile of the variation that counts for every value; the largest may be a pole's
NOISE_MARGIN = 10  # a noisy function's values may differ by so many times the mean gap between two calls
FLIPS = 0.002  # the share of an oracle's answers that rounding may flip, on its boundary
CONSTANT_TOLERANCE = 1e-5  # relative: constants may themselves have been computed, in float32


Summary = tuple[float, float]


def summary(value: Any) -> Summary:
    """Of a number or a tensor: its size, and a sum that depends on the place of each entry."""
    flat = torch.as_tensor(value, dtype=torch.complex128, device="cpu").detach().to_dense().resolve_conj().flatten()
    flat = torch.view_as_real(flat).flatten().nan_to_num(0, math.pi, -math.pi)  # an absent bound is not a bound of 0
    return float(flat.abs().sum()), float(flat @ torch.arange(len(flat), dtype=flat.dtype, device="cpu").cos())


class _ConstantTracer(TorchFunctionMode):
    """Collects the summaries of the numbers and tensors that enter operations on ``x`` and on what follows from it."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.derived = {id(x): x}
        self.constants: set[Summary] = set()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if outputs and any(id(leaf) in self.derived for leaf in leaves):
            numbers = [leaf for leaf in leaves if isinstance(leaf, Tensor | int | float | complex)]
            self.constants.update(summary(leaf) for leaf in numbers if id(leaf) not in self.derived)
            self.derived.update((id(output), output) for output in outputs)
        return result


class Recorder:
    """Stands in for a user's function, and keeps a sample of its calls. It adds none."""

    def __init__(self, function: Function, batch: int | None) -> None:
        self.function = function
        self.axis = 0 if batch is None else 1
        self.calls = 0
        self.next_call = 1.0
        #: Points and their values, on the host.
        self.samples: list[tuple[Tensor, Tensor]] = []
        #: The number of points and the constants in each of the first two calls. What differs between them is noise.
        self.traces: list[tuple[int, list[Summary]]] = []

    def __call__(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.function(x)
        self.calls += 1
        if self.calls < self.next_call:
            return self.function(x)
        stride = max(1, math.ceil(x.shape[self.axis] / POINTS_PER_CALL), math.ceil(4 * x.numel() / MOST_NUMBERS))
        some = (slice(None),) * self.axis + (slice(None, None, stride),)
        points = x.detach()[some].to("cpu", copy=True)  # before the function can edit them
        if len(self.traces) < 2:
            values, constants = _trace(self.function, x)
            self.traces.append((x.shape[self.axis], constants))
        else:
            values = self.function(x)
        rows = torch.as_tensor(values, device="cpu").detach()
        if rows.shape[: self.axis + 1] == x.shape[: self.axis + 1]:  # if not, the caller is about to say so
            self.samples.append((points, rows[some].clone()))
        full = sum(kept.numel() for kept, _ in self.samples) > MOST_NUMBERS
        self.next_call = math.inf if full else CALL_SPACING * self.calls
        return values

    def state_dict(self) -> dict[str, Any]:
        return {"samples": list(self.samples), "traces": list(self.traces)}

    def repeats(self, saved: dict[str, Any], device: torch.device, tolerance: float) -> bool:
        """Whether the function is as it was in the ``saved`` calls."""
        if not saved["samples"]:
            return True
        old, new = [], []
        for (points, _), (count, constants) in zip(saved["samples"], saved["traces"], strict=False):
            x = points.index_select(self.axis, torch.arange(count, device="cpu") % points.shape[self.axis]).to(device)
            old.append(constants)
            new.append(_trace(self.function, x)[1])
        if len(old) == 2 and not (_steady_within(old, new, tolerance) and _steady_within(new, old, tolerance)):
            return False

        def evaluate(points: Tensor) -> Tensor:
            return torch.as_tensor(self.function(points.to(device, copy=True)), device="cpu").flatten()

        before = torch.cat([values.flatten() for _, values in saved["samples"]])
        now = torch.cat([evaluate(points) for points, _ in saved["samples"]])
        if before.dtype == torch.bool:
            return bool((before != now).double().mean() <= FLIPS)
        if _agree(before, now, x.dtype):
            return True
        again = torch.cat([evaluate(points) for points, _ in saved["samples"]])
        return _agree(before, now, x.dtype, noise=(now - again).abs().nan_to_num(0, 0).double().mean())


def _trace(function: Function, x: Tensor) -> tuple[Tensor, list[Summary]]:
    with _ConstantTracer(x) as tracer:
        values = function(x)
    return values, sorted(tracer.constants)


def _steady_within(calls: list[list[Summary]], others: list[list[Summary]], tolerance: float) -> bool:
    """Whether each constant that is in both ``calls`` is in one of the ``others``."""
    known = {*others[0], *others[1]}
    return all(any(_close(old, new, tolerance) for new in known) for old in set(calls[0]) & set(calls[1]) - known)


def _close(old: Summary, new: Summary, tolerance: float) -> bool:
    return all(abs(a - b) <= tolerance * old[0] for a, b in zip(old, new, strict=True))


def _agree(before: Tensor, now: Tensor, dtype: torch.dtype, noise: Tensor | float = 0.0) -> bool:
    eps = max(torch.finfo(kind).eps for kind in (dtype.to_real(), now.dtype) if kind.is_floating_point)
    old = before.double().nan_to_num(0, 0, 0)
    gaps = (old - now.double().nan_to_num(0, 0, 0)).abs()
    if noise:
        return bool(gaps.mean() <= NOISE_MARGIN * noise)
    variation = (old - old.median()).abs()  # a large constant must not hide a change
    rounding = eps * (ROUNDINGS * (variation + variation.quantile(TYPICAL)) + CONSTANT_ROUNDINGS * old.abs())
    return bool(((gaps <= rounding) & (before.isfinite() == now.isfinite())).all())


class Fingerprint:
    """Of one call's problem. Regions come before the function, which must not be called outside them."""

    def __init__(self, target: Any, numbers: dict[str, list[Any]], recorders: dict[str, Recorder]) -> None:
        self.target = target
        self.numbers = {name: [summary(value) for value in values] for name, values in numbers.items()}
        self.recorders = recorders
        self.inherited: dict[str, Any] = {}

    def stop_recording(self) -> None:
        for recorder in self.recorders.values():
            recorder.next_call = math.inf

    def state_dict(self) -> dict[str, Any]:
        functions = {name: recorder.state_dict() for name, recorder in self.recorders.items()}
        for name, old in self.inherited.get("functions", {}).items():
            functions[name] = max(old, functions[name], key=lambda state: len(state["samples"]))
        return self.inherited | {"numbers": self.numbers, "functions": functions}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.inherited = saved

    @torch.no_grad()
    def difference(self, saved: dict[str, Any], tolerance: float = CONSTANT_TOLERANCE) -> str | None:
        """The name of something in which the problem is not the ``saved`` one."""
        for name, old in saved.get("numbers", {}).items():
            new = self.numbers[name]
            if len(old) != len(new) or not all(_close(a, b, tolerance) for a, b in zip(old, new, strict=True)):
                return name
        for name, old in saved.get("functions", {}).items():
            if name not in self.recorders or not self.recorders[name].repeats(old, self.target.beta.device, tolerance):
                return name
        if "walkers" in saved and not self._same_at_walkers(**saved["walkers"]):
            return f"region or {self.target.name}"
        return None

    def _same_at_walkers(self, points: Tensor, values: Tensor) -> bool:
        """All that versions 1 and 2 knew: at some walkers, the function's value or 1, plus the region's mean level."""
        target = self.target
        x = points.to(target.beta.device)
        if not target.inside(x).all():
            return False
        levels = target.region.levels(x).mean(-1) if target.region is not None and target.region.has_levels else 0
        if target.function is None:
            return _agree(values.flatten(), (1 + levels + 0 * values.to(x.device)).cpu().flatten(), x.dtype)
        function = self.recorders[target.name].function
        now, again = (call(target.name, function, x, target.manifold.ndim, target.batch) + levels for _ in range(2))
        return _agree(values.flatten(), now.cpu().flatten(), x.dtype, float((now - again).abs().nan_to_num().mean()))
