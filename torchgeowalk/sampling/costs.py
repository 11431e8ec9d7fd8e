"""Fitting a run to the size of its function."""

import contextlib
from dataclasses import replace

from torchgeowalk.calls import Call
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.fingerprint import Recorder
from torchgeowalk.sampling.failures import is_forgiving
from torchgeowalk.smc.moves import values
from torchgeowalk.target import Target
from torchgeowalk.target.evaluation import FAILURES
from torchgeowalk.target.footprint import PROBE, Measuring

OWN_NUMBERS = 8  # that the library itself computes for each coordinate of a point


def fitted_to_function(call: Call) -> Call:
    """The call with its function measured, if a point to try is at hand, and forgiven if it may have to be."""
    target, manifold, random = call.target, call.target.manifold, call.driver.random
    target = target.but(forgiving=is_forgiving(target))
    if call.init is not None:
        x = call.init[:, :1]
    elif manifold.has_reference:
        random = Randomness(0, random.dtype, random.device)
        x = manifold.assemble(random.uniform(1, 1, manifold.free_size), random.normal(1, 1, manifold.uniform_size))
    if target.function is None or target.batch or (call.init is None and not manifold.has_reference):
        return replace(call, target=target)
    x = x.unsqueeze(1).repeat_interleave(PROBE, 2)
    if target.inside(x).all():
        # A fault shows again, and better, when the run tries points of its own.
        measuring = Measuring()
        # What a checkpoint's recorder computes must not change the run.
        function = target.function.function if isinstance(target.function, Recorder) else target.function
        with call.driver.no_deadline(), contextlib.suppress(*FAILURES):
            values(call.driver, target, x)  # a first call may fill caches, which a resumed run would find full
            with measuring:
                values(call.driver, target.but(function=function), x)
        target = target.but(footprint=measuring.footprint)
    return replace(call, target=target)


def affordable(target: Target, work: float, limits: tuple[int, int]) -> int:
    """How many points' evaluations compute so many numbers, within limits."""
    numbers = target.footprint.numbers + OWN_NUMBERS * target.manifold.size
    return int(min(max(work / numbers, limits[0]), limits[1]))
