import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.kernels.billiard import Table, billiard, billiard_table, has_walls
from torchgeowalk.kernels.reflection import reflect
from torchgeowalk.manifolds import linalg
from torchgeowalk.numerics import HUGE
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import Preconditioned, State, Target, spread_over

MOST_STEPS, MOST_PLANNED_STEPS, UNROLLED_STEPS = 256, 24, 6  # in a trajectory; before any is measured; in one graph
QUARTER_PERIOD = 1.6  # in units of the target's spread: a trajectory this long gives an independent point
BILLIARD_TIME = 2.0  # the same between walls, where no force sets a period
STIFF_PROBLEMS = 0.3  # the quantile of a batch's step sizes from which its trajectories are planned
LONGEST_TRAJECTORY, LONGEST_STEP, ROUND_STEP = 1.65, 1.35, 0.7  # in radians of an oscillation; steps diverge at 2
FORCE_OUTLIER = 5  # squared forces are cut at so many times their median
JITTER, SHORT_STEP_ODDS = 0.2, 25  # steps vary by this share, and one in so many is far shorter, for stiff places
WIDE_ODDS = 1.4  # in their place, where stiffness varies: most steps are then of any length up to the longest
LEAST_VARIANCE = 0.25  # of a velocity: the matched kinetic energy is for steps short of divergence
DIVERGENT_RISE, LOST_RISE = 500, 1000  # in nats: of a trajectory that counts as divergent, and of one that is halted
POLE_STEP, POLE_ACCEPTANCE = 0.3, 0.5  # between walls, a step is shorter than this only to keep such a share of the aim
HALTED = 1e-20  # a step size that moves nothing, yet can be divided by


class _Trajectory(NamedTuple):
    """A trajectory in progress."""

    state: State
    velocity: Tensor
    #: The log of the Hastings ratio so far, before the change of potential and the final kinetic energy.
    log_ratio: Tensor
    time: Tensor
    #: The leapfrog steps that were lost at a boundary, as ``reflect`` counts them.
    turns: Tensor
    #: Of each velocity coordinate at the start.
    variance: Tensor
    #: Whether it was lost and has been sent back to its start, and whether that was for diverging.
    returned: Tensor
    diverged: Tensor
    #: Between walls, where a density may have a pole: the size at which forces are cut.
    strongest: Tensor | None


