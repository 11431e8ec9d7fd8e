"""A closure as a function of many candidate values of its parameters."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchgeowalk._compat import foreach_copy_
from torchgeowalk.optim import buffers
from torchgeowalk.optim.base import FullPrecision
from torchgeowalk.optim.vectorize import PlainDropout, call_vectorized

#: How many candidates ``vectorize=True`` is checked on.
CHECKED = 5
#: The share of their range by which its losses may differ from those of separate calls, beyond rounding.
MISMATCH = 0.01
STALE = (
    "The closure gave back the very same {} for every candidate, so it ignores the parameters. It must compute the "
    "loss afresh: pass `lambda: loss_fn(model(x), y)`, not `lambda: loss`."
)


class Skip(Exception):
    """The closure returned ``None``, which asks for no step."""


class Findings:
    """What is learned about a closure once, and holds for later steps."""

    modules: list[nn.Module] | None = None
    vectorizes = False
    varies = False


class Trial:
    """One step's calls of a closure. The first candidate scored must be the parameters' present value.

    All candidates see the same random numbers and the same buffers. On leaving, the parameters hold what was given to
    ``keep``, and buffers and ``.grad`` are as one call would have left them. After an exception, all is as it was.
    """

    def __init__(
        self,
        closure: Callable[[], Any],
        parameters: Sequence[Tensor],
        precision: FullPrecision,
        findings: Findings,
        *,
        seed: int,
        vectorize: bool,
        shared: bool,
    ) -> None:
        self.closure, self.parameters, self.precision, self.findings = closure, parameters, precision, findings
        self.seed, self.vectorize, self.shared = seed, vectorize, shared
        # Values are copied into the parameters' own memory, which the user's views and DDP's buckets refer to.
        self.memory = [parameter.detach() for parameter in parameters]
        self.devices = {parameter.device for parameter in parameters if not parameter.is_cpu}
        self.started, self.evaluations = False, 0
        self.before: buffers.Snapshot = []
        self.after: buffers.Snapshot = []
        #: Of the loss that the closure returns.
        self.dtype = torch.float64

    def __enter__(self) -> Self:
        self.original = self.kept = [value.clone() for value in self.memory]
        self.gradients = [parameter.grad for parameter in self.parameters]
        self.outer_cpu = torch.get_rng_state()
        self.outer = {device: torch.get_device_module(device).get_rng_state(device) for device in self.devices}
        self.inner = {device: torch.Generator(device).manual_seed(self.seed).get_state() for device in self.devices}
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        foreach_copy_(self.memory, self.original if failure else self.kept)
        buffers.restore(self.before if failure else self.after)
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        torch.set_rng_state(self.outer_cpu)
        for device, state in self.outer.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def keep(self, values: Sequence[Tensor]) -> None:
        self.kept = list(values)

    def score(self, batches: Sequence[Tensor]) -> Tensor:
        """Losses ``(n,)`` in float64, for each parameter's values ``(n, *shape)``. A missing loss is NaN."""
        device, self.evaluations = batches[0].device, self.evaluations + len(batches[0])
        batches = [batch.to(value) for batch, value in zip(batches, self.memory, strict=True)]
        self.precision.switch(grad=True, autocast=True)
        try:
            losses = self._all_at_once(batches) if self.vectorize else self._one_by_one(batches)
        finally:
            self.precision.switch(grad=False, autocast=False)
        losses = losses.to(device, torch.float64, copy=True)
        if self.shared:
            torch.distributed.all_reduce(losses)
            losses /= torch.distributed.get_world_size()
        return losses

    def _rewind(self) -> None:
        torch.default_generator.manual_seed(self.seed)
        for device, state in self.inner.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self.before:
            buffers.restore(self.before)
        torch.clear_autocast_cache()

    def _call(self, values: Sequence[Tensor]) -> Any:
        foreach_copy_(self.memory, values)  # type: ignore[arg-type]
        self._rewind()
        return self.closure()

    def _first(self, call: Callable[[], Any]) -> Any:
        """Make the step's first call, and note what it changes."""
        self.started = True
        self._rewind()
        if self.findings.modules is None:
            found: dict[int, nn.Module] = {}
            with buffers.modules_called(found) as self.before:
                result = call()
        else:
            self.before = buffers.snapshot(self.findings.modules)
            result = call()
        self.before, self.after = buffers.changes(self.before)
        self.gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        if self._on_any_rank(result is None):
            raise Skip
        if self.findings.modules is None:
            self.findings.modules = list(found.values())
        return result

    def _on_any_rank(self, fact: bool) -> bool:
        if not self.shared:
            return fact
        count = torch.tensor(int(fact), device=self.memory[0].device)
        torch.distributed.all_reduce(count)
        return bool(count)

    def _one_by_one(self, batches: Sequence[Tensor]) -> Tensor:
        losses: list[Any] = []
        same, first = True, None
        for values in zip(*[batch.unbind() for batch in batches], strict=True):
            loss = self._call(values) if self.started else self._first(self.closure)
            first = first if losses else loss
            same &= loss is first
            losses.append(self._read(loss))
        self.dtype = first.dtype if isinstance(first, Tensor) and first.is_floating_point() else torch.float64
        if all(type(loss) is float for loss in losses):
            result = torch.tensor(losses, dtype=torch.float64, device="cpu")
        else:
            device = self.memory[0].device
            result = torch.stack([torch.as_tensor(loss, dtype=torch.float64, device=device) for loss in losses])
        if not self.findings.varies and len(losses) > 1:
            self.findings.varies = True
            if same and (result == result[0]).all():
                if isinstance(first, Tensor):
                    self.findings.varies = False
                    raise ValueError(STALE.format("tensor"))
                # A literal, such as the 1.0 of a plateau, is also one object, so this cannot be an error.
                warnings.warn(STALE.format("number") + " If the loss is only flat here, ignore this.", stacklevel=2)
        return result

    @staticmethod
    def _read(loss: Any) -> float | Tensor:
        """A copy, since the loss may be a view of a parameter. One on an accelerator stays there."""
        if isinstance(loss, Tensor):
            if loss.numel() == 1 and not loss.is_complex():
                return float(loss.item()) if loss.is_cpu else loss.detach().reshape(()).clone()
            raise ValueError(
                f"The closure must return one real number, got a {loss.dtype} tensor of shape {tuple(loss.shape)}. "
                f"Reduce it, as with loss.mean()."
            )
        if loss is None:
            return math.nan
        if isinstance(loss, numbers.Real) or getattr(loss, "size", None) == 1:
            return float(loss.item() if hasattr(loss, "item") else loss)
        raise TypeError(f"The closure must return the loss, as a tensor, a number or None; got {loss!r:.80}.")

    def _all_at_once(self, batches: Sequence[Tensor]) -> Tensor:
        expected = None
        if not self.findings.vectorizes and len(batches[0]) > 1:
            with PlainDropout():
                expected = self._one_by_one([batch[:CHECKED] for batch in batches])
            foreach_copy_(self.memory, self.original)

        def call() -> Any:
            return call_vectorized(self.closure, self.parameters, batches)

        if self.started:
            self._rewind()
            losses = call()
        else:
            losses = self._first(call)
            if self.before:  # the batched call cannot move running statistics, so one plain call does
                self._first(self.closure)
        if losses is None:
            return torch.full((len(batches[0]),), math.nan)
        self.dtype = losses.dtype if losses.is_floating_point() else torch.float64
        if expected is not None:
            self._compare(losses[:CHECKED].detach().to(expected), expected)
        return losses.detach()

    def _compare(self, losses: Tensor, expected: Tensor) -> None:
        """By the median, since rounding may tip one candidate over a step of a loss such as accuracy."""
        losses, expected = (values.nan_to_num(0, 0, 0) for values in (losses, expected))
        dtypes = [self.dtype, *(value.dtype for value in self.memory)]
        dtypes += [torch.get_autocast_dtype(kind) for kind in self.precision.autocast]
        rounding = 4 * max(torch.finfo(dtype).eps for dtype in dtypes) * expected.abs().max()
        error = (losses - expected).abs().median()
        if self._on_any_rank(bool(error > MISMATCH * (expected.max() - expected.min()) + rounding)):
            raise ValueError(
                f"vectorize=True gives this closure the losses {losses.tolist()}, but one call for each candidate "
                f"gives {expected.tolist()}. Scripted modules, and views of parameters that were taken outside the "
                f"closure, cannot be batched. Pass vectorize=False."
            )
        self.findings.vectorizes = True
