"""Going on from an earlier result's walkers."""

import math
from dataclasses import replace

from torchgeowalk.engine import Engine
from torchgeowalk.engine.choice import arrange, first_kernel
from torchgeowalk.engine.draws import select
from torchgeowalk.engine.mixing import advance, settle
from torchgeowalk.kernels import Kernel
from torchgeowalk.sampling.warm_up import WarmUp, heights
from torchgeowalk.target import Target


def resume(
    engine: Engine, target: Target, earlier: WarmUp, kernel: Kernel | None, walkers: int | None
) -> WarmUp | None:
    """An earlier run's walkers, reweighted and moved to this target; ``None`` if that is too far from theirs."""
    old = earlier.population
    if repr(old.target.manifold) != repr(target.manifold) or old.target.batch != target.batch:
        raise ValueError(
            f"init is a result on {old.target.manifold} with batch={old.target.batch}, but this call is on "
            f"{target.manifold} with batch={target.batch}. Leave init out."
        )
    x = old.state.point
    alike = (x.dtype.to_real(), x.device) == (target.beta.dtype, target.beta.device) and kernel in (None, old.kernel)
    if earlier.doubts or not alike or (walkers or 0) > old.size[1] * old.size[2]:
        return None
    if old.has_heavy_tails and target.manifold.quotient:  # its moves are tied to a chart that may have to change
        return None
    inside = select(x.flatten(1, 2), target.inside(x).flatten(1))
    if not inside.least or (
        old.kernel.uses_gradient and not first_kernel(engine, target, inside.spread(4)[:, None]).uses_gradient
    ):
        return None
    target = target.but(motion=old.target.motion)
    state = engine.evaluate(target, old.state.position, inside.points[:, None, :1], old.kernel.uses_gradient)
    log_weights = (old.state.energy - state.energy).double().nan_to_num(-math.inf, -math.inf, -math.inf)
    weights = log_weights.flatten(1).softmax(-1)
    if not (weights.square().sum(-1) * weights.shape[1] < 4).all() or not log_weights.amax(-1).isfinite().all():
        return None
    population = replace(old, target=target, state=state)
    advance(engine, population, lambda _: (target, log_weights))
    arrange(engine, population)
    if earlier.lookouts is not None:
        now = heights(engine, population, earlier.lookouts[0])
        if ((now < 8) & (now < earlier.lookouts[1] - 3)).any():
            return None
    if target.region is not None:  # no weight can tell of room that the region has gained
        settle(engine, population, folds=2)
    engine.move(population, earlier.thin, compile=False)
    return replace(earlier, population=population)
