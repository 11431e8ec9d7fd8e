"""Populations and targets as plain data. What the call was given, such as its functions, is left out."""

from typing import Any

from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, Kernel
from torchgeowalk.kernels.global_moves import Flip, FunnelScaling, MixtureProposal, RadialScaling, UniformProposal
from torchgeowalk.kernels.surface_jump import SurfaceJump
from torchgeowalk.kernels.wall_scaling import WallScaling
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.smc.population import Population
from torchgeowalk.target import FittedReference, Geodesics, Mixture, Motion, Preconditioned, Reference, State, Target
from torchgeowalk.target.reference import Bump, Unnormalised

Plain = dict[str, Any]
#: The kernels that a run picks by itself, and its global moves, by their names in a checkpoint.
KERNELS: dict[str, Any] = {"hamiltonian": Hamiltonian, "walk": GeodesicWalk}
GLOBAL_MOVES: dict[str, Any] = {
    "flip": Flip,
    "uniform": UniformProposal,
    "mixture": MixtureProposal,
    "radial": RadialScaling,
    "funnel": FunnelScaling,
    "wall": WallScaling,
    "surface": SurfaceJump,
}
_NAMES = {kind: name for name, kind in (KERNELS | GLOBAL_MOVES).items()}


def save_population(population: Population) -> Plain:
    kernel = population.kernel
    picked = type(kernel) in _NAMES and kernel == type(kernel)(shaped=kernel.shaped)  # type: ignore[call-arg]
    return vars(population) | {
        "target": save_target(population.target),
        "kernel": {"name": _NAMES[type(kernel)] if picked else "given", "shaped": kernel.shaped},
        "state": population.state._asdict(),
        "global_moves": [_save(move) | {"name": _NAMES[type(move)]} for move in population.global_moves],
    }


def load_population(saved: Plain, target: Target, kernel: Kernel | None) -> Population:
    """For a call with this ``target``, which was given this ``kernel``."""
    name, shaped = saved["kernel"]["name"], saved["kernel"]["shaped"]
    if name in KERNELS:
        kernel = KERNELS[name](shaped=shaped)
    assert kernel is not None
    global_moves = []
    for move in saved["global_moves"]:
        settings = {key: _load(value, target) for key, value in move.items() if key != "name"}
        global_moves.append(GLOBAL_MOVES[move["name"]](**settings))
    live: Plain = {
        "target": load_target(saved["target"], target),
        "kernel": kernel.preconditioned() if shaped and not kernel.shaped else kernel,
        "state": State(**saved["state"]),
        "global_moves": tuple(global_moves),
    }
    return Population(**saved | live)


def save_target(target: Target) -> Plain:
    bump = _save(target.function) if isinstance(target.function, Bump) else None
    return {"beta": target.beta, "motion": _save(target.motion), "reference": _save(target.reference), "bump": bump}


def load_target(saved: Plain, target: Target) -> Target:
    function = target.function if saved["bump"] is None else _load(saved["bump"], target)
    motion: Motion = _load(saved["motion"], target)
    return target.but(beta=saved["beta"], motion=motion, reference=_load(saved["reference"], target), function=function)


#: The parts of a target, which are frozen dataclasses, by their names in a checkpoint.
PARTS: dict[str, Any] = {
    "geodesics": Geodesics,
    "preconditioned": Preconditioned,
    "gaussian": Reference,
    "fitted": FittedReference,
    "gaussians": Mixture,
    "own law": Unnormalised,
    "bump": Bump,
}
_PART_NAMES = {kind: name for name, kind in PARTS.items()}


def _save(value: Any) -> Any:
    if isinstance(value, Parametrization):
        return {"part": "parametrization", "variant": value.variant}
    if not isinstance(value, (*PARTS.values(), Kernel)):
        return value
    fields = {key: {"part": key} if key in ("manifold", "target") else _save(item) for key, item in vars(value).items()}
    return fields if isinstance(value, Kernel) else fields | {"part": _PART_NAMES[type(value)]}


def _load(saved: Any, target: Target) -> Any:
    if not isinstance(saved, dict):
        return saved
    if saved["part"] == "target":
        return target
    if saved["part"] == "manifold":
        return target.manifold
    if saved["part"] == "parametrization":
        usual = target.manifold.parametrization()
        assert usual is not None
        return usual if saved["variant"] is None else usual.with_variant(saved["variant"])
    return PARTS[saved["part"]](**{key: _load(item, target) for key, item in saved.items() if key != "part"})
