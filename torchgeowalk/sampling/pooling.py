"""Joining the draws of several ranks."""

from dataclasses import replace

import torch

from torchgeowalk import verdict
from torchgeowalk.calls import Call
from torchgeowalk.sampling.diagnostics import diagnose
from torchgeowalk.sampling.results import Samples

DISAGREEING_RHAT = 1.02  # each rank has passed a stricter test of its own, and this one must not fail by chance


def pool(call: Call, local: Samples) -> Samples:
    """All ranks' walkers as one result. Its diagnosis is made anew, so ranks that disagree are caught."""
    ranks, batch = call.driver.ranks, call.target.batch
    if ranks.size == 1:
        return local
    lead = () if batch else None
    count = min(ranks.gather(local.log_prob.shape[-1]))
    points, log_prob = (ranks.concatenate(field[lead][:, :, :count], 1) for field in (local.points, local.log_prob))
    first = sum(ranks.gather(int(local.island.max()) + 1)[: ranks.rank])
    island = ranks.concatenate(local.island + first, 0)
    heavy = any(ranks.gather(local.warm is not None and local.warm.population.has_heavy_tails))
    diagnosis = diagnose(local.manifold, points.movedim(2, 0), -log_prob.movedim(2, 0), island, heavy)
    split = diagnosis.islands_disagree & (diagnosis.rhat > DISAGREEING_RHAT)
    doubts = verdict.doubts((split, "The ranks' islands disagree: some may have missed a mode. Use more walkers."))
    converged, messages = verdict.converged(doubts, batch), verdict.messages(doubts, batch)
    for theirs, reasons in ranks.gather((torch.as_tensor(local.converged).cpu(), local.doubts)):
        converged, messages = converged & theirs, messages + tuple(text for text in reasons if text not in messages)
    acceptance = torch.stack(ranks.gather(torch.as_tensor(local.acceptance).cpu())).mean(0)
    return replace(
        local,
        points=points if batch else points[0],
        log_prob=log_prob if batch else log_prob[0],
        island=island,
        ess=diagnosis.ess if batch else float(diagnosis.ess),
        rhat=diagnosis.rhat if batch else float(diagnosis.rhat),
        acceptance=acceptance.to(island.device) if batch else float(acceptance),
        converged=converged.to(island.device) if batch else bool(converged),
        doubts=messages,
        evaluations=sum(ranks.gather(local.evaluations)),
    )
