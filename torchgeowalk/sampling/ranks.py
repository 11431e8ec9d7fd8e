"""Joining the draws of several ranks."""

from dataclasses import replace

import torch

from torchgeowalk import verdict
from torchgeowalk.calls import Call
from torchgeowalk.sampling.diagnostics import diagnose
from torchgeowalk.sampling.results import Samples


def combine(call: Call, local: Samples) -> Samples:
    """All ranks' walkers as one result. Its diagnosis is made anew, so ranks that disagree are caught."""
    team, batch = call.team, call.target.batch
    if team.size == 1:
        return local
    lead = () if batch else None
    count = min(team.gather(local.log_prob.shape[-1]))
    points, log_prob = (team.concatenate(field[lead][:, :, :count], 1) for field in (local.points, local.log_prob))
    first = sum(team.gather(int(local.island.max()) + 1)[: team.rank])
    island = team.concatenate(local.island + first, 0)
    heavy = any(team.gather(local.warm is not None and local.warm.population.has_heavy_tails))
    diagnosis = diagnose(local.manifold, points.movedim(2, 0), -log_prob.movedim(2, 0), island, heavy)
    split = diagnosis.islands_disagree & (diagnosis.rhat > 1.02)
    doubts = verdict.doubts((split, "The ranks' islands disagree: some may have missed a mode. Use more walkers."))
    converged, messages = verdict.converged(doubts, batch), verdict.messages(doubts, batch)
    for theirs, reasons in team.gather((local.converged, local.doubts)):
        converged, messages = converged & theirs, messages + tuple(text for text in reasons if text not in messages)
    acceptance = torch.stack(team.gather(torch.as_tensor(local.acceptance).cpu())).mean(0)
    return replace(
        local,
        points=points if batch else points[0],
        log_prob=log_prob if batch else log_prob[0],
        island=island,
        ess=diagnosis.ess if batch else float(diagnosis.ess),
        rhat=diagnosis.rhat if batch else float(diagnosis.rhat),
        acceptance=acceptance if batch else float(acceptance),
        converged=converged,
        doubts=messages,
        evaluations=sum(team.gather(local.evaluations)),
    )
