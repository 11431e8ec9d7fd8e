"""``gw.theory.applicability``."""

from typing import Any

import torch

from torchgeowalk import checks
from torchgeowalk.calls import open_call
from torchgeowalk.functions import Function
from torchgeowalk.options import Options
from torchgeowalk.runtime.memory import require_memory
from torchgeowalk.smc.initialization import starting_points
from torchgeowalk.theory.convexity import PIECES, draw_paths, objective_convexity, region_convexity
from torchgeowalk.theory.curvature import ricci_sign, sectional_sign
from torchgeowalk.theory.findings import Applicability, Finding

COPIES = 32  # of each point of a path that are alive at once, with twins and temporaries


def applicability(
    space: Any,
    objective: Function | None = None,
    *,
    probes: int = 256,
    seed: int | None = None,
    init: Any = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Applicability:
    """Examine the hypotheses of the theorems, and give a counterexample where one fails.

    What is not known is probed along geodesics from ``probes`` points of the region. A probe can refute a hypothesis,
    and never proves one.

    Args:
        space: A manifold or a region.
        objective: Maps points ``(n, *shape)`` to ``(n,)``, and is never called outside the region. For a density,
            pass ``-log_prob``.
        probes: How many points the geodesics start from.
        seed, init, dtype, device: As in ``gw.sample``.

    Returns:
        A finding on each hypothesis. ``applies`` says whether all of them are supported.

    >>> from torchgeowalk import Ball, Sphere
    >>> applicability(Ball(Sphere(3), [0, 0, 1], 1.0), lambda x: -x[:, 2], seed=0).applies
    True
    >>> applicability(Ball(Sphere(3), [0, 0, 1], 2.0), seed=0).region.status
    'fails'
    """
    probes = checks.count("probes", probes, 2)
    if objective is not None:
        checks.function("objective", objective)
    options = Options(seed=seed, init=init, dtype=dtype, device=device)
    with open_call("applicability", space, None, options, {}) as call:
        target, random, manifold = call.target, call.driver.random, call.target.manifold
        numbers = COPIES * probes * PIECES * manifold.size
        require_memory(f"probes={probes}", numbers * random.dtype.itemsize, random.device)
        x = starting_points(call.driver, target, 1, probes, call.init)[0, 0]
        curvature = sectional_sign(manifold, x, random)
        ricci = ricci_sign(manifold, curvature)
        if manifold.cannot_sample:
            unknown = Finding("unknown", f"{manifold} has no true geodesics to probe.")
            return Applicability(curvature, ricci, unknown, None if objective is None else unknown)
        paths = draw_paths(target, x, random)
        region = region_convexity(manifold, target.region, paths)
        convexity = None if objective is None else objective_convexity(target, objective, paths)
    return Applicability(curvature, ricci, region, convexity)
