"""From a search that has ended to its result: pooling the ranks, the verdict, and the ``Minimum``."""

from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk._compat import tree_map_only
from torchgeowalk.minimize import stopping
from torchgeowalk.minimize.archive import Archive
from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.result import History, LocalMinimum, Minimum
from torchgeowalk.minimize.search import Search
from torchgeowalk.minimize.verification import RUNNERS_UP

NUDGES = 8  # doublings of one rounding, by which a point on a wall may be moved inside
#: Of the ranks' reasons, the first of these is the run's.
_PRECEDENCE = ("stop_below", "interrupted", "unbounded", "max_seconds", "max_evaluations", "stalled")
_ADVICE = {
    "max_evaluations": "It spent max_evaluations first. Raise that.",
    "max_seconds": "It reached max_seconds first. Raise that.",
    "stalled": "It stopped making progress. To search for longer, pass max_evaluations or max_seconds.",
    "schedule": "The schedule ended first. Cool more slowly, use more walkers, or leave out kernel and schedule.",
    "flat": "The objective was the same at every point tried. If it is lower somewhere, give such a point as init.",
    "unbounded": "The objective seems to have no lower bound. Check its sign, or pass a bounded region.",
    "interrupted": "It was interrupted.",
}
_NEEDLES = (
    " The objective is flat over most of the space, so a deeper well may lie unseen. Soften it, as by a wider "
    "threshold, and give that minimum as init."
)


def pool(search: Search, reason: str) -> str:
    """Give every rank's search the same best, archive, history and count. Returns their common reason."""
    context, problem = search.context, search.problem
    if context.ranks.size == 1:
        return reason
    objective = problem.objective
    mine = {"point": objective.point, "best": objective.best, "tolerance": problem.archive.tolerance}
    mine |= {"stderr": search.averaging.stderr if search.averaging else torch.zeros_like(objective.best)}
    mine |= {"flat": problem.flat, "plateau": problem.plateau}
    rest = reason, context.evaluations, search.history, vars(problem.archive)
    sent = tree_map_only(Tensor, lambda tensor: tensor.cpu().clone(), (mine, *rest))
    everyone = tree_map_only(Tensor, lambda tensor: tensor.to(context.random.device), context.ranks.gather(sent))
    standings, reasons, counts, histories, archives = zip(*everyone, strict=True)

    stacked = {name: torch.stack([theirs[name] for theirs in standings], 1) for name in mine}
    winners = stacked["best"].argmin(-1)
    won = {name: pick(field, winners) for name, field in stacked.items()}
    objective.replace_best(won["point"], won["best"])
    problem.flat, problem.plateau = won["flat"], won["plateau"]
    problem.archive = archive = Archive(objective.fallback)
    archive.tolerance = won["tolerance"]
    for theirs in archives:
        archive.extend(theirs["entries"])
        archive.islands, archive.stranded = archive.islands + theirs["islands"], archive.stranded + theirs["stranded"]
    if search.averaging is not None:
        search.averaging.stderr = won["stderr"]
    context.evaluations = sum(counts)
    search.history = histories[int(winners[0])]
    return next((first for first in _PRECEDENCE if first in reasons), reasons[int(winners[0])])


def conclude(search: Search, reason: str) -> tuple[Minimum, list[verdict.Doubt]]:
    problem, objective, batch = search.problem, search.problem.objective, search.call.target.batch
    _move_inside(problem)
    best, evaluations = objective.best, search.context.evaluations
    if not search.started:
        index = int(best.argmax())
        raise ValueError(
            f"objective was NaN or +inf at all {evaluations:,} points tried"
            f"{f' for problem {index}' if batch else ''}, such as x = {checks.show(objective.point[index])}. "
            f"If it has a value somewhere, give such a point as init."
        )
    agreeing, unbounded, needles = (
        stopping.agreeing(problem),
        stopping.unbounded(problem),
        stopping.among_needles(problem),
    )
    # A run that a limit cut short may have had too few islands for their agreement to mean much.
    agreed = stopping.settled(problem) if reason in ("max_evaluations", "max_seconds") else agreeing >= stopping.QUORUM
    if reason == "schedule" and search.annealing is not None and search.annealing.paper:
        # One lucky trial says little, and the paper promises success for most.
        islands = problem.archive.islands
        agreed = agreeing >= (islands // 2).clamp_min(stopping.QUORUM).minimum(islands)
    unsure = unbounded | needles | ~agreed | (reason == "interrupted")
    if objective.stop_below is not None:  # a noisy value may be below the goal by luck, so its own test has decided
        unsure &= reason != "stop_below" if objective.noisy else best > objective.stop_below
    if (unsure & unbounded).any():
        reason = "unbounded"
    elif reason in ("stalled", "agreement"):
        reason = "agreement" if not unsure.any() else "flat" if stopping.flat(problem)[unsure].all() else "stalled"
    index = int(unsure.int().argmax())
    islands = problem.archive.islands[index]
    support = f"which {agreeing[index]} of {islands} islands reached" if islands else "as no island came to an end"
    message = (
        f"gw.anneal cannot vouch for its best value, {best[index]:.10g}, {support} in {evaluations:,} evaluations. "
        f"{_ADVICE.get(reason)}"
    )
    doubts = verdict.doubts((unsure.cpu(), message + (_NEEDLES if needles[index] else "")))
    return minimum(search, reason, ~unsure), doubts


def minimum(search: Search, reason: str, converged: Tensor) -> Minimum:
    problem, objective, context = search.problem, search.problem.objective, search.context
    if search.history["evaluations"][-1:] != [context.evaluations]:
        search.report("end", None, {"values": objective.best})
    # A float32 run keeps the digits of an objective that works in float64.
    value = objective.best.to(context.random.dtype)
    value = value if objective.noisy or (value == objective.best).all() else objective.best

    def own(field: Tensor) -> Tensor:
        return (field if search.call.target.batch else field[0]).clone()

    def number(field: Tensor) -> Any:
        return field if search.call.target.batch else field.item()

    points, values, counts = problem.archive.runners_up(objective.best, RUNNERS_UP)
    others = zip(points.unbind(1), values.to(value).unbind(1), counts.unbind(1), strict=True)
    curves = [own(torch.cat(search.history[name]).mT.to(value)) for name in ("temperature", "best")]
    return Minimum(
        point=own(objective.point),
        value=own(value),
        stderr=0.0 if search.averaging is None else number(search.averaging.stderr),
        converged=number(converged),
        reason=reason,
        evaluations=context.evaluations,
        agreeing=number(stopping.agreeing(problem)),
        islands=int(problem.archive.islands.max()),
        runners_up=tuple(LocalMinimum(own(x), own(height), number(count)) for x, height, count in others),
        history=History(curves[0], curves[1], value.new_tensor(search.history["evaluations"], dtype=torch.int64)),
    )


def _move_inside(problem: Problem) -> None:
    """If rounding puts a best point outside when it is tested alone, move it a few roundings towards one inside."""
    objective, manifold = problem.objective, problem.manifold
    x, eps = objective.point, torch.finfo(problem.random.dtype).eps
    moved = x
    for doublings in range(0 if problem.region is None else NUDGES):
        outside = ~objective.target.inside(moved[:, None])[:, 0]
        if not outside.any():
            objective.replace_best(moved, objective.best)
            return
        nudged = manifold.projx(x.lerp(objective.fallback, eps * 2**doublings))
        moved = torch.where(manifold.per_point(outside), nudged, moved)
