"""The optimizer that needs only a closure's loss."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgeowalk import checks
from torchgeowalk.optim.base import AnnealingOptimizer, FullPrecision, moved
from torchgeowalk.optim.closure import Findings, Skip, Trial
from torchgeowalk.optim.joint import Joint
from torchgeowalk.optim.stages import Outcome, Stage, default_population
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.memory import require_memory
from torchgeowalk.runtime.ranks import Ranks
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.schedules import Schedule
from torchgeowalk.search import Objective
from torchgeowalk.search._shim import Engine
from torchgeowalk.target import Geodesics, Target


class GeodesicAnnealing(AnnealingOptimizer):
    """Global minimisation of a closure's loss by a population of walkers. It uses no gradients.

    Each ``step(closure)`` is one stage. Afterwards the parameters hold the best point, and its loss is returned. That
    point is scored again in every step, so the closure may use a new minibatch each time. By default the walkers form
    a cloud that follows its best members along geodesics, narrows as it cools, and is reheated once it has settled.

    Args:
        params: Any mix of ``geoopt.ManifoldParameter`` and plain parameters, named or in groups. A group may carry its
            own ``lr``, and a ``region`` that each of its parameters stays in.
        lr: Multiplies the moves, whose size otherwise adapts. At 1, the first ones span a compact manifold, or are
            about as large as a plain parameter's own entries.
        walkers: How many times a step calls the closure; at least 4. By default it follows from the dimension.
        schedule: With fixed temperatures, one for each step, the walkers do classical population annealing, and a step
            calls the closure ``2 * walkers + 1`` times.
        total_steps: Fits the default cooling to a loop of this length, ending in a refinement of the best point.
        vectorize: Score all candidates in one call, under ``torch.vmap``. The closure must be plain torch code with no
            side effects. The first step checks the result against separate calls.
        seed: By default it is drawn once from torch's global generator, which is not used again.
        writer: A ``SummaryWriter`` or a directory.
        distributed: If a process group exists, all ranks step together, and minimise the mean of their losses.
        process_group: Instead, spread the search over these ranks, whose closures must all compute the same loss.
            Each scores clouds of its own, and after every step all hold the best point of any.

    >>> x = torch.nn.Parameter(torch.tensor([3.0, -2.0]))
    >>> optimizer = GeodesicAnnealing([x], total_steps=40, seed=0)
    >>> for _ in range(40):
    ...     loss = optimizer.step(lambda: x.round().abs().sum())
    >>> float(loss)
    0.0
    """

    _kind = "GeodesicAnnealing"
    _team = Ranks(None)  # what a copy gets, since a process group cannot be copied
    _copied = (*AnnealingOptimizer._copied, "walkers", "vectorize")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        walkers: int | None = None,
        schedule: Schedule | None = None,
        total_steps: int | None = None,
        vectorize: bool = False,
        seed: int | None = None,
        writer: "Writer | None" = None,
        distributed: bool = True,
        process_group: Any = None,
    ) -> None:
        if not isinstance(vectorize, bool):
            raise TypeError(f"vectorize must be True or False, got {vectorize!r}.")
        self.walkers = None if walkers is None else max(checks.count("walkers", walkers, 2), 4)
        self.vectorize = vectorize
        self._team = Ranks(process_group)
        super().__init__(params, {"lr": lr}, schedule, total_steps, seed, writer, distributed and process_group is None)
        self.run["evaluations"] = 0
        self._trainable()

    @property
    def evaluations(self) -> int:
        """How many candidates have been scored."""
        return self.run["evaluations"]

    def _forget(self) -> None:
        self._joint: Joint | None = None
        self._layout: list[Any] = []
        #: What identifies the gradients that the last step left.
        self._gradients: set[tuple[int, int]] | None = None
        self._findings = Findings()

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"walkers": self.walkers, "vectorize": self.vectorize}

    def _trainable(self) -> Joint | None:
        """The parameters that may move now. When they change, so does the space, and the search starts again."""
        indices = [
            index
            for index, slot in enumerate(self.slots)
            if slot.parameter.requires_grad and self.param_groups[slot.group]["lr"] > 0
        ]
        layout = [(index, self.slots[index].parameter.dtype, self.slots[index].parameter.device) for index in indices]
        if layout != self._layout:
            joint = Joint([self.slots[index] for index in indices]) if indices else None
            if joint is not None:
                walkers = self._population(joint)[0]
                size = 10 * walkers * joint.manifold.size * joint.dtype.itemsize
                require_memory(f"walkers={walkers} for {joint.manifold.size:,} numbers", size, joint.device)
                self.run = moved(self.run, joint.device)
            self._joint, self._layout, self._findings = joint, layout, Findings()
        return self._joint

    def _population(self, joint: Joint) -> tuple[int, int]:
        return (max(self._team.share(self.walkers), 4), 1) if self.walkers else default_population(joint.manifold)

    def step(self, closure: Callable[[], Any] | None = None) -> Tensor | None:  # type: ignore[override]
        """Score one population, leave the best point in the parameters, and return its loss.

        The closure computes the loss and returns it, as a tensor or a number; ``None`` skips the step. It need not call
        ``zero_grad`` or ``backward``, and is faster if it does not.
        """
        if not callable(closure):
            raise TypeError(
                "GeodesicAnnealing tries many values of the parameters in each step, so it needs a closure that "
                "computes the loss: optimizer.step(lambda: loss_fn(model(x), y)). To keep a loop of the form "
                "`loss.backward(); optimizer.step()`, use gw.optim.AnnealedLangevin."
            )
        joint = self._trainable()
        self._notice_accumulation()
        if joint is None:
            if not any(slot.parameter.requires_grad for slot in self.slots):
                raise ValueError(
                    "Every parameter is frozen. GeodesicAnnealing uses no gradients, but like any optimizer it moves "
                    "only parameters with requires_grad=True."
                )
            with torch.enable_grad():
                loss = closure()
            return None if loss is None else torch.as_tensor(loss).detach().clone()
        with self._team as team, FullPrecision(joint.slots) as precision:
            self._share_seed(joint.device)
            if self.run["steps"] == 0:
                self.run["seed"] = team.gather(self.run["seed"])[0]
            rank = torch.distributed.get_rank() if self._shared else 0
            run = self._resume(joint)
            options: dict[str, Any] = {
                "seed": self._seed(1 + rank),
                "vectorize": self.vectorize,
                "shared": self._shared,
            }
            try:
                with Trial(closure, joint.parameters, precision, self._findings, **options) as trial:
                    outcome, objective = self._stage_on_every_rank(joint, run, trial)
                    point = run["point"] if objective.point is run["point"] else objective.point.clone()
                    trial.keep(joint.values(point))
            except Skip:
                return None
            loss = torch.tensor(objective.value, dtype=trial.dtype, device=joint.device)
            run |= {"memory": outcome.memory, "point": point, "temperature": outcome.temperature}
            self.run = run | {"evaluations": run["evaluations"] + trial.evaluations, "scored": True}
            if self._log is not None:
                counts = run["steps"], outcome.phase, self.evaluations, outcome.temperature
                step = torch.scalar_tensor(outcome.step, device="cpu")
                report = Report(*counts, outcome.values, loss.clone(), outcome.accepted(), step)
                self._report(lambda: report)
        self.run["steps"] += 1
        self._gradients = self._gradient_marks()
        return loss

    def _gradient_marks(self) -> set[tuple[int, int]]:
        gradients = [slot.parameter.grad for slot in self.slots]
        return {(id(gradient), gradient._version) for gradient in gradients if gradient is not None}

    def _notice_accumulation(self) -> None:
        fresh = self._gradients is not None and self._gradient_marks() - self._gradients
        if fresh and any(slot.parameter.grad is not None and slot.parameter.grad.any() for slot in self.slots):
            warnings.warn(
                "Gradients were accumulated outside the closure. GeodesicAnnealing minimises only the loss that the "
                "closure returns, so those batches are ignored. Compute the whole loss in the closure, set Lightning's "
                "accumulate_grad_batches to 1, or use AnnealedLangevin.",
                stacklevel=4,
            )

    def _resume(self, joint: Joint) -> dict[str, Any]:
        """A copy of ``run`` that agrees with the parameters, which the user may have changed."""
        run, space = dict(self.run), [f"{index} {dtype}" for index, dtype, _ in self._layout]
        if run.get("space") == space and joint.holds(run["point"]):
            return run
        if self._shared and run["steps"] == 0:
            for parameter in joint.parameters:
                torch.distributed.broadcast(parameter.detach(), 0)
        if run.get("space") != space:
            run |= {"space": space, "units": joint.units(), "memory": {}}
        memory = {key: value for key, value in run["memory"].items() if key == "best_step"}
        return run | {"point": joint.read(), "memory": memory}

    def _stage_on_every_rank(self, joint: Joint, run: dict[str, Any], trial: Trial) -> tuple[Outcome, Objective]:
        """This rank's outcome, and the best point of all. If one rank skips the step, all do."""
        if self._team.size == 1:
            return self._stage(joint, run, trial)
        try:
            outcome, objective = self._stage(joint, run, trial)
        except Skip:
            self._team.gather(None)
            raise
        records = self._team.gather((objective.value, objective.point.cpu().clone()))
        if any(record is None for record in records):
            raise Skip
        objective.value, point = min(records, key=lambda record: record[0])
        objective.point = point.to(joint.device)
        return outcome, objective

    def _stage(self, joint: Joint, run: dict[str, Any], trial: Trial) -> tuple[Outcome, Objective]:
        manifold, x = joint.manifold, run["point"]

        def function(points: Tensor) -> Tensor:
            first = not trial.started
            losses = trial.score(joint.values(torch.cat([x[None], points]) if first else points))
            if first:
                if "scored" not in run and losses.isnan().all():
                    raise ValueError("The closure's loss is NaN at the parameters' values and at every candidate.")
                stage.incumbent = objective.value = math.inf if math.isnan(loss := losses[0].item()) else loss
            stage.latest = losses[first:].to(torch.promote_types(trial.dtype, torch.float32))
            return stage.latest

        target = Target(manifold, joint.region, function, False, None, Geodesics(manifold), joint.beta)
        objective = Objective(
            Engine(Randomness(self._seed(-self._team.rank), joint.dtype, joint.device), compile=False), target, x
        )
        walkers, clouds = self._population(joint)
        objective.width = walkers
        reach = manifold.longest_step / 4 if manifold.longest_step < math.inf else 1.0
        rates = [float(self.param_groups[slot.group]["lr"]) for slot in joint.slots]
        scale = joint.per_coordinate([lr * unit / reach for lr, unit in zip(rates, run["units"], strict=True)])
        stage = Stage(objective, walkers, clouds, scale, reach)
        if self.schedule is not None:
            return stage.temper(run["memory"], self.schedule, run["steps"]), objective
        total = self.total_steps or math.inf
        return stage.recombine(run["memory"], total - run["steps"], total), objective
