"""The ways in which the default run searches. Each starts one task after another, ever larger."""

import math

import torch
from torch import Tensor

from torchgeowalk.annealing.run import Run
from torchgeowalk.annealing.tasks import Clouds, Cooling, Quench, Task, polish
from torchgeowalk.search import Recombination, Tempering
from torchgeowalk.search.base import deviation
from torchgeowalk.search.tempering import factor_mask


class Strategy:
    #: Whether a record makes it the favourite. Not if it only refines what others have found.
    leads = True

    def __init__(self, share: float, clock: float | None = None) -> None:
        #: Its share of the effort while another is the favourite, against 1 for that one.
        self.share = share
        #: Effort so far, each part divided by the share at the time. The strategy with least goes next. By default
        #: it starts late, by what a first stage costs it.
        self.clock = 300 / share if clock is None else clock
        self.rounds = 0
        self.task: Task | None = None

    def begin(self, run: Run) -> Task:
        raise NotImplementedError

    def stage(self, run: Run) -> bool:
        """Advance, and return whether a round has ended."""
        self.task = self.task or self.begin(run)
        if self.task.stage(run):
            self.task, self.rounds = None, self.rounds + 1
        return self.task is None


class Errands(Strategy):
    leads = False

    def begin(self, run: Run) -> Task:
        return run.errands[0]

    def stage(self, run: Run) -> bool:
        if ended := super().stage(run):
            del run.errands[0]
        return ended


class WideClouds(Strategy):
    """One cloud over the whole region. The more walkers it has, the more ruggedness it averages away."""

    growth = 0.0

    def begin(self, run: Run) -> Task:
        tally = run.tally
        if self.rounds:  # where islands keep meeting, the cloud is large enough
            self.growth += 0.3 if 2 * tally.at(tally.best) > max(tally.islands, 2) else 1
        search = Recombination.start(run.manifold, run.screen(1), run.cloud_size(self.growth), 0.7 * run.step)
        return Clouds(search, tally.enrol(1), hasty=True)


