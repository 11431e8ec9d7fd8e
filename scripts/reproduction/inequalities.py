"""The paper's explicit inequalities: Theorems 45, 57 and 62, and Lemma 61."""

import math

import numpy
import torch
from matplotlib.axes import Axes

import torchgeowalk as gw
from reproduction.balls import PROFILES, Profile, Radial, cap
from reproduction.tables import Table

#: Inverse temperatures for each dimension: from a nearly uniform law to one that never sees the rim.
COLDNESS = numpy.geomspace(1e-2, 1e4, 61)
DISTANCE = PROFILES["distance"]
HYPERBOLIC = "distance, ball of radius 3 in Hⁿ"


def _cases(n: int) -> dict[str, tuple[Radial, Profile]]:
    """The hyperbolic ball is a control: it has every hypothesis but the sign of the curvature."""
    on_cap = {f"{name}, cap": (Radial(n), f) for name, f in PROFILES.items()}
    return on_cap | {HYPERBOLIC: (Radial(n, 3.0, numpy.sinh), DISTANCE)}


def _draw(ax: Axes, dims: list[int], rows: dict[str, list[float]], limit: float, claim: str) -> None:
    for name, row in rows.items():
        ax.plot(dims, row, "o-", markersize=4, label=name)
    ax.axhline(limit, color="black", linewidth=1, label=claim)


def gap(dims: list[int], ax: Axes) -> Table:
    """``(E f - min f) / (T (n + 1))``: its largest value over T by quadrature, and one value by sampling."""
    rows: dict[str, list[float]] = {}
    sampled, exact = [], []
    for n in dims:
        betas = n * COLDNESS
        bounds = numpy.array([gw.theory.gap_bound(n, 1 / beta).value for beta in betas])
        for name, (ball, f) in _cases(n).items():
            rows.setdefault(name, []).append(float((ball.mean(f, betas) / bounds).max()))
        sampled.append(_sampled_gap(n, temperature=0.1 / n))
        exact.append(float(Radial(n).mean(DISTANCE, 10.0 * n)) / gw.theory.gap_bound(n, 0.1 / n).value)
    _draw(ax, dims, rows, 1, "Theorem 57")
    values, errors = zip(*sampled, strict=True)
    ax.errorbar(dims, values, 2 * numpy.array(errors), fmt="kx", label="distance, cap, sampled at T = 0.1/n")
    ax.set(ylabel="largest (E f − min f) / T(n + 1)", title="The gap at equilibrium")
    checks = {
        "distance, cap, T = 0.1/n: exact": [f"{value:.4f}" for value in exact],
        "the same, sampled": [f"{value:.4f} ± {error:.4f}" for value, error in sampled],
    }
    return Table(dims, {**rows, **checks})


def _sampled_gap(n: int, temperature: float) -> tuple[float, float]:
    ball = cap(n)
    found = gw.theory.equilibrium_gap(
        ball, lambda x: ball.manifold.dist(ball.center, x), temperature, convex=True, seed=0
    )
    if found.bound is None or found.mean is None:
        raise RuntimeError(f"In dimension {n}: {found}")
    return float(found.mean) / found.bound.value, float(found.mean.stderr) / found.bound.value


def log_l2(ball: Radial, top: numpy.ndarray, bottom: numpy.ndarray) -> numpy.ndarray:
    """``log ∫ (dπ_top / dπ_bottom)² dπ_bottom``, for the distance as the objective and two inverse temperatures."""
    return ball.log_z(DISTANCE, bottom) + ball.log_z(DISTANCE, 2 * top - bottom) - 2 * ball.log_z(DISTANCE, top)