@dataclass(frozen=True)
class Hamiltonian(Kernel):
    """Geodesic Hamiltonian Monte Carlo (Byrne and Girolami 2013): kicks by the gradient, between geodesic drifts.

    It reflects from boundaries that have normals, and turns back at others. The step and the number of leapfrog steps
    are tuned across the population and then frozen. Each walker draws its own step at random, which breaks resonances
    and frees it from places that are stiffer than the rest.

    In a Gaussian well of curvature c, leapfrog steps of length h conserve the energy exactly if the kinetic part is
    divided by 1 - c h² / 4. Velocities are drawn and judged by that kinetic energy, with the walkers' mean curvature
    for c. Any kinetic energy gives the exact law, and this one leaves only the target's departure from a Gaussian to be
    rejected.

    Args:
        shaped: Whether to precondition by the population's covariance, as a mass matrix. By default, where that suits.

    Example:
        >>> import torchgeowalk as gw
        >>> gw.sample(gw.Sphere(3), lambda x: 5 * x[:, 2], kernel=Hamiltonian(), seed=0).converged
        True
    """

    shaped: bool | None = None
    uses_gradient = True
    aim, gain = 0.85, 0.4

    def start(self, target: Target, step: Tensor) -> Tuning:
        return {"step": step, "num_steps": 3, "chosen": False, "table": None}

    def plan(self, target: Target, state: State, tuning: Tuning) -> Tuning:
        tuning, walled = {**tuning, "curvature": _curvature(target, state)}, has_walls(target)
        if walled and "stable_step" not in tuning and not tuning["curvature"].any():  # with no force, no step errs
            tuning["step"] = torch.full_like(tuning["step"], target.motion.longest_step)
        if not tuning["chosen"]:
            step = tuning["stable_step" if "stable_step" in tuning else "step"]
            num_steps, turn = tuning["num_steps"], ROUND_STEP
            if isinstance(target.motion, Preconditioned):
                num_steps = min(math.ceil(QUARTER_PERIOD / float(step.quantile(STIFF_PROBLEMS))), MOST_PLANNED_STEPS)
                turn = min(LONGEST_TRAJECTORY / num_steps, LONGEST_STEP)
            # Acceptance alone would let a path swing right across the well, to a point just as far from its centre.
            longest = turn * tuning["curvature"].rsqrt()
            if walled:
                longest = longest.clamp_max(BILLIARD_TIME / num_steps)
            tuning = {**tuning, "num_steps": num_steps, "longest": longest, "step": torch.minimum(step, longest)}
        table = billiard_table(target, state.position, tuning["step"], tuning["num_steps"]) if walled else None
        return {**tuning, "table": table}

    def tune(self, target: Target, tuning: Tuning, info: Info) -> Tuning:
        """``stable_step`` is the step that acceptance allows, and ``longest`` the one that the path's length does."""
        step: Tensor = super().tune(target, tuning, info)["step"]
        if _may_have_poles(target, tuning):  # passing a pole costs as much energy at any step size
            lenient = super().tune(target, tuning, Info(info.acceptance / POLE_ACCEPTANCE))["step"]
            step = step.maximum(lenient.clamp_max(POLE_STEP))
        return {**tuning, "stable_step": step, "step": torch.minimum(step, tuning.get("longest", step))}

    def variants(self, tuning: Tuning) -> list[Tuning]:
        num_steps = tuning["num_steps"]
        counts = {min(max(num_steps + 1, num_steps * 3 // 2), MOST_STEPS), max(1, num_steps * 2 // 3)} - {num_steps}
        return [{**tuning, "num_steps": count, "chosen": True} for count in sorted(counts, reverse=True)]

    def compiles_in_pieces(self, tuning: Tuning) -> bool:
        return tuning["num_steps"] > UNROLLED_STEPS or tuning["table"] is not None

    def cost(self, tuning: Tuning) -> int:
        return tuning["num_steps"]

    def effort(self, tuning: Tuning) -> float:
        return 2 + tuning["num_steps"] * (2 + (tuning["table"]["usual"] if tuning["table"] else 0))

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return *super().noise(target, tuning, random, *size), random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform, jitter = noise
        odds = WIDE_ODDS if tuning.get("wide") else SHORT_STEP_ODDS
        step, curvature, walled = tuning["step"], tuning.get("curvature", 0.0), _may_have_poles(target, tuning)
        trajectory = jit(_begin)(target, state, step, curvature, z, jitter, odds, walled)
        for _ in range(tuning["num_steps"]):
            if tuning["table"]:
                trajectory = _billiard_leapfrog(target, state, trajectory, tuning["table"], jit)
            else:
                trajectory = jit(_leapfrog)(target, state, trajectory)
        state, probability, divergent = jit(_accept_or_reject)(target, state, trajectory, uniform)
        if target.region is not None:  # turning back costs no acceptance, but a step that often does is too long
            probability = probability * (1 - trajectory.turns / tuning["num_steps"]) ** 2
        return state, Info(probability, divergent)


def _may_have_poles(target: Target, tuning: Tuning) -> bool:
    return bool(tuning["table"]) and target.function is not None


def _curvature(target: Target, state: State) -> Tensor:
    """Of each problem's potential, for each direction and in the motion's units: the mean square of the force."""
    motion = target.motion
    assert state.force is not None
    squares = motion.pair(state.position, state.force, motion.sharp(state.force)).flatten(1)
    squares = squares.nan_to_num(HUGE, HUGE).clamp_min(0)  # rounding in a very ill-conditioned covariance
    squares = torch.minimum(squares, FORCE_OUTLIER * squares.median(-1, keepdim=True).values).mean(-1).view(-1, 1, 1)
    if isinstance(motion, Preconditioned):  # whose units make it 1, unless walls or separate modes confine the walkers
        return (squares / motion.parametrization.dim).clamp_max(1)
    return squares / target.manifold.dim


def _kick(target: Target, state: State, velocity: Tensor, time: Tensor, strongest: Tensor | None) -> Tensor:
    """Any force that depends only on the position keeps the law. One that is cut lets a walker leave a pole."""
    assert state.force is not None
    push = target.motion.sharp(state.force)
    if strongest is not None:
        strength = target.motion.pair(state.position, state.force, push).sqrt()
        time = torch.where(strength > strongest, time * strongest / strength, time)
    return velocity - spread_over(time, velocity) * push


def _begin(
    target: Target, state: State, step: Tensor, curvature: Any, z: Tensor, jitter: Tensor, odds: float, walled: bool
) -> _Trajectory:
    time = step * torch.minimum(1 - JITTER + 2 * JITTER * jitter, odds * jitter)
    variance = (1 - curvature / 4 * time * time).clamp_min(LEAST_VARIANCE)
    velocity = target.motion.velocity(state.position, z)
    kinetic = target.motion.kinetic(state.position, velocity)
    strongest = 1 / step + 2 * (target.manifold.dim * curvature) ** 0.5 if walled else None
    velocity = _kick(target, state, velocity * spread_over(variance.sqrt(), velocity), time / 2, strongest)
    none = torch.zeros_like(time, dtype=torch.bool)
    return _Trajectory(state, velocity, kinetic, time, torch.zeros_like(time), variance, none, none.clone(), strongest)


def _leapfrog(target: Target, start: State, trajectory: _Trajectory) -> _Trajectory:
    if target.forgiving:
        trajectory = _halted_if_wild(target, start, trajectory)
    if target.region is None:
        return _evaluate_and_kick(
            target,
            start,
            trajectory,
            *target.motion.flow(trajectory.state.position, trajectory.velocity, trajectory.time),
        )
    q, v, log_jacobian, turned = reflect(target, trajectory.state.position, trajectory.velocity, trajectory.time)
    return _evaluate_and_kick(target, start, trajectory._replace(turns=trajectory.turns + turned), q, v, log_jacobian)


def _halted_if_wild(target: Target, start: State, trajectory: _Trajectory) -> _Trajectory:
    """Each point at which the function raises takes many calls to isolate, so a lost trajectory goes back to its start.

    One that is about to leap is lost too. Its reverse has the same speeds, so the law is kept.
    """
    q, v = trajectory.state.position, trajectory.velocity
    lost = ~(target.motion.kinetic(q, v) < LOST_RISE + target.manifold.dim) | (trajectory.time == HALTED)
    if lost.is_cpu and not torch.compiler.is_compiling() and not lost.any():
        return trajectory
    # One that went over a cliff is lost without having diverged.
    diverged = lost & (trajectory.state.energy < math.inf) & ~trajectory.returned
    return trajectory._replace(
        state=trajectory.state._replace(position=torch.where(spread_over(lost, q), start.position, q)),
        velocity=v.masked_fill(spread_over(lost, v), 0),
        log_ratio=trajectory.log_ratio.masked_fill(lost, -math.inf),
        time=trajectory.time.masked_fill(lost, HALTED),
        returned=lost,
        diverged=trajectory.diverged | diverged,
    )


def _billiard_leapfrog(target: Target, start: State, trajectory: _Trajectory, table: Table, jit: Jit) -> _Trajectory:
    drift = billiard(table, trajectory.state.position, trajectory.velocity, trajectory.time, jit)
    return jit(_evaluate_and_kick)(target, start, trajectory, *drift)


def _evaluate_and_kick(
    target: Target, start: State, trajectory: _Trajectory, q: Tensor, v: Tensor, log_jacobian: Tensor | float
) -> _Trajectory:
    state = target.evaluate(q, fallback=start.point, gradient=True)
    # A trajectory that has blown up is lost. It all but halts, so that it calls the function nowhere wilder.
    lost = ~(target.rise(start, state) < LOST_RISE)
    time = torch.where(lost | (state.energy == -math.inf), HALTED, trajectory.time)
    log_ratio = torch.where(lost, -math.inf, trajectory.log_ratio + log_jacobian)
    velocity = _kick(target, state, v, time, trajectory.strongest)
    return trajectory._replace(state=state, velocity=velocity, log_ratio=log_ratio, time=time)


def _accept_or_reject(
    target: Target, start: State, trajectory: _Trajectory, uniform: Tensor
) -> tuple[State, Tensor, Tensor]:
    end = trajectory.state
    # The last kick should have been a half.
    velocity = _kick(target, end, trajectory.velocity, -trajectory.time / 2, trajectory.strongest)
    rise = target.rise(start, end)
    log_ratio = trajectory.log_ratio - target.motion.kinetic(end.position, velocity) / trajectory.variance - rise
    log_ratio = torch.where(end.energy == -math.inf, math.inf, log_ratio)
    state, _ = metropolis(start, end, log_ratio, uniform.log())
    divergent = trajectory.diverged | (rise > DIVERGENT_RISE) & (rise < math.inf)
    return state, linalg.finite_part(log_ratio.clamp_max(0).exp()), divergent
