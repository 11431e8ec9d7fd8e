"""The optimizer that needs only a closure's loss."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgeowalk import checks
from torchgeowalk._compat import version
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.minimize.migration import upgrade_memory
from torchgeowalk.minimize.objective import Objective
from torchgeowalk.minimize.online import Outcome, annealing_step, cmaes_step, default_population, usual_extent
from torchgeowalk.minimize.population_annealing import PopulationAnnealing
from torchgeowalk.optim.base import AnnealingOptimizer, FullPrecision, moved
from torchgeowalk.optim.closure import Findings, Skip, Trial
from torchgeowalk.optim.joint import Joint
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.context import Context
from torchgeowalk.runtime.memory import require_memory
from torchgeowalk.runtime.precision import require_float64
from torchgeowalk.runtime.ranks import Ranks
from torchgeowalk.runtime.report import Report
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.schedules import Adaptive, GoyalShetty, Schedule
from torchgeowalk.target import Geodesics, Target

FEWEST_WALKERS = 4  # the best point, a centre and one mirrored pair
POPULATION_COPIES = 10  # in memory at once: the walkers, their noise, their steps and a retraction's temporaries


class GeodesicAnnealing(AnnealingOptimizer):
    """Global minimisation of a closure's loss by a population of walkers. It uses no gradients.

    Each ``step(closure)`` is one stage. Afterwards the parameters hold the best point, and its loss is returned. That
    point is scored again in every step, so the closure may use a new minibatch each time. By default a stage is one
    generation of CMA-ES on the parameters' manifolds, which narrows as it cools, and restarts once it has settled.

    Args:
        params: Any mix of ``geoopt.ManifoldParameter`` and plain parameters, named or in groups. A group may carry its
            own ``lr``, a ``manifold``, and a ``region`` that each of its parameters stays in.
        lr: Multiplies the moves, whose size otherwise adapts. At 1, the first ones span a compact manifold, or are
            about as large as a plain parameter's own entries.
        walkers: The size of the population, at least 4. By default it follows from the dimension. CMA-ES calls the
            closure this often in a step.
        schedule: As in ``gw.anneal``, with one temperature for each step. A fixed one gives population annealing, and
            ``GoyalShetty`` gives Algorithm 3 of Goyal and Shetty (2019). A step calls the closure
            ``walkers * (1 + steps) + 1`` times, where the schedule's ``steps`` default to 1, or for ``GoyalShetty``
            and ``Adaptive`` to those of ``gw.anneal``.
        kernel: As in ``gw.anneal``: the moves of population annealing, by default ``GeodesicWalk()``. It must need no
            gradients.
        total_steps: Fits CMA-ES to a loop of this length, ending in a refinement of the best point.
        vectorize: Score all candidates in one call, under ``torch.vmap``. The closure must be plain torch code with no
            side effects. The first step checks the result against separate calls.
        seed: By default it is drawn once from torch's global generator, which is not used again.
        writer: A ``SummaryWriter`` or a directory.
        distributed: If a process group exists, all ranks step together, and minimise the mean of their losses.
        process_group: Instead, spread the search over these ranks, whose closures must all compute the same loss.
            Each scores populations of its own, and after every step all hold the best point of any.

    Example:
        >>> x = torch.nn.Parameter(torch.tensor([3.0, -2.0]))
        >>> optimizer = GeodesicAnnealing([x], total_steps=40, seed=0)
        >>> for _ in range(40):
        ...     loss = optimizer.step(lambda: x.round().abs().sum())
        >>> float(loss)
        0.0

    References:
        Hansen (2016), "The CMA evolution strategy: a tutorial", arXiv:1604.00772. Goyal and Shetty (2019), "Sampling
        and optimization on convex sets in Riemannian manifolds of non-negative curvature".
    """

    _kind = "GeodesicAnnealing"
    _ranks = Ranks(None)  # what a copy gets, since a process group cannot be copied
    _copied = (*AnnealingOptimizer._copied, "walkers", "kernel", "vectorize")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        walkers: int | None = None,
        schedule: Schedule | None = None,
        kernel: Kernel | None = None,
        total_steps: int | None = None,
        vectorize: bool = False,
        seed: int | None = None,
        writer: "Writer | None" = None,
        distributed: bool = True,
        process_group: Any = None,
    ) -> None:
        if not isinstance(vectorize, bool):
            raise TypeError(f"vectorize must be True or False, got {vectorize!r}.")
        if kernel is not None and not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be an instance such as gw.kernels.GeodesicWalk(), got {kernel!r}.")
        if kernel is not None and kernel.uses_gradient:
            raise ValueError(
                f"kernel={kernel!r} needs gradients, which GeodesicAnnealing never takes. Pass one such as "
                f"gw.kernels.GeodesicWalk(), or use gw.optim.AnnealedLangevin."
            )
        self.walkers = None if walkers is None else max(checks.count("walkers", walkers, 2), FEWEST_WALKERS)
        self.kernel = kernel
        self.vectorize = vectorize
        self._ranks = Ranks(process_group)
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
        return super()._settings() | {"walkers": self.walkers, "kernel": self.kernel, "vectorize": self.vectorize}

    def _migrate(self, run: dict[str, Any], groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
        if "memory" in run:
            run["memory"] = upgrade_memory(run["memory"], run["steps"])

    def _trainable(self) -> Joint | None:
        """The parameters that may move now. When they change, so does the space, and the search starts again."""
        moving = {
            index: slot
            for index, slot in enumerate(self.slots)
            if slot.parameter.requires_grad and self.param_groups[slot.group]["lr"] > 0
        }
        layout = [(index, slot.parameter.dtype, slot.parameter.device) for index, slot in moving.items()]
        if layout != self._layout:
            joint = Joint(list(moving.values())) if moving else None
            if joint is not None:
                require_float64("GeodesicAnnealing", joint.device)
                walkers = self._population(joint)[0]
                size = POPULATION_COPIES * walkers * joint.manifold.size * joint.dtype.itemsize
                require_memory(f"walkers={walkers} for {joint.manifold.size:,} numbers", size, joint.device)
                self.run = moved(self.run, joint.device)
            self._joint, self._layout, self._findings = joint, layout, Findings()
        return self._joint

    def _population(self, joint: Joint) -> tuple[int, int]:
        """How many walkers, and in how many islands of CMA-ES."""
        if self.walkers is None:
            return default_population(joint.manifold)
        return max(self._ranks.share(self.walkers), FEWEST_WALKERS), 1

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
            self._gradients = self._gradient_marks()
            return None if loss is None else torch.as_tensor(loss).detach().clone()
        with self._ranks as ranks, FullPrecision(joint.slots) as precision:
            self._share_seed(joint.device)
            if self.run["steps"] == 0:
                self.run["seed"] = ranks.gather(self.run["seed"])[0]
            rank = torch.distributed.get_rank() if self._shared else 0
            run = self._resume(joint)
            options: dict[str, Any] = {
                "seed": self._seed(1 + rank),
                "vectorize": self.vectorize,
                "shared": self._shared,
            }
            try:
                with Trial(closure, joint.parameters, precision, self._findings, **options) as trial:
                    outcome = self._stage_on_every_rank(joint, run, trial)
                    trial.keep(joint.values(outcome.point))
            except Skip:
                return None
            loss = torch.tensor(outcome.value, dtype=trial.dtype, device=joint.device)
            run |= {"memory": outcome.memory, "point": outcome.point, "scored": True}
            run["temperature"] = self.temperature if outcome.temperature is None else outcome.temperature
            self.run = run | {"evaluations": run["evaluations"] + trial.evaluations}
            if self._log is not None:
                counts = run["steps"], outcome.phase, self.evaluations, run["temperature"]
                report = Report(*counts, best=loss.clone(), **outcome.details())
                self._report(lambda: report)
        self.run["steps"] += 1
        self._gradients = self._gradient_marks()
        return loss

    def _gradient_marks(self) -> set[tuple[int, int]]:
        gradients = [parameter.grad for group in self.param_groups for parameter in group["params"]]
        return {(id(gradient), version(gradient)) for gradient in gradients if gradient is not None}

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
        # Curvatures are left out, since the search can follow them. A state of format 1 has no shapes.
        shapes = [[type(slot.manifold).__name__, slot.manifold.dim, *slot.manifold.shape] for slot in joint.slots]
        if run.setdefault("shapes", shapes) != shapes:
            run |= {"space": None, "shapes": shapes}
        if run.get("space") == space and joint.holds(run["point"]):
            return run
        if self._shared and run["steps"] == 0:
            for parameter in joint.parameters:
                torch.distributed.broadcast(parameter.detach(), 0)
        if run.get("space") != space:
            run |= {"space": space, "units": joint.units(), "memory": {}}
        memory = {key: value for key, value in run["memory"].items() if key == "best_step"}
        return run | {"point": joint.read(), "memory": memory}

    def _stage_on_every_rank(self, joint: Joint, run: dict[str, Any], trial: Trial) -> Outcome:
        """This rank's outcome, with the best point of all. If one rank skips the step, all do."""
        if self._ranks.size == 1:
            return self._stage(joint, run, trial)
        try:
            outcome = self._stage(joint, run, trial)
        except Skip:
            self._ranks.gather(None)
            raise
        bests = self._ranks.gather((outcome.value, outcome.point.cpu().clone()))
        if any(best is None for best in bests):
            raise Skip
        value, point = min(bests, key=lambda best: best[0])
        return outcome._replace(value=value, point=point.to(joint.device))

    def _stage(self, joint: Joint, run: dict[str, Any], trial: Trial) -> Outcome:
        x = run["point"]

        def function(points: Tensor) -> Tensor:
            """The step's first call also scores the best point again, which costs a vectorized closure nothing."""
            if trial.started:
                losses = trial.score(joint.values(points))
            else:
                own, losses = trial.score(joint.values(torch.cat([x[None], points]))).split([1, len(points)])
                if "scored" not in run and own.isnan() and losses.isnan().all():
                    raise ValueError("The closure's loss is NaN at the parameters' values and at every candidate.")
                objective.replace_best(x[None], own.nan_to_num(math.inf, math.inf, -math.inf))
            return losses.to(torch.promote_types(trial.dtype, torch.float32))

        target = Target(joint.manifold, joint.region, function, False, None, Geodesics(joint.manifold), joint.beta)
        context = Context(Randomness(self._seed(-self._ranks.rank), joint.dtype, joint.device), compile=False)
        objective = Objective(context, target, x[None])
        walkers, islands = self._population(joint)
        objective.width = walkers
        annealing = self.schedule is not None or self.kernel is not None
        # A kernel's step size is that of the parameter with the largest unit, at a rate of 1.
        extent = max(run["units"]) if annealing else usual_extent(joint.manifold)
        rates = [float(self.param_groups[slot.group]["lr"]) / extent for slot in joint.slots]
        objective.scale = joint.per_coordinate([lr * unit for lr, unit in zip(rates, run["units"], strict=True)])
        if not annealing:
            total = self.total_steps or math.inf
            return cmaes_step(objective, extent, run["memory"], walkers, islands, total - run["steps"], total)
        # Only the paper's schedule and the adaptive one rely on each stage reaching its equilibrium.
        steps = None if self.schedule is None or isinstance(self.schedule, GoyalShetty) else 1
        kernel, schedule = self.kernel or GeodesicWalk(), self.schedule or Adaptive()
        if kernel.shaped is None and joint.manifold.exact:  # so few walkers cannot give a covariance
            kernel = kernel.preconditioned(False)
        solver = PopulationAnnealing(kernel, schedule, x[None, None], steps, online=True, first_stage=run["steps"])
        return annealing_step(objective, extent, run["memory"], walkers, solver)