def overlap(dims: list[int], ax: Axes) -> Table:
    """The L2 distance between adjacent temperatures of the schedule, at its largest over T >= 0.001/n."""
    every = sorted({*dims, *range(2, min(dims[-1], 30) + 1)})
    schedule, forward, backward = gw.schedules.GoyalShetty(1e-9, 0.1), {}, {}
    for n in every:
        ball, hot = Radial(n), n * numpy.geomspace(1e-2, 1e3, 51)
        cold = hot / schedule.at(1, n, spread=1.0)
        forward[n], backward[n] = float(log_l2(ball, hot, cold).max()), float(log_l2(ball, cold, hot).max())
    proof = {n: (1 + 1 / (n - 2 * math.sqrt(n))) ** n for n in every if n > 4}
    ax.plot(list(proof), list(proof.values()), color="0.8", linewidth=5, label="the proof's (1 + 1/(n − 2√n))ⁿ")
    ax.plot(list(proof), [math.exp(forward[n]) for n in proof], "o-", markersize=3, label="hot against cold, as stated")
    ax.plot(every, [math.exp(backward[n]) for n in every], "o-", markersize=3, label="cold against hot")
    ax.axhline(5, color="black", linewidth=1, label="Theorem 62")
    ax.axvspan(2, 4, color="tab:red", alpha=0.1, label="as stated: unbounded as T → 0")
    ax.set(yscale="log", ylabel="largest L2 distance", title="Adjacent temperatures: the distance on a cap")
    shown = sorted({*dims, *(n for n in (4, 25, 26) if n in every)})
    rows: dict[str, list[float | str]] = {
        "hot against cold, as stated": [
            math.exp(forward[n]) if forward[n] < 20 else f"1e{forward[n] / math.log(10):.0f}" for n in shown
        ],
        "the proof's bound": [proof.get(n, "none") for n in shown],
        "cold against hot": [math.exp(backward[n]) for n in shown],
    }
    failing = [n for n in every if forward[n] > math.log(5)]
    return Table(shown, rows, f"Above 5 in dimensions {', '.join(map(str, failing))}.")


def concavity(dims: list[int], ax: Axes) -> Table:
    """Lemma 61, as the least k for which ``Z(a) Z(b) <= Z((a + b)/2)² ((a + b)² / 4ab)^k``, over a grid of pairs."""
    rows: dict[str, list[float]] = {}
    for n in dims:
        a = n * COLDNESS
        for name, (ball, f) in _cases(n).items():
            log_z, needed = ball.log_z(f, a), []
            for skip in (1, 3, 10, 30):
                low, high = a[:-skip], a[skip:]
                excess = log_z[:-skip] + log_z[skip:] - 2 * ball.log_z(f, (low + high) / 2)
                needed.append(float((excess / numpy.log((low + high) ** 2 / (4 * low * high))).max()))
            rows.setdefault(name, []).append(max(needed) / n)
    _draw(ax, dims, rows, 1, "Lemma 61")
    ax.set(ylabel="exponent needed / n", title="Log-concavity of the partition function")
    return Table(dims, rows)


def boundary(dims: list[int], ax: Axes) -> Table:
    """The share of the volume within ε of the boundary, in units of ``n ε / r``, at ``ε = r / (10 n)``."""
    rows: dict[str, list[float]] = {"cap": [], "orthant, sampled": []}
    errors, generator = [], torch.Generator().manual_seed(0)
    for n in dims:
        inner = Radial(n, 1 - 0.1 / n).log_z(DISTANCE, 0.0) - Radial(n).log_z(DISTANCE, 0.0)
        rows["cap"].append(-10 * math.expm1(float(inner)))
        radius = gw.theory.geometry(gw.Polytope(gw.Sphere(n + 1), -torch.eye(n + 1))).inner_radius
        z = torch.randn(100_000, n + 1, generator=generator).abs_()
        share = float((z.amin(-1) / z.norm(dim=-1) < math.sin(0.1 * radius / n)).double().mean())
        rows["orthant, sampled"].append(10 * share)
        errors.append(10 * math.sqrt(share * (1 - share) / len(z)))
    _draw(ax, dims, rows, math.e, "Theorem 45")
    ax.set(ylim=(0, 3.6), ylabel="share near the boundary / (nε/r)", title="Volume within ε = r/10n of the boundary")
    return Table(dims, rows, f"The orthant's standard errors are at most {max(errors):.2g}.")
