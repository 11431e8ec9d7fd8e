"""The ways in which the default run searches. Each restarts for ever, ever larger, and yields after every stage."""

import itertools
import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from torchgeowalk.annealing.run import Run
from torchgeowalk.search import Descent, Recombination, Tempering
from torchgeowalk.search.base import deviation
from torchgeowalk.search.recombination import REVIEW
from torchgeowalk.search.tempering import factor_mask

#: A strategy yields whether it has just finished a round.
Strategy = Iterator[bool]


def cloud_size(run: Run, restarts: float = 0) -> int:
    """Walkers for recombination. A call costs more than a walker, so clouds are wide unless the budget is tight."""
    dim, left = run.manifold.dim, run.objective.left
    least = 5 + int(3 * math.log(dim))
    wanted = min(int(2 * least * 2.5**restarts), 2**22 // run.manifold.size)
    return run.walkers or int(max(least, min(wanted, left / (40 + 4 * dim))))


def converge(run: Run, search: Recombination, islands: list[int], coarse: float = 0.0) -> Strategy:
    """Run clouds until each has settled, or is clearly no better than the best.

    A cloud whose values spread by less than ``coarse`` has chosen its basin. The last digits can take far longer than
    that did, so it is then left to ``run.errands``, and the caller can restart.
    """
    tally, objective = run.tally, run.objective
    # Far from a minimum a cloud swells, which helps only on an unbounded space.
    limit = 0.9 * run.step if run.manifold.compact else None
    while islands:
        for index in range(REVIEW):
            early = search.stages < 4 * REVIEW and index % 2
            points, values = search.stage(objective, limit=limit if early or not index else None)
        spread = deviation(values)
        run.report("recombine", float(spread.mean()) / math.sqrt(run.manifold.dim / 2), values, step=search.step)
        lowest, best = values.min(-1)
        follows = (lowest > tally.best - tally.tolerance) | (lowest - 5 * spread > objective.value)
        beaten = lowest - 50 * spread > objective.value + tally.tolerance
        # Once rounding or a plateau has made most values equal, ranks say nothing.
        rounded = ((values.sort(-1)[0].diff(dim=-1) == 0).sum(-1) > 0.6 * search.walkers) & (search.idle > 0)
        done = search.finished() | rounded | ((spread > 0) & (beaten | (follows & (10 * spread < tally.tolerance))))
        if done.any():
            ended = done.tolist()
            ends = points[torch.arange(len(best), device=best.device), best]
            tally.add(list(itertools.compress(islands, ended)), ends[done], lowest[done], 5 * spread[done])
            islands = [island for island, over in zip(islands, ended, strict=True) if not over]
            search.keep(~done)
        if islands and 0 < spread[~done].max() < coarse and len(run.errands) < 2:
            search.resize(min(search.walkers, cloud_size(run)))
            run.errands.append(converge(run, search, islands))
            return
        yield False


def quench(
    run: Run, x: Tensor, bar: Tensor | float, temperature: float, length: float
) -> Generator[bool, None, Descent]:
    """Descend from each of ``x``, dropping walkers that will not get below ``bar``. With ``inf``, below the best."""
    descent, tally = Descent(run.objective, x, length, run.barrier), run.tally
    while not descent.finished and descent.stages < 60 + 6 * run.manifold.dim:
        descent.stage(run.objective.value if bar is math.inf else bar, tally.best, tally.tolerance)
        run.report("descend", temperature, descent.values.clone())
        yield False
    return descent


def polish(run: Run, x: Tensor, islands: list[int], step: float | Tensor, temperature: float) -> Strategy:
    """Take each island from its point to the minimum below it."""
    if run.descends:
        descent = yield from quench(run, x, math.inf, temperature, 0.1 * run.step)
        run.tally.add(islands, descent.points, descent.values, descent.slack)
    else:
        yield from converge(run, Recombination.start(run.manifold, x, cloud_size(run), step), islands)


def wide_clouds(run: Run) -> Strategy:
    """One cloud over the whole region. The more walkers it has, the more ruggedness it averages away."""
    restarts, tally = 0.0, run.tally
    while True:
        search = Recombination.start(run.manifold, run.screen(1), cloud_size(run, restarts), 0.7 * run.step)
        yield from converge(run, search, tally.enrol(1), coarse=2e-3 * run.spread)
        yield True
        # Where islands keep meeting, the cloud is large enough.
        restarts = min(restarts + (0.3 if 2 * tally.at(tally.best) > max(tally.islands, 2) else 1), 6)


def narrow_clouds(run: Run) -> Strategy:
    """Many small clouds at promising points, for basins that no trend leads to."""
    for restarts in itertools.count():
        size = min(cloud_size(run), 6 + int(3 * math.log(run.manifold.dim)))
        most = (run.walkers or 256) // size
        count = max(1, min(4 << min(restarts, 6), most, 2**16 // run.manifold.noise_size**2))
        steps = run.step * 0.3 * 10 ** -run.random.uniform(count)
        search = Recombination.start(run.manifold, run.screen(count), size, steps)
        yield from converge(run, search, run.tally.enrol(count), coarse=2e-3 * run.spread)
        yield True


def tempering(run: Run) -> Strategy:
    """Population annealing until the basin is chosen, then a polish."""
    manifold = run.manifold
    for restarts in itertools.count():
        growth = 1.5 ** min(restarts, 8)
        walkers = max(1, run.walkers // 2) if run.walkers else int(min(24 * growth, 2 + 2**20 // manifold.size))
        x = run.draw(2 * walkers).unflatten(0, (2, walkers))
        search = Tempering.start(manifold, x, walkers, 0.5 * run.step, sweep=math.ceil(growth * manifold.dim**0.5 / 2))
        for _ in range(400):
            for _ in range(REVIEW):
                points, values = search.stage(run.objective)
            temperature = float(search.temperature.amin())
            run.report("anneal", temperature, values, step=search.step)
            yield False
            if (search.finished() | (search.step < 0.01 * run.step) | (search.temperature < 1e-9 * run.spread)).all():
                break
        best = points[torch.arange(2, device=x.device), values.argmin(-1)]
        yield from polish(run, best, run.tally.enrol(2), 0.01 * run.step, temperature)
        yield True


def jumps(run: Run) -> Strategy:
    """Reheat one factor or coordinate of the best minimum at a time. Clouds often get all but a few of them right."""
    manifold, objective, tally = run.manifold, run.objective, run.tally
    count = run.walkers or min(256, 1 + 2**20 // manifold.size)
    origin, tries = math.inf, 0
    while True:
        if tally.best < origin - tally.tolerance:
            origin, tries = tally.best, 0
        if (
            tally.point is not None
            and not run.errands
            and origin < objective.value + 2 * tally.tolerance
            and tries < 150 * manifold.dim
        ):
            z = run.random.normal(count, manifold.noise_size) * run.step
            x = tally.point.expand(count, *manifold.shape)
            values = objective(x, z * factor_mask(manifold, run.random.uniform(count))).values
            tries += count
            run.report("jump", 0.0, values)
            if objective.value < origin - 2 * tally.tolerance:
                run.errands.append(polish(run, objective.point[None], tally.enrol(1), 0.01 * run.step, 0.0))
        yield False


def hopping(run: Run) -> Strategy:
    """Annealing over local minima. The better chains hop and descend, and the others start afresh."""
    manifold, random, tally = run.manifold, run.random, run.tally
    n, length = manifold.noise_size, 0.3 * run.step * math.sqrt(min(manifold.dim, 30))
    widest = max(4, min(64, 4096 // n))
    width = run.walkers or int(max(1, min(4 if n < 128 else 1, run.objective.left / (50 + 5 * manifold.dim))))
    temperature = run.spread / math.sqrt(manifold.dim / 2)
    descent = yield from quench(run, run.screen(width), math.inf, temperature, length)
    chains, x, values, reach = tally.enrol(width), descent.points, descent.values, 0.3 * run.step
    tally.add(chains, x, values, descent.slack)
    while True:
        yield True
        width = run.walkers or int(max(2, min(2 * width, widest, run.objective.left / (50 + 5 * manifold.dim))))
        order = values.argsort()[: width // 2]
        kept, x, values = len(order), x[order], values[order]
        chains = [chains[index] for index in order.tolist()] + tally.enrol(width - kept)
        temperature = max(0.3 * float(deviation(values)), tally.tolerance) if kept else temperature
        bar = values - temperature * random.uniform(kept).log()
        starts = torch.cat([_hop(run, x, reach), run.screen(width - kept)])
        bars = torch.cat([bar, values.new_full((width - kept,), float(values.median()) if kept else tally.best)])
        descent = yield from quench(run, starts, bars, temperature, length)
        tally.add(chains, descent.points, descent.values, descent.slack)
        landed = descent.values[:kept]
        if kept:  # hops are lengthened until most of them leave their basin
            returned = float(((landed - values).abs() <= tally.tolerance).float().mean())
            reach = min(reach * math.exp(returned - 0.25), run.step)
        accepted = landed < bar
        x = torch.cat([torch.where(manifold.per_point(accepted), descent.points[:kept], x), descent.points[kept:]])
        values = torch.cat([torch.where(accepted, landed, values), descent.values[kept:]])


def _hop(run: Run, x: Tensor, reach: float) -> Tensor:
    """Shake every coordinate, or throw one factor anywhere. A hop that would leave the region is shortened."""
    manifold, random = run.manifold, run.random
    if not len(x):
        return x
    size, factor, kind = random.uniform(3, len(x), 1)
    z = random.normal(len(x), manifold.noise_size)
    steps = z * (reach * 4 ** (size - 0.5))
    steps = torch.where(kind < 0.3, z * (2 * run.step) * factor_mask(manifold, factor[:, 0]), steps)
    result = x
    for halvings in range(0 if run.objective.region is None else 6, -1, -1):
        y = manifold.walk(x, steps / 2**halvings)[0]
        result = torch.where(manifold.per_point(run.call.target.inside(y)), y, result)
    return result
