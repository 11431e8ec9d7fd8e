"""BFGS and L-BFGS for many islands at once. It copes with kinks, and never leaves the region."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.manifolds.linalg import dot
from torchgeowalk.minimize.inverse_hessian import InverseHessian, kind_for
from torchgeowalk.minimize.objective import Objective
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import Progress, Solver, State, advance, finish
from torchgeowalk.numerics import TINY
from torchgeowalk.runtime.context import Context
from torchgeowalk.target import Target

TRIALS = 6  # in a step, since asking whether an island is done costs as much as a trial
WATCHED = 3  # the last trials of a step, which show whether there are kinks
YOUTH = 6  # until this step, trials are long, and even a smooth objective looks kinked
EXPAND, BACKTRACK = 3.0, 0.3  # factors for the next trial, after a lower or a higher one that taught nothing
SHRINK = 0.7  # of the trust radius, after a higher trial near it
# A trial teaches if it changed the slope by between these multiples. More means that it ran into a pole.
LEAST_BEND, MOST_BEND = 0.1, 1e4
# A trial met a kink if the trapezoid rule misses its change of value by this much: relative to the bend, and absolute.
KINK_RELATIVE, KINK_ABSOLUTE = 0.05, 0.01
SHORTEST_MEMORY = 8  # dimensions: kinks are forgotten over dim / 2 trials, and no faster than here

# When an island is done
IDLE_TRIALS, IDLE_DIMENSIONS = 12, 100  # trials without a gain, and 2 more for each dimension up to this
MOST_STEPS, STEPS_PER_DIMENSION = 60, 6
RIDGE_OUTLOOK = 6  # along ridges, it may still fall this many times what it did in the last third of its steps
SADDLES = 10  # for every so many dimensions its outlook counts once more, up to so often: it may linger at a saddle
HOPELESS = 100  # outlooks above the lowest minimum, where its last digits would decide nothing
DESCENT_LENGTH = 0.3  # of the first step in ``descend``, which knows no extent


@dataclass(frozen=True)
class BFGS(Solver):
    """There is no line search, so islands never wait for each other.

    A trial is taken if it is lower, and BFGS learns from it even if it is not: that is how it finds the ridge of a
    kink (compare Lewis and Overton 2013, "Nonsmooth optimization via quasi-Newton methods"). It stops at a wall; see
    ``BarrierBFGS``. The state has the point ``x``, value ``f``, gradient ``g``, and the factor ``t`` and trust
    ``radius`` that limit the next trial.
    """

    phase = "bfgs"
    #: An island stops when it has less than this to gain. With ``None``, islands race: one that beats the archive goes
    #: on to the precision of the dtype, and one that cannot get below the state's ``threshold``, or else the best
    #: value, is given up.
    tolerance: Tensor | None = None
    max_steps: float = math.inf

    def init(self, problem: Problem, x: Tensor, step: float | Tensor, given: State | None = None) -> State:
        """``given`` is what a subclass needs in the state before the first evaluation."""
        state, n = {"x": x} | (given or {}), problem.manifold.noise_size
        state |= self.score(problem, state, None)
        slope = torch.linalg.vector_norm(state["g"], dim=-1, keepdim=True).clamp_min(TINY)
        length = step_lengths(problem, x, step).unsqueeze(-1)
        state |= {"t": torch.ones_like(slope), "radius": 2 * length}
        state |= {"idle": torch.zeros_like(slope).flatten(), "past": state["f"][:, 0]}
        return state | kind_for(n).init(length / slope, n)

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        state, manifold = dict(state), problem.manifold
        inverse, steps = kind_for(manifold.noise_size)(state), state["past"].shape[1]
        before = self.merit(state, state)[0]
        for _ in range(TRIALS - WATCHED):
            self._trial(problem, state, inverse, watch=steps > YOUTH)
        # Where so few trials have learned the whole curvature, the rest show the pace.
        midway = self.merit(state, state)[0] if manifold.dim <= TRIALS - WATCHED + 1 else before
        lengths, promises, kinks = zip(*[self._trial(problem, state, inverse) for _ in range(WATCHED)], strict=True)
        f, after, promise = state["f"].flatten(), self.merit(state, state)[0], promises[-1].flatten()
        gained, rounding = (before - after).flatten(), torch.finfo(f.dtype).eps * f.abs()

        state["idle"] = (state["idle"] + TRIALS).masked_fill_(gained > rounding, 0)
        moving = (lengths[-1].flatten() > problem.resolution(state["x"]) / 4) & (promise + gained > rounding)
        settled = ~moving | (state["idle"] > IDLE_TRIALS + 2 * min(manifold.dim, IDLE_DIMENSIONS))
        # How much further it may fall. Progress along ridges comes in fits and starts, so it is judged over longer.
        lately = (state["past"][:, steps * 2 // 3] - f).abs()
        smooth = (3 + steps) * (midway - after).flatten()
        outlook = torch.where(torch.stack(kinks).any(0).flatten(), RIDGE_OUTLOOK * lately, smooth) + promise
        settled, outlook = self.review(problem, state, settled, outlook, gained + promise)
        state["past"] = torch.cat([state["past"], f[:, None]], 1)

        done = settled | ~f.isfinite() | self.pointless(problem, state, f, outlook)
        if steps >= min(self.max_steps, MOST_STEPS + STEPS_PER_DIMENSION * manifold.dim):
            done = torch.ones_like(done)
        return state, Progress(state["x"], f, outlook.masked_fill(settled, 0), done)

    def pointless(self, problem: Problem, state: State, f: Tensor, outlook: Tensor) -> Tensor:
        if self.tolerance is not None:
            return outlook < problem.per_island(self.tolerance, len(f))
        best, ended, tolerance = problem.standings(len(f))
        doubt = min(SADDLES, 1 + problem.manifold.dim / SADDLES)
        beaten = f - tolerance > torch.minimum(
            state.get("threshold", best) + doubt * outlook, ended + HOPELESS * outlook
        )
        return beaten | ((outlook < tolerance) & (f > ended - tolerance))

    def _trial(
        self, problem: Problem, state: State, inverse: InverseHessian, watch: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns its length, the fall that its slope promised, and with ``watch``, whether it met a kink."""
        manifold, radius = problem.manifold, state["radius"]
        f, g = self.merit(state, state)
        direction, t = self.direction(state, inverse, g)
        # The norm can overflow, and the radius underflow. Neither may make a step NaN.
        full = torch.linalg.vector_norm(direction, dim=-1, keepdim=True).nan_to_num_()
        t = torch.minimum(t, radius / full).nan_to_num_(0)
        s = direction * -t
        trial = self.score(problem, state, s.squeeze(1))
        new_f, new_g = self.merit(state, trial)
        y, promise, lower = new_g - g, -dot(s, g), new_f < f
        bend = dot(s, y) / promise
        state["t"] = self.learn(state, inverse, trial, s, y, t, bend, lower)

        length = t * full
        shrunk = torch.where(2 * length > radius, SHRINK * radius, radius)
        longest = manifold.longest_step * math.sqrt(manifold.dim) / 2
        state["radius"] = torch.where(lower, torch.maximum(radius, 2 * length), shrunk).clamp_max_(longest)
        state["x"] = torch.where(manifold.per_point(lower.view(-1)), trial.pop("x"), state["x"])
        state.update({name: torch.where(lower, new, state[name]) for name, new in trial.items()})
        if not watch:
            return length, promise, lower
        kinked = ((new_f - f) / promise + 1 - bend / 2).abs() > KINK_RELATIVE * bend.abs() + KINK_ABSOLUTE
        if state["past"].shape[1] > YOUTH:
            inverse.forget(kinked, 2 / max(manifold.dim, SHORTEST_MEMORY))
        return length, promise, kinked

    # What a barrier or a soft maximum changes

    def score(self, problem: Problem, state: State, steps: Tensor | None) -> State:
        x, f, g, excess = problem.objective(state["x"], steps, gradient=True, softness=state.get("softness"))
        assert g is not None
        scored = {"x": x, "f": f.view(-1, 1, 1), "g": g.unsqueeze(1)}
        return scored if excess is None else scored | {"excess": excess.view(-1, 1, 1)}

    def merit(self, state: State, scored: State) -> tuple[Tensor, Tensor]:
        """What is minimised, and its gradient."""
        return scored["f"], scored["g"]

    def direction(self, state: State, inverse: InverseHessian, g: Tensor) -> tuple[Tensor, Tensor]:
        """The Newton step, uphill, and the most of it to take."""
        return inverse.apply(g).nan_to_num_(0, 0, 0), state["t"]

    def learn(
        self, state: State, inverse: InverseHessian, trial: State, s: Tensor, y: Tensor, t: Tensor, bend: Tensor,
        lower: Tensor,
    ) -> Tensor:  # fmt: skip
        """From a trial ``s`` that changed the slope along it by ``bend`` times itself. Returns the next ``t``."""
        # A higher trial teaches only if it overshot a minimum along the line.
        teaches = (bend > torch.where(lower, LEAST_BEND, 1.0)) & (bend < MOST_BEND) & (trial["f"] < math.inf)
        inverse.learn(s, y, torch.where(teaches, dot(s, y), math.inf).reciprocal_())
        return (t * torch.where(lower, EXPAND, BACKTRACK)).masked_fill_(teaches, 1)

    def review(
        self, problem: Problem, state: State, settled: Tensor, outlook: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        """After a step that gained or promised ``gain``: which islands have settled, and how far each may fall."""
        return settled, outlook


def step_lengths(problem: Problem, x: Tensor, step: float | Tensor) -> Tensor:
    """For each island, ``(islands, 1)``: how long a step is that has this deviation in each coordinate."""
    return (step * x.real.new_full((len(x),), math.sqrt(problem.manifold.dim))).unsqueeze(-1)


def descend(
    context: Context, target: Target, x: Tensor, max_iterations: int, tolerance: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The local minima of ``State.energy`` below ``x (problems, islands, walkers, *shape)``, and their energies.

    Every start must be inside the region. Each takes about ``max_iterations`` evaluations at most, stops when it has
    less than ``tolerance`` to gain, and stops at a wall rather than slide along it.
    """
    solver, problem, state = _begin_descent(context, target, x, max_iterations, tolerance)
    minima = finish(solver, problem, state)
    return minima.points.reshape(x.shape), minima.values.view(x.shape[:3]).to(state["f"].dtype)


def descent_paths(
    context: Context, target: Target, x: Tensor, max_iterations: int, tolerance: float
) -> tuple[Tensor, Tensor]:
    """``descend`` for one problem, from ``x (starts, *shape)``: the points and energies after each of its steps."""
    solver, problem, state = _begin_descent(context, target, x[None, None], max_iterations, tolerance)
    points, energies, minima = [x], [state["f"].flatten()], None
    while minima is None:
        active = state["ends"]["active"] if "ends" in state else torch.arange(len(x), device=x.device)
        state, progress, minima = advance(solver, problem, state)
        points.append(points[-1].index_copy(0, active, progress.points))
        energies.append(energies[-1].index_copy(0, active, progress.values))
    return torch.stack(points), torch.stack(energies)


def _begin_descent(
    context: Context, target: Target, x: Tensor, max_iterations: int, tolerance: float
) -> tuple[BFGS, Problem, State]:
    step = DESCENT_LENGTH / math.sqrt(target.manifold.dim)
    problem = Problem(Objective(context, target, x[:, 0, 0]), step)
    solver = BFGS(problem.archive.tolerance + tolerance, max_iterations / TRIALS)
    return solver, problem, solver.init(problem, x.flatten(0, 2), step)
