import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.kernels.reflection import Table, billiard, billiard_table, reflect
from torchgeowalk.manifolds import linalg
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import Preconditioned, State, Target, spread_over

MOST_LEAPS = 256


class _Flight(NamedTuple):
    """A trajectory in progress."""

    state: State
    velocity: Tensor
    #: The log of the Hastings ratio so far, before the change of potential and the final kinetic energy.
    log_ratio: Tensor
    time: Tensor
    #: The leaps that were lost at a boundary, as ``reflect`` counts them.
    turns: Tensor
    #: Of each velocity coordinate at the start.
    variance: Tensor


@dataclass(frozen=True)
class Hamiltonian(Kernel):
    """Geodesic Hamiltonian Monte Carlo (Byrne and Girolami 2013): kicks by the gradient, between geodesic drifts.

    It reflects from boundaries that have normals, and turns back at others. The step and the number of leaps are
    tuned across the population and then frozen. Each walker draws its own step at random, which breaks resonances and
    frees it from places that are stiffer than the rest.

    In a Gaussian well of curvature c, leaps of length h conserve the energy exactly if the kinetic part is divided by
    1 - c h² / 4. Velocities are drawn and judged by that kinetic energy, with the walkers' mean curvature for c. Any
    kinetic energy gives the exact law, and this one leaves only the target's departure from a Gaussian to be rejected.
    """

    shaped: bool | None = None
    uses_gradient = True
    aim, gain = 0.85, 0.4

    def start(self, target: Target, step: Tensor) -> Tuning:
        return {"step": step, "leaps": 3, "chosen": False, "table": None}

    def plan(self, target: Target, state: State, tuning: Tuning) -> Tuning:
        tuning = {**tuning, "curvature": _curvature(target, state)}
        if not tuning["chosen"]:
            step = tuning["bearable" if "bearable" in tuning else "step"]
            leaps, turn = tuning["leaps"], 0.7
            if isinstance(target.motion, Preconditioned):
                # In units of the target's spread, a quarter of an oscillation gives an independent point.
                leaps = min(math.ceil(1.6 / float(step.quantile(0.3))), 24)
                turn = min(1.65 / leaps, 1.35)
            # Acceptance alone would let a path swing right across the well, to a point just as far from its centre.
            longest = turn * tuning["curvature"].rsqrt()
            tuning = {**tuning, "leaps": leaps, "longest": longest, "step": torch.minimum(step, longest)}
        return {**tuning, "table": billiard_table(target, state.position, tuning["step"], tuning["leaps"])}

    def tune(self, target: Target, tuning: Tuning, info: Info) -> Tuning:
        """``bearable`` is the step that acceptance allows, and ``longest`` the one that the path's length does."""
        step: Tensor = super().tune(target, tuning, info)["step"]
        return {**tuning, "bearable": step, "step": torch.minimum(step, tuning.get("longest", step))}

    def variants(self, tuning: Tuning) -> list[Tuning]:
        leaps = tuning["leaps"]
        counts = {min(max(leaps + 1, leaps * 3 // 2), MOST_LEAPS), max(1, leaps * 2 // 3)} - {leaps}
        return [{**tuning, "leaps": count, "chosen": True} for count in sorted(counts, reverse=True)]

    def compiles_in_pieces(self, tuning: Tuning) -> bool:
        return tuning["leaps"] > 6 or tuning["table"] is not None

    def cost(self, tuning: Tuning) -> int:
        return tuning["leaps"]

    def effort(self, tuning: Tuning) -> float:
        return 2 + tuning["leaps"] * (2 + (tuning["table"].bounces if tuning["table"] else 0))

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return *super().noise(target, tuning, random, *size), random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform, jitter = noise
        flight = jit(_launch)(target, state, tuning["step"], tuning.get("curvature", 0.0), z, jitter)
        for _ in range(tuning["leaps"]):
            if tuning["table"]:
                flight = _billiard_leap(target, state, flight, tuning["table"], jit)
            else:
                flight = jit(_leap)(target, state, flight)
        state, probability, divergent = jit(_land)(target, state, flight, uniform)
        if target.region is not None:  # turning back costs no acceptance, but a step that often does is too long
            probability = probability * (1 - flight.turns / tuning["leaps"]) ** 2
        return state, Info(probability, divergent)


def _curvature(target: Target, state: State) -> Tensor:
    """Of each problem's potential, for each direction and in the motion's units: the mean square of the force."""
    motion = target.motion
    assert state.force is not None
    squares = motion.pair(state.position, state.force, motion.sharp(state.force)).flatten(1)
    squares = torch.minimum(squares, 5 * squares.median(-1, keepdim=True).values).mean(-1).view(-1, 1, 1)
    if isinstance(motion, Preconditioned):  # whose units make it 1, unless walls or separate modes confine the walkers
        return (squares / motion.parametrization.dim).clamp_max(1)
    return squares / target.manifold.dim


def _kick(target: Target, state: State, velocity: Tensor, time: Tensor) -> Tensor:
    assert state.force is not None
    return velocity - spread_over(time, velocity) * target.motion.sharp(state.force)


def _launch(target: Target, state: State, step: Tensor, curvature: Any, z: Tensor, jitter: Tensor) -> _Flight:
    # Within a fifth of the step, and now and then far less.
    time = step * torch.minimum(0.8 + 0.4 * jitter, 25 * jitter)
    variance = (1 - curvature / 4 * time * time).clamp_min(0.25)
    velocity = target.motion.velocity(state.position, z)
    kinetic = target.motion.kinetic(state.position, velocity)
    velocity = _kick(target, state, velocity * spread_over(variance.sqrt(), velocity), time / 2)
    return _Flight(state, velocity, kinetic, time, torch.zeros_like(time), variance)


def _leap(target: Target, start: State, flight: _Flight) -> _Flight:
    if target.region is None:
        return _arrive(target, start, flight, *target.motion.flow(flight.state.position, flight.velocity, flight.time))
    q, v, log_jacobian, turned = reflect(target, flight.state.position, flight.velocity, flight.time)
    return _arrive(target, start, flight._replace(turns=flight.turns + turned), q, v, log_jacobian)


def _billiard_leap(target: Target, start: State, flight: _Flight, table: Table, jit: Jit) -> _Flight:
    drift = billiard(table, flight.state.position, flight.velocity, flight.time, jit)
    return jit(_arrive)(target, start, flight, *drift)


def _arrive(
    target: Target, start: State, flight: _Flight, q: Tensor, v: Tensor, log_jacobian: Tensor | float
) -> _Flight:
    state = target.evaluate(q, fallback=start.point, gradient=True)
    # A trajectory that has blown up is lost. It all but halts, so that it calls the function nowhere wilder.
    lost, marked = ~(target.rise(start, state) < 1000), state.energy == -math.inf
    time = torch.where(lost | marked, 1e-20, flight.time)
    log_ratio = torch.where(lost, -math.inf, flight.log_ratio + log_jacobian)
    return _Flight(state, _kick(target, state, v, time), log_ratio, time, flight.turns, flight.variance)


def _land(target: Target, start: State, flight: _Flight, uniform: Tensor) -> tuple[State, Tensor, Tensor]:
    end = flight.state
    velocity = _kick(target, end, flight.velocity, -flight.time / 2)  # the last kick should have been a half
    rise = target.rise(start, end)
    log_ratio = flight.log_ratio - target.motion.kinetic(end.position, velocity) / flight.variance - rise
    log_ratio = torch.where(end.energy == -math.inf, math.inf, log_ratio)
    state, _ = metropolis(start, end, log_ratio, uniform.log())
    return state, linalg.finite_part(log_ratio.clamp_max(0).exp()), (rise > 500) & (rise < math.inf)
