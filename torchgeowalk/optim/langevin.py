"""The optimizer for ``loss.backward(); optimizer.step()``."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgeowalk import checks
from torchgeowalk._compat import never_compiled
from torchgeowalk.optim import curves, heat
from torchgeowalk.optim.base import AnnealingOptimizer, FullPrecision
from torchgeowalk.optim.members import Member
from torchgeowalk.optim.parameters import Slot, local
from torchgeowalk.optim.updates import Batch, Rates, largest_in_point, update
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.schedules import Schedule

LR, BETAS, EPS = 1e-3, (0.9, 0.999), 1e-8  # Adam's defaults
LEAST_EPS = 1e-20  # so that a gradient of zero gives a step of zero
PROJECT_EVERY = 32  # steps, in which float32 rounding takes a rotation off its manifold by about 1e-6
SAMPLING_NOISE_SPAN = 0.4  # of the momentum's memory: so many steps' noise can be drawn as one without biasing the law


@dataclass
class _Step:
    """The work of one step."""

    members: list[Member]
    #: Those that are left for the compiled part.
    batches: list[Batch] = field(default_factory=list)
    stores: list[Callable[[], None]] = field(default_factory=list)
    #: If the step is to be logged, the parameters before it.
    before: list[Tensor] | None = None
    tangent_norm: Tensor | None = None
    gradients: list[Tensor] = field(default_factory=list)


class AnnealedLangevin(AnnealingOptimizer):
    """Riemannian Adam, with thermal noise that carries it out of local minima and cools to nothing.

    With Riemannian gradient g, its running root mean square s, momentum β and an isotropic Gaussian z, a step is

        v ← β v - h g + sqrt(2 (1 - β) h T) z,   h = lr (1 - β) / s,   x ← retraction_x(v).

    By default the first twentieth of a run is plain descent, and the next tests whether a random kick to the points on
    compact manifolds is undone. If it is, they are in a local minimum, and are heated until they move by a share of
    the distance that they descended. If not, as in most networks, the run stays Adam's. Neither needs a scale for the
    loss. Other parameters, plain ones included, follow Adam unless ``heat`` is above 1.

    Args:
        params: Any mix of ``geoopt.ManifoldParameter`` and plain parameters, named or in groups. A group may carry
            any of the arguments from ``lr`` to ``maximize``, a ``"manifold"`` and a ``"region"``.
        lr: As for ``RiemannianAdam``: about the longest step of a coordinate, or of a point on a manifold.
        heat: Multiplies the default temperature. 0 is plain descent. What exceeds 1 is applied to any parameter,
            whatever the test says.
        betas: The decay of the averages of g and of its square.
        eps: Added to s.
        weight_decay: Adds ``weight_decay * x`` to the gradient, as ``Adam`` does.
        decoupled_weight_decay: Shrinks the weights instead, as ``AdamW`` does.
        maximize: Raise the loss.
        total_steps: The length of the loop, whose last fifth is cold. Without it, only ``heat`` above 1 is applied,
            and it ends by step 100.
        schedule: In place of ``heat``, temperatures in the loss's units, one for each step. As ``lr`` goes to 0 at a
            fixed T, the law of x then tends to exp(-loss / T) against the volume.
        momentum: Another name for ``betas[0]``.
        seed: By default it is drawn once from torch's global generator, which is not used again.
        writer: A ``SummaryWriter`` or a directory.
        distributed: If a process group exists, all ranks take the first one's seed, so that replicas stay equal.
        foreach, fused: Adam's choice of kernels. They have no effect, as the fastest is always taken.
        amsgrad, capturable, differentiable: Adam's, of which only False is supported.

    References:
        Bécigneul and Ganea (2019), Riemannian adaptive optimization methods.
        Geman and Hwang (1986), Diffusions for global optimization.

    >>> x = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = AnnealedLangevin([x], lr=0.1, total_steps=500, seed=0)
    >>> for _ in range(500):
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
        lr: float | Tensor = LR,
        *,
        heat: float = 1.0,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        total_steps: int | None = None,
        schedule: Schedule | None = None,
        momentum: float | None = None,
        seed: int | None = None,
        writer: "Writer | None" = None,
        distributed: bool = True,
        foreach: bool | None = None,
        fused: bool | None = None,
        amsgrad: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        for name, value in {"amsgrad": amsgrad, "capturable": capturable, "differentiable": differentiable}.items():
            if value:
                raise ValueError(f"{self._kind} does not support Adam's {name}={value!r}. Remove it.")
        defaults = {"lr": lr, "heat": heat, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}
        if momentum is not None:
            if betas != BETAS:
                raise ValueError(f"momentum is betas[0], but both were given: {momentum!r} and {betas!r}. Keep one.")
            defaults["betas"] = _fraction("momentum", momentum), BETAS[1]
        super().__init__(params, defaults, schedule, total_steps, seed, writer, distributed)
        if self.schedule is not None and self.temperature == math.inf:
            raise ValueError(f"One walker cannot observe the loss's range, so give {schedule} a start.")

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise TypeError(f"betas must be a pair of numbers such as {BETAS}, got {group['betas']!r}.")
        if "momentum" in group:
            group["betas"] = _fraction("momentum", group.pop("momentum")), group["betas"][1]
        group["betas"] = tuple(_fraction("each of betas", beta) for beta in group["betas"])
        for name in ("heat", "eps", "weight_decay"):
            if not 0 <= checks.number(name, group[name]) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {group[name]!r}.")
        for name in ("maximize", "decoupled_weight_decay"):
            if group[name] not in (True, False):
                raise TypeError(f"{name} must be True or False, got {group[name]!r}.")
        if self.schedule is not None and group["heat"] != 1:
            raise ValueError(f"heat={group['heat']!r} scales the default temperature, which a schedule replaces.")

    def _migrate(self, run: dict[str, Any], groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
        """A parameter's state needs its value, so ``Member`` converts that at the next step."""
        for name in ("least", "heat", "quiet"):
            run.pop(name, None)
        for group in groups:
            group.update(betas=(group.pop("momentum"), BETAS[1]), eps=EPS, heat=1.0)
            group.update(maximize=False, decoupled_weight_decay=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "momentum" in self.defaults:  # an old pickle's
            self._migrate({}, [self.defaults], {})

    def _forget(self) -> None:
        self._members: dict[int, Member] = {}

    def _member(self, slot: Slot) -> Member:
        parameter, member = slot.parameter, self._members.get(id(slot))
        state, group = self.state[parameter], self.param_groups[slot.group]
        known = member is not None and state and member.state is state and member.group is group
        if member is None or not known or member.dtype != parameter.dtype or member.device != parameter.device:
            member = self._members[id(slot)] = Member(slot, group, state, sampling=self.schedule is not None)
        return member

    @property
    def temperature(self) -> float:
        """Of the last step, in the loss's units. The default one is a mean over the dimensions of this rank."""
        run = self.run
        if "temperature" in run or run["steps"] == 0:
            return super().temperature
        with FullPrecision(slots := self.slots):
            return float(self._temperature(self._started(slots), run["steps"] - 1))

    def _started(self, slots: list[Slot]) -> list[Member]:
        return [self._member(slot) for slot in slots if slot.parameter.requires_grad and self.state.get(slot.parameter)]

    def _temperature(self, members: list[Member], step: int) -> Tensor | float:
        """For a point of dimension d, it is ``amplitude * s / d``."""
        level = heat.Timeline.of(self.total_steps).level(step)
        total: Tensor | float = 0.0
        for member in members:
            amplitude, count = heat.amplitude_of(member, level), member.state["step"]
            if amplitude > 0 and count > 0 and (squares := local(member.state["exp_avg_sq"])).numel():
                scale = squares.sqrt().mean().to(members[0].device) / math.sqrt(1 - heat.HOT_BETAS[1] ** count)
                total = total + scale * amplitude * member.slot.manifold.dim / member.momentum.manifold.dim
        return total / max(sum(member.slot.manifold.dim for member in members), 1)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:  # type: ignore[override]
        """Move the parameters once.

        Args:
            closure: Computes the loss and its gradients, and returns the loss. It is optional.
            loss: Only for the log.

        Returns:
            The closure's loss, or else ``loss``.
        """
        if closure is not None:
            if not callable(closure):
                raise TypeError(f"closure must be a function, got {type(closure).__name__}. Try step(loss=loss).")
            with torch.enable_grad():
                loss = closure()
        slots = self._checked_slots(closure is not None and loss is not None)
        with FullPrecision(slots):
            step = self._prepare(slots)
            update(step.batches)
            self._finish(step, loss)
        return loss

    @never_compiled
    def _checked_slots(self, expects_gradients: bool) -> list[Slot]:
        slots = self.slots
        if expects_gradients and slots and self.run["steps"] == 0 and all(s.parameter.grad is None for s in slots):
            raise ValueError(
                "The closure left no gradients. Call loss.backward() in it, or use gw.optim.GeodesicAnnealing, "
                "which needs none."
            )
        return slots

    @never_compiled
    def _prepare(self, slots: list[Slot]) -> _Step:
        """All of a step that depends on its number: the temperature, the noise, and which tensors go together."""
        self._share_seed(slots[0].parameter.device if slots else None)
        count, timeline = self.run["steps"], heat.Timeline.of(self.total_steps)
        noise = heat.Noise(self._seed())
        step = _Step([self._member(s) for s in slots if s.parameter.grad is not None and s.parameter.requires_grad])
        if self._log_is_due():
            step.before = curves.snapshot(step.members)
            step.tangent_norm = curves.tangent_norm(step.members)
        temperature, level = None, 0.0
        if self.schedule is not None:
            dim = sum(member.slot.manifold.dim for member in step.members)
            temperature = self.schedule.at(count // (self.schedule.steps or 1), max(dim, 1), 1.0)
            self.run = self.run | {"temperature": temperature}
        elif max(count, timeline.start) < timeline.end:
            level = timeline.level(count)
            if count > 0 and count % timeline.window == 0:
                heat.regulate(self._started(slots), count, timeline, noise)
        for batch, members, amplitude, eager in self._batches(step, level):
            if amplitude > 0 and count % heat.NOISE_EVERY == 0:
                heat.stir(batch, members, amplitude, noise)
            if temperature is not None:
                batch.temperature, batch.noise = temperature, _sampling_noise(batch, noise)
            if eager:
                update([batch])
            else:
                step.batches.append(batch)
        return step

    def _batches(self, step: _Step, level: float) -> list[tuple[Batch, list[Member], float, bool]]:
        """Each with its members, its amplitude of heat, and whether it must stay out of a compiled graph."""
        found: dict[Any, tuple[Batch, list[Member], float, bool]] = {}
        for member in step.members:
            state, gradient = member.state, member.slot.parameter.grad
            assert gradient is not None
            x, g, m, v, remainder, store = member.operands(gradient)
            state["step"] += 1
            fused = member.fusable and x.is_contiguous() and g.is_contiguous() and m.is_contiguous()
            key = member.key, state["step"], level and state["amplitude"], fused, gradient.is_sparse and id(member)
            if key not in found:
                amplitude = heat.amplitude_of(member, level) if member.group["lr"] > 0 else 0.0
                found[key] = _batch(member, amplitude, fused), [], amplitude, member.eager or gradient.is_sparse
            batch, members, _, _ = found[key]
            members.append(member)
            batch.points.append(x)
            batch.gradients.append(g)
            batch.averages.append(m)
            batch.squares.append(v)
            step.gradients.append(g)
            if remainder is not None:
                batch.remainders.append(remainder)
            if store is not None:
                step.stores.append(store)
        return list(found.values())

    @never_compiled
    def _finish(self, step: _Step, loss: Any) -> None:
        for store in step.stores:
            store()
        for member in step.members:
            if not member.slot.plain and member.group["lr"] > 0:
                _keep_on_manifold(member)
        run = self.run | {"steps": self.run["steps"] + 1}
        if self.schedule is None:
            run.pop("temperature", None)  # which format 1 kept
        self.run = run
        if self._logs and step.members:
            self._record(step, loss)

    def _record(self, step: _Step, loss: Any) -> None:
        assert self._log is not None
        members, before, run = step.members, step.before, self.run
        count, lr, losses = run["steps"] - 1, float(self.param_groups[0]["lr"]), run.setdefault("losses", [])
        watched = {"gradient/norm": curves.total_norm(step.gradients)}
        if loss is not None:
            loss = local(loss.detach()) if isinstance(loss, Tensor) else torch.scalar_tensor(float(loss), device="cpu")
            losses.append(loss := loss.mean() if loss.ndim else loss)
            watched["objective/median"] = loss
            if len(losses) > curves.MOST_LOSSES:
                curves.lowest(losses)
        sampling = run.get("temperature")
        level = heat.Timeline.of(self.total_steps).level(count)

        def report(temperature: Tensor | float = math.inf, **more: Tensor | float | None) -> Report:
            extras = {tag: value for tag, value in more.items() if value is not None}
            extras["gradient/norm"] = watched["gradient/norm"]
            best = None if loss is None else curves.lowest(losses)
            rate = torch.scalar_tensor(lr, device="cpu")
            return Report(count, "cooling", count + 1, temperature, loss, best, step=rate, extras=extras)

        def full_report() -> Report:
            assert before is not None
            return report(
                self._temperature(members, count) if sampling is None else sampling,
                step_length=curves.step_length(members, before),
                manifold_distance=curves.manifold_distance(members),
                **{"gradient/noise_ratio": _noise_ratio(members, level, sampling)},
                **{"gradient/tangent_norm": step.tangent_norm},
            )

        if before is None:
            self._log.skip(count, report, watched)
        else:
            self._log.write(full_report)


def _fraction(name: str, value: Any) -> float:
    if not 0 <= (fraction := checks.number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}.")
    return fraction


def _batch(member: Member, amplitude: float, fused: bool) -> Batch:
    group = member.group
    lr, (beta1, beta2), weight_decay = float(group["lr"]), group["betas"], float(group["weight_decay"])
    decay = "coupled" if weight_decay else "not"
    if weight_decay and group["decoupled_weight_decay"]:
        decay = "not" if member.momentum.manifold.compact else "decoupled"
    if amplitude > 0:
        pace = heat.pace_of(member, amplitude)
        if decay == "decoupled":
            weight_decay *= lr / pace
        lr, (beta1, beta2) = pace, heat.HOT_BETAS
    rates = Rates(lr, beta1, beta2, max(float(group["eps"]), LEAST_EPS), weight_decay, member.state["step"])
    return Batch(member.momentum, rates, bool(group["maximize"]), decay, member.elementwise, fused, lr > 0)


def _sampling_noise(batch: Batch, noise: heat.Noise) -> Tensor | None:
    friction = 1 - batch.rates.beta1
    every = min(4, max(1, round(SAMPLING_NOISE_SPAN / friction)))
    if (batch.rates.step - 1) % every:
        return None
    x = batch.points[0].to(batch.averages[0].dtype)
    return noise.gaussian(batch.momentum, x) * (friction * math.sqrt(every))


def _keep_on_manifold(member: Member) -> None:
    """Project rounding error away, and follow a curvature that the step has changed."""
    manifold = member.slot.manifold.current()
    if member.momentum.drifts and member.state["step"] % PROJECT_EVERY == 0:
        x, momentum = member.read(), member.momentum
        moving = largest_in_point(momentum, member.state["exp_avg_sq"]) > 0
        member.write(torch.where(moving, momentum.nearest(x), x))
    elif manifold is not member.slot.manifold and member.slot.parameter.grad.layout == torch.strided:  # type: ignore[union-attr]
        member.write(manifold.momentum().nearest(member.read()))


def _noise_ratio(members: list[Member], level: float, temperature: float | None) -> Tensor | float:
    """The length of a step's noise, taken as a force, over the root mean square gradient. A mean over dimensions."""
    total: Tensor | float = 0.0
    for member in members:
        lr, dim = float(member.group["lr"]), member.slot.manifold.dim
        if lr > 0 and temperature is not None:
            square = member.state["exp_avg_sq"].to(members[0].device)
            variance = 2 * temperature * (square.sqrt() + temperature) / lr * member.momentum.manifold.dim
            total = total + dim * (variance / square).sqrt()
        elif lr > 0:
            amplitude = heat.amplitude_of(member, level)
            total = total + dim * math.sqrt(2 * amplitude / heat.pace_of(member, amplitude))
    return total / max(sum(member.slot.manifold.dim for member in members), 1)
