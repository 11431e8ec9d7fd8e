"""The optimizer for ``loss.backward(); optimizer.step()``."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim.optimizer import ParamsT

from torchgeowalk import checks
from torchgeowalk.optim.base import AnnealingOptimizer, FullPrecision
from torchgeowalk.optim.parameters import Slot, working
from torchgeowalk.optim.steppers import Stepper, stepper_for
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.schedules import Schedule

#: The default temperature starts at this times |gradient| / dimension.
HEAT = 0.3
#: How many steps pass between measurements of the whole gradient's length.
MEASURE_EVERY = 16
#: The longest step on a curved manifold.
LONGEST = 0.25
TINY = 1e-15


class _Work(NamedTuple):
    """A parameter in working precision, its Riemannian gradient, and the length of each point's part of that."""

    slot: Slot
    stepper: Stepper
    state: dict[str, Any]
    x: Tensor
    gradient: Tensor
    length: Tensor


class AnnealedLangevin(AnnealingOptimizer):
    """Langevin dynamics on ``.grad``, with momentum and a falling temperature, for models of any size.

    With Riemannian gradient g, its running root mean square s, momentum β and an isotropic Gaussian z, a step is

        v ← β v - h g + sqrt(2 (1 - β) h T) z,   h = lr (1 - β) / s,   x ← exp_x(v).

    So ``lr`` means what it does for ``RiemannianAdam``: about the longest step of a coordinate, or of a point on a
    manifold. As ``lr`` goes to 0 at a fixed temperature T, the law of x tends to exp(-loss / T) against the volume.

    Args:
        params: Any mix of ``geoopt.ManifoldParameter`` and plain parameters, named or in groups. A group may carry its
            own ``lr``, ``momentum``, ``weight_decay`` and ``region``.
        schedule: Temperatures in the loss's units, one for each step. With one, s is a single number for each tensor
            that adapts ever more slowly, so that it does not bias the law. By default s is Adam's, and T starts in
            proportion to |g| / dimension, which suits any size of model and scale of loss.
        total_steps: The default temperature reaches zero, in effect, at this step.
        weight_decay: Adds ``weight_decay * x`` to the gradient, as ``Adam`` does.
        seed: By default it is drawn once from torch's global generator, which is not used again.
        writer: A ``SummaryWriter`` or a directory.
        distributed: If a process group exists, all ranks take the first one's seed, so that replicas stay equal.

    >>> x = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = AnnealedLangevin([x], lr=0.1, total_steps=300, seed=0)
    >>> for _ in range(300):
    ...     optimizer.zero_grad()
    ...     x.square().sum().backward()
    ...     optimizer.step()
    >>> bool(x.norm() < 1e-2)
    True
    """

    _kind = "AnnealedLangevin"
    _per_parameter = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        schedule: Schedule | None = None,
        total_steps: int | None = None,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        seed: int | None = None,
        writer: "Writer | None" = None,
        distributed: bool = True,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, schedule, total_steps, seed, writer, distributed)
        if self.schedule is not None and self.temperature == math.inf:
            raise ValueError(f"One walker cannot observe the loss's range, so give {schedule} a start.")

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if not 0 <= checks.number("momentum", group["momentum"]) < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, got {group['momentum']!r}.")
        if not 0 <= checks.number("weight_decay", group["weight_decay"]) < math.inf:
            raise ValueError(f"weight_decay must be finite and not negative, got {group['weight_decay']!r}.")

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:  # type: ignore[override]
        """Move once, and return the closure's loss or ``loss``. Either is optional, and is only logged."""
        if closure is not None:
            if not callable(closure):
                raise TypeError(f"closure must be a function, got {type(closure).__name__}. Try step(loss=loss).")
            with torch.enable_grad():
                loss = closure()
        slots = [slot for slot in self.slots if slot.parameter.requires_grad and slot.parameter.grad is not None]
        if not slots:
            if closure is not None and loss is not None and self.run["steps"] == 0:
                raise ValueError(
                    "The closure left no gradients. Call loss.backward() in it, or use gw.optim.GeodesicAnnealing, "
                    "which needs none."
                )
            return loss
        with FullPrecision(slots):
            self._share_seed(slots[0].parameter.device)
            slots = [slot for slot in slots if self.param_groups[slot.group]["lr"] > 0]
            temperature, floor, quiet = self._cool(slots) if slots else (self.run.get("temperature", math.inf), 0, 0)
            self.run["temperature"] = temperature
            randoms: dict[tuple[torch.dtype, torch.device], Randomness] = {}
            for slot in slots:
                self._move(self._gather(slot), temperature, floor, quiet, randoms)
            if self._log is not None:
                self._record(loss, temperature)
        self.run["steps"] += 1
        return loss

    def _cool(self, slots: list[Slot]) -> tuple[Any, Any, Any]:
        """The temperature, and what is added to s under the gradient and under the noise. All stay on the device."""
        run, steps = self.run, self.run["steps"]
        if self.schedule is not None:
            # Where the loss is flat, this floor leaves plain Langevin dynamics on loss / T, with time step lr.
            temperature = self.schedule.at(steps // (self.schedule.steps or 1), sum(s.manifold.dim for s in slots), 1.0)
            return temperature, temperature + TINY, temperature + TINY
        if steps % MEASURE_EVERY == 0 or "heat" not in run:
            dim = sum(slot.manifold.dim for slot in slots)
            lengths = [vector_norm(self._gather(slot).length).to(slots[0].parameter.device) for slot in slots]
            length = vector_norm(torch.stack(lengths))
            # The least length so far, so that the temperature never rises. A zero gradient says nothing of the scale.
            least = run.get("least", torch.full_like(length, math.inf)).to(length)
            run["least"] = torch.where((length > 0) & (length < least), length, least)
            length = run["least"].nan_to_num(posinf=1e-8)
            # Weights that the loss ignores get no more noise than a typical one, or they would wander far.
            run["heat"], run["quiet"] = length * (HEAT / dim), length / math.sqrt(dim)
        if self.total_steps is None:
            fraction = (1 + steps / 50) ** -3
        else:
            fraction = max(1 - steps / self.total_steps, 0) ** 6 + 1e-12
        temperature = run["heat"] * fraction
        return temperature, temperature.add(run["quiet"], alpha=1e-6), run["quiet"]

    def _forget(self) -> None:
        self._steppers: dict[int, Stepper] = {}

    def _gather(self, slot: Slot) -> _Work:
        parameter, gradient = slot.parameter, slot.parameter.grad
        assert gradient is not None
        x, g = slot.view(parameter), slot.view(gradient.to_dense() if gradient.is_sparse else gradient)
        if x.element_size() < 4:
            x, g = x.to(working(x.dtype)), g.to(working(x.dtype))
        if id(parameter) not in self._steppers:
            self._steppers[id(parameter)] = stepper_for(slot.manifold, slot.region, exact=self.schedule is not None)
        stepper, group, state = self._steppers[id(parameter)], self.param_groups[slot.group], self.state[parameter]
        if not state:
            x.copy_(slot.checked())
        g, length = stepper.gradient(x, g.add(x, alpha=group["weight_decay"]) if group["weight_decay"] else g)
        if not state:
            square = length.new_zeros(length.shape if self.schedule is None else ())
            state.update(step=0, velocity=torch.zeros_like(x), square=square)
        elif state["velocity"].dtype != x.dtype or state["velocity"].device != x.device:  # the model was moved
            state.update(velocity=state["velocity"].to(x), square=state["square"].to(length))
        return _Work(slot, stepper, state, x, g, length)

    def _move(self, work: _Work, temperature: Any, floor: Any, quiet: Any, randoms: dict[Any, Randomness]) -> None:
        slot, stepper, state, x, g, length = work
        group, v, square = self.param_groups[slot.group], state["velocity"], state["square"]
        lr, momentum, step = float(group["lr"]), group["momentum"], state["step"] + 1
        if isinstance(floor, Tensor) and floor.device != x.device:
            temperature, floor, quiet = temperature.to(x.device), floor.to(x.device), quiet.to(x.device)
        if self.schedule is None:
            weight, bound = 0.001 / (1 - 0.999**step), min(LONGEST, math.sqrt(lr))  # Adam's, with its correction
            square.mul_(1 - weight).addcmul_(length, length, value=weight)
        else:
            bound = LONGEST
            square.lerp_(length.square().mean(), 2 / (step + 1))
        scale = square.sqrt()
        friction = (1 - momentum) / (1 - momentum**step)  # Adam's correction, so that the first steps are whole
        v.mul_(1 - friction)
        # Normals cost more than the rest of a step. Momentum smooths the kicks, so a few may be drawn as one.
        every = min(4, max(1, round(0.4 / (1 - momentum))))
        if state["step"] % every == 0:
            kind = x.dtype.to_real(), x.device
            if kind not in randoms:
                randoms[kind] = Randomness(self._seed(len(randoms)), *kind)
            z = stepper.gaussian(x, randoms[kind].normal(slot.manifold.noise_size))
            size = (scale + quiet).reciprocal_().mul_(temperature).sqrt_()
            v.addcmul_(z, size, value=(1 - momentum) * math.sqrt(2 * every * lr))
        v.addcdiv_(g, scale.add_(floor), value=-lr * friction)
        stepper.advance(x, v, bound)
        state["step"] = step
        if slot.parameter.element_size() < 4:
            slot.parameter.copy_(x)

    def _record(self, loss: Any, temperature: Any) -> None:
        losses = self.run.setdefault("losses", [])
        if loss is not None:
            loss = loss.detach() if isinstance(loss, Tensor) else torch.scalar_tensor(float(loss), device="cpu")
            losses.append(loss := loss.mean() if loss.ndim else loss)
            if len(losses) > 256:
                _lowest(losses)
        lr = float(self.param_groups[0]["lr"])
        self._report(functools.partial(_report_of, self.run["steps"], temperature, lr, loss, losses))


def _lowest(losses: list[Tensor]) -> Tensor:
    """Replace the losses by their least. One reduction of many costs far less than a minimum in every step."""
    losses[:] = [torch.stack([loss.to(losses[-1]) for loss in losses]).nan_to_num(math.inf, math.inf).min()]
    return losses[0]


def _report_of(step: int, temperature: Any, lr: float, loss: Tensor | None, losses: list[Tensor]) -> Report:
    values, best = (None, None) if loss is None else (loss.clone(), _lowest(losses))
    return Report(step, "cooling", step + 1, temperature, values, best, step=torch.scalar_tensor(lr, device="cpu"))