class NarrowClouds(Strategy):
    """Many small clouds at promising points, for basins that no trend leads to."""

    def begin(self, run: Run) -> Task:
        size = min(run.cloud_size(), 6 + int(3 * math.log(run.manifold.dim)))
        most = min((run.walkers or 256) // size, 2**16 // run.manifold.noise_size**2)
        count = max(1, min(4 << min(self.rounds, 6), most))
        steps = run.step * 0.3 * 10 ** -run.random.uniform(count)
        return Clouds(Recombination.start(run.manifold, run.screen(count), size, steps), run.tally.enrol(count), True)


class Populations(Strategy):
    """Two islands of population annealing, larger and slower each time."""

    def begin(self, run: Run) -> Task:
        manifold, growth = run.manifold, 1.5 ** min(self.rounds, 8)
        walkers = max(1, run.walkers // 2) if run.walkers else int(min(24 * growth, 2 + 2**20 // manifold.size))
        x, sweep = run.draw(2 * walkers).unflatten(0, (2, walkers)), math.ceil(growth * manifold.dim**0.5 / 2)
        return Cooling(Tempering.start(manifold, x, walkers, 0.5 * run.step, sweep))


class Jumps(Strategy):
    """Reheats one factor or coordinate of the best minimum at a time. Clouds often get all but a few of them right."""

    leads = False
    origin, tries = math.inf, 0

    def stage(self, run: Run) -> bool:
        manifold, objective, tally = run.manifold, run.objective, run.tally
        if tally.best < self.origin - tally.tolerance:
            self.origin, self.tries = tally.best, 0
        superseded = run.errands or objective.value < self.origin - 2 * tally.tolerance
        if tally.point is None or superseded or self.tries > 150 * manifold.dim:
            return False
        count = run.walkers or min(256, 1 + 2**20 // manifold.size)
        steps = run.random.normal(count, manifold.noise_size) * factor_mask(manifold, run.random.uniform(count))
        run.report("jump", 0.0, objective(tally.point.expand(count, *manifold.shape), steps * run.step).values)
        self.tries += count
        if objective.value < self.origin - 2 * tally.tolerance:
            run.errands.append(polish(run, objective.point[None], tally.enrol(1)))
        return False


class Hopping(Strategy):
    """Annealing over local minima. The better chains hop and descend, and the others start afresh."""

    #: The last round, the points and values from which its chains hopped, and how far they did.
    last: Quench
    x: Tensor
    values: Tensor
    reach: float

    def begin(self, run: Run) -> Task:
        manifold, tally, n = run.manifold, run.tally, run.manifold.noise_size
        # Rounds are wide to share the cost of a call, which gains nothing if the objective must be called in parts.
        batch = run.objective.width
        most = min(run.objective.left / (50 + 5 * manifold.dim), max(batch // 6, 1 + self.rounds // 2))
        if not self.rounds:
            width = run.walkers or int(max(1, min(4, 2048 // n, most)))
            starts, temperature = run.screen(width), run.spread / math.sqrt(manifold.dim / 2)
            self.last = Quench(run, starts, tally.enrol(width), run.stride, temperature)
            self.x, self.values = starts[:0], self.last.descent.values[:0]
            self.reach = 0.2 * min(1, math.sqrt(60 / manifold.dim))
            return self.last
        x, values = self._land(run)
        # In few dimensions, a start that is the best of many draws is a better bet than a hop. Elsewhere, a second
        # chain keeps the best one alive while the first starts afresh.
        least, hopping = (1, 4) if run.choice >= 32 else (2, 2)
        width = run.walkers or int(max(least, min(2 * len(x), max(4, min(64, 4096 // n, batch // 2)), most)))
        hops = (width + self.rounds % 2) // hopping
        if manifold.dim > 100 and self.rounds > 8:  # by now a fresh start seldom does as well as a chain
            hops = max(hops, width - (width + self.rounds % 4) // 4)
        order = values.argsort()[:hops]
        self.x, self.values, fresh = x[order], values[order], width - len(order)
        chains = [self.last.islands[index] for index in order.tolist()] + tally.enrol(fresh)
        temperature = max(0.3 * float(deviation(self.values)) if len(order) else 0, tally.tolerance)
        # Metropolis thresholds are drawn first, so that a descent can give up as soon as it is bound to miss its own.
        bar = self.values - temperature * run.random.uniform(len(order)).log()
        usual = self.values.median() if len(order) else values.min()
        # Screened starts all favour basins that are low and wide. Blind ones show what else there is.
        blind = (fresh + self.rounds % 2) // 2 if tally.islands >= 8 and run.choice > 1 else 0
        starts = torch.cat([_hop(run, self.x, self.reach * run.step), run.screen(fresh - blind), run.draw(blind)])
        self.last = Quench(run, starts, chains, run.stride, temperature, torch.cat([bar, usual.expand(fresh)]))
        return self.last

    def _land(self, run: Run) -> tuple[Tensor, Tensor]:
        """Where the chains stand after the last round."""
        descent, hops = self.last.descent, len(self.x)
        if not hops or self.last.bar is None:
            return descent.points, descent.values
        landed = descent.values[:hops]
        blur = run.tally.tolerance + 0.03 * (self.values - run.tally.best)  # losers are not polished
        returned = float(((landed - self.values).abs() <= blur).float().mean())
        self.reach = min(self.reach * math.exp(returned - 0.25), 1)  # lengthened until most hops leave their basin
        accepted = landed < self.last.bar[:hops]
        x = torch.where(run.manifold.per_point(accepted), descent.points[:hops], self.x)
        values = torch.where(accepted, landed, self.values)
        return torch.cat([x, descent.points[hops:]]), torch.cat([values, descent.values[hops:]])


def _hop(run: Run, x: Tensor, reach: float) -> Tensor:
    """Shake every coordinate, or throw one factor anywhere. A hop that would leave the region is shortened."""
    manifold, random = run.manifold, run.random
    if not len(x):
        return x
    size, factor, kind = random.uniform(3, len(x), 1)
    z = random.normal(len(x), manifold.noise_size)
    steps = z * (reach * 4 ** (size - 0.5))
    steps = torch.where(
        kind < (0.5 if manifold.factors > 1 else 0.3), z * (2 * run.step) * factor_mask(manifold, factor[:, 0]), steps
    )
    result = x
    for halvings in range(0 if run.objective.region is None else 6, -1, -1):
        y = manifold.walk(x, steps / 2**halvings)[0]
        result = torch.where(manifold.per_point(run.call.target.inside(y)), y, result)
    return result
