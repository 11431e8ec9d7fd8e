"""What versions 1 and 2 stored, as the present states. Their objects come as namespaces, with the old names."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.minimize.restarts import new_slot


def upgrade(records: dict[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """A ``Search`` with the old run's best point, minima, history and walkers. Other rounds under way begin again."""
    if "run" not in records:
        return {}
    run = records["run"]
    objective, plan = run.objective, getattr(run.plan, "kind", None)
    best = _doubles(objective.value)
    point = objective.point.reshape(run.home.shape)
    problem = {"gradient": run.gradient and plan != "Averaging", "calibrated": best + math.inf}
    problem |= {"spread": _doubles(run.spread), "range": run.ranges, "unused": run._pool[:, :0]}
    if run.kind == "BatchRun":
        flat = run.ranges == 0
        problem |= {"flat": flat, "plateau": best.masked_fill(~flat, math.inf), "archive": _batch_archive(run, point)}
    else:
        flat = torch.full_like(best, run.reason == "flat", dtype=torch.bool)
        plateau = getattr(run, "_plateau", math.inf)
        problem |= {"flat": flat, "plateau": _doubles(plateau), "archive": _archive(run.tally, point, plateau)}
    problem["graded"] = torch.zeros_like(flat)
    state = {"reason": run.reason, "done": run.reason is not None, "problem": problem}
    problem["objective"] = {"point": point, "best": best, "effort": objective.effort, "width": objective.width}
    state["starts"] = {"feasible": getattr(run, "_footholds", None), "pool": run._pool, "fallback": run.home}
    state["starts"]["sample"] = run._sample
    state["history"] = {
        "temperature": [_doubles(temperature)[None] for temperature, _, _ in run.stages],
        "best": [_doubles(value)[None] for _, value, _ in run.stages],
        "evaluations": [count for _, _, count in run.stages],
    }
    state["averaging"] = None
    if plan == "Averaging":
        state["averaging"] = {"repeats": run.plan.repeats, "stderr": _doubles(run.stderr)}
        state["averaging"] |= {"candidate": run.plan.centre[None], "done": state["done"] or not run.plan.repeats}
    if plan == "Classical" and run.plan.stages:
        position, _, lowered = run.plan.population.state.fields[:3]
        walkers = (position if lowered is None else lowered).flatten(1, 2)
        step = float(run.plan.population.tuning["step"].mean())
        cooling = _cooling(walkers, step, run.plan.stages, run.plan.temperature, run.plan.range)
        state["restarts"] = _restarts([cooling], [0])
    return {"anneal": ("run", state)}


def _doubles(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").view(-1)


def _entries(points: Tensor, values: Tensor, slack: Tensor) -> dict[str, Tensor]:
    return {"points": points, "values": values, "slack": slack, "count": (values < math.inf).long()}


def _archive(tally: Any, point: Tensor, plateau: float) -> dict[str, Any]:
    ended = sorted(value for value in tally.lowest if value < math.inf)
    limit = tally.best + tally.tolerance
    rows = [(value, 0.0, point[0] if tally.point is None else tally.point) for value in ended if value <= limit]
    rows += sorted((end.fields for end in tally.ends.values() if end.fields[0] > limit), key=lambda row: row[0])
    values, slack, points = zip(*rows, (math.inf, 0.0, point[0]), strict=True)
    stranded = sum(value >= plateau - tally.tolerance for value in ended)
    return {
        "entries": _entries(torch.stack(points)[None], _doubles(values)[None], _doubles(slack)[None]),
        "islands": _doubles(len(ended)).long(),
        "stranded": _doubles(stranded).long(),
        "tolerance": _doubles(tally.tolerance),
    }


def _batch_archive(run: Any, point: Tensor) -> dict[str, Any]:
    """A batch kept only the values of its islands, so those that ended above the best are left out."""
    values = torch.cat([run.ends, run.ranges[:, None] + math.inf], 1).sort(-1)[0]
    values = values.masked_fill(values > (run.objective.value + run.tolerance)[:, None], math.inf)
    islands = torch.full_like(run.ranges, run.ends.shape[1], dtype=torch.int64)
    entries = _entries(point[:, None].repeat_interleave(values.shape[1], 1), values, torch.zeros_like(values))
    return {"entries": entries, "islands": islands, "stranded": 0 * islands, "tolerance": run.tolerance}


def _cooling(walkers: Tensor, step: float, stage: int, temperature: Tensor, ranges: Any) -> dict[str, Any]:
    state = {"walkers": walkers, "step": step, "stage": stage, "idle": 0, "temperature": temperature.double().view(-1)}
    return state | {"range": _doubles(ranges).to(walkers.device)}


def _restarts(states: list[Any], rounds: list[int], leader: int | None = None) -> dict[str, Any]:
    slots = [new_slot(index, state, rounds[index]) for index, state in enumerate(states)]
    return {"slots": slots, "leader": leader or 0, "found": 0, "refining": leader is not None}


def upgrade_memory(memory: dict[str, Any], steps: int) -> dict[str, Any]:
    """That of a ``GeodesicAnnealing`` of format 1."""
    if "search" in memory:
        old = memory["search"]
        step = float(old["steps"][0, 0])
        cooling = _cooling(old["points"], step, steps, old["temperature"], memory["spread"])
        return {"restarts": _restarts([cooling], [0])}
    if "clouds" not in memory:
        return memory
    states = [_cmaes(cloud) if "search" in cloud else None for cloud in memory["clouds"]]
    rounds = [cloud["count"] for cloud in memory["clouds"]]
    return {"best_step": memory["best_step"], "restarts": _restarts(states, rounds, memory["owner"])}


def _cmaes(cloud: dict[str, Any]) -> dict[str, Any]:
    old = cloud["search"]
    state = {name: old[name] for name in ("anchor", "shift", "path", "root", "idle", "walkers")}
    state |= {name: cloud[name] for name in ("start", "ceiling", "refines") if name in cloud}
    return state | {
        "median": old["level"],
        "lowest": old["values"][:, :1],
        "generation": old["stages"],
        "widest": math.inf,
    }
