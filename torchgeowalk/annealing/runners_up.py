"""Islands that could not win were cut short. This finds which of their ends are minima."""

import torch

from torchgeowalk.annealing.run import RUNNERS_UP, Run


def confirm(run: Run) -> None:
    """Finish the descents of the best losers, and forget those that were only on their way to the best minimum."""
    tally, objective, manifold = run.tally, run.objective, run.manifold
    losers = tally.sample(4 * RUNNERS_UP)
    tally.ends = losers
    if not losers:
        return
    x = torch.stack([end.point for end in losers.values()])
    if run.gradient:
        descent = run.descent(x, 0.01 * run.step)
        while not descent.finished and descent.stages < 20 + 2 * manifold.dim:
            descent.stage(record=tally.best, tolerance=tally.tolerance / 4)
        tally.add(list(losers), descent.points, descent.values, descent.slack)
        x = descent.points
    # From a true minimum, the way towards the best one leads uphill first.
    values = torch.tensor([tally.lowest[island] for island in losers], dtype=torch.float64, device="cpu")
    ways = [objective(manifold.projx(x + share * (objective.point - x))).values.cpu() for share in (0.02, 0.1, 0.25)]
    for island, downhill in zip(list(losers), (torch.stack(ways) < values).all(0).tolist(), strict=True):
        if downhill:
            tally.ends.pop(island, None)
