"""The sampler's records in checkpoints of versions 1 and 2, as the states of today's phases."""

from typing import Any

from torchgeowalk.target import State

Plain = dict[str, Any]
_KERNELS = {"Hamiltonian": "hamiltonian", "GeodesicWalk": "walk", "AxisWalk": "walk"}
_MOVES = {"Flip": "flip", "Redraw": "uniform", "Jump": "mixture", "Stretch": "radial"}
_PARTS = {
    "Geodesics": "geodesics",
    "Shaped": "preconditioned",
    "Reference": "gaussian",
    "FittedReference": "fitted",
    "Mixture": "gaussians",
    "Unnormalised": "own law",
    "Bump": "bump",
}


def upgrade(records: dict[str, Any]) -> dict[str, tuple[str, Plain]]:
    """Records are in the order of their making, and a later one of a warm-up holds newer walkers."""
    phases: dict[str, tuple[str, Plain]] = {}
    for name, old in records.items():
        run, found, part = name.partition("/warm-up")
        if found:
            before = phases.get(run + found, ("", {}))[1]
            phases[run + found] = name, _warm_up(part, old, before)
        elif name.endswith("/draws") and "evening out" not in name:
            phases[name] = name, _chains(old)
    return phases


def _warm_up(part: str, old: Any, before: Plain) -> Plain:
    state: Plain = {"hot": None, "stages": 0, "mixed": False, "peaks": None, "thin": 1, "probes": None, "doubts": []}
    state |= before
    match part, old:
        case "/tempering/start", population:
            state["phase"] = "temper"
        case "/tempering/cooling", (stages, hot, population):
            state |= {"phase": "temper", "stages": stages, "hot": upgrade_target(hot)}
        case "/tempering", (population, hot):
            state |= {"phase": "settle", "hot": upgrade_target(hot)}
        case "/settling", (_, population):  # again, as its doubts were not stored
            state["phase"] = "settle"
        case "/modes", (population, doubts, peaks):
            state |= {"phase": "select_kernel", "peaks": peaks, "doubts": [doubt.fields for doubt in doubts]}
        case "/choice", population:
            state["phase"] = "freeze"
        case _:
            population = old.population
            state |= {"phase": "done", "thin": old.thin, "probes": getattr(old, "lookouts", None)}
            state["doubts"] = [doubt.fields for doubt in old.doubts]
    return state | {"population": upgrade_population(population)}


def _chains(old: Any) -> Plain:
    state = {name: getattr(old, name) for name in ("thin", "restarts", "count", "steps", "accepted", "divergent")}
    draws = {"points": old._points[: old.count], "energies": old._energies[: old.count]}
    state |= {"done": False, "ess_history": old.trail, "planned": len(old._points), "host": draws}
    return state | {"population": upgrade_population(old.population)}


def upgrade_population(old: Any) -> Plain:
    state = {name: getattr(old, name) for name in ("steps", "weighted", "log_mass", "centers")}
    kernel = {"name": _KERNELS.get(old.kernel.kind, "given"), "shaped": getattr(old.kernel, "shaped", None)}
    if getattr(old.kernel, "length", None) is not None:
        kernel["name"] = "given"
    return state | {
        "target": upgrade_target(old.target),
        "kernel": kernel,
        "state": dict(zip(State._fields, old.state.fields, strict=True)),
        "tuning": upgrade_tuning(old.tuning),
        "global_moves": [_fields(move) | {"name": _MOVES[move.kind]} for move in old.crossings],
    }


def upgrade_tuning(old: Plain) -> Plain:
    names = {"leaps": "num_steps", "bearable": "stable_step"}
    tuning = {names.get(key, key): value for key, value in old.items()}
    if tuning.get("table") is not None:
        normals, offsets, both, bounces = tuning["table"].fields
        pushes, rebounds = (part.contiguous() for part in both.split(normals.shape[::-1], -1))
        tuning["table"] = {"normals": normals, "offsets": offsets, "pushes": pushes, "rebounds": rebounds}
        tuning["table"] |= {"bounces": bounces, "usual": bounces}
    return tuning


def upgrade_target(old: Any) -> Plain:
    bump = _part(old.function) if getattr(old.function, "kind", None) == "Bump" else None
    return {"beta": old.beta, "motion": _part(old.motion), "reference": _part(old.reference), "bump": bump}


def _fields(old: Any) -> Plain:
    fields = {key: value for key, value in vars(old).items() if key != "fields"}
    if "cover" in fields:
        fields["parametrization"] = {"part": "parametrization", "variant": fields.pop("cover").variant}
    return {key: {"part": key} if key in ("manifold", "target") else _part(value) for key, value in fields.items()}


def _part(old: Any) -> Any:
    return _fields(old) | {"part": _PARTS[old.kind]} if hasattr(old, "kind") else old
