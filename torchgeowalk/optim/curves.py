"""What ``AnnealedLangevin`` measures for TensorBoard. Each rank looks at its own shards, so none waits for another."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchgeowalk import _compat
from torchgeowalk.optim.members import Member
from torchgeowalk.optim.parameters import is_sharded, local, working

LARGEST_COPY = 2**16  # entries of a parameter; the step of a larger one is estimated from that many
MOST_LOSSES = 256  # one reduction of many losses costs far less than a minimum in every step


def total_norm(tensors: list[Tensor]) -> Tensor:
    norms = _compat.foreach_norm(tensors)
    first = norms[0]
    return vector_norm(torch.stack([n if n.device == first.device else n.to(first.device) for n in norms]))


def _thinned(x: Tensor) -> Tensor:
    """Evenly spaced rows."""
    return x[:: math.ceil(x.numel() / LARGEST_COPY)] if x.numel() > LARGEST_COPY else x


def snapshot(members: list[Member]) -> list[Tensor]:
    """Copies of the parameters, thinned and scaled so that their differences have the length of the step."""
    copies = []
    for member in members:
        x = local(member.slot.parameter.detach())
        part = _thinned(x.squeeze())
        copies.append(part.to(working(x.dtype)) * math.sqrt(x.numel() / max(part.numel(), 1)))
    return copies


def step_length(members: list[Member], before: list[Tensor]) -> Tensor:
    after = snapshot(members)
    _compat.foreach_sub_(after, before)
    return total_norm(after)


def tangent_norm(members: list[Member]) -> Tensor | None:
    """Of the Riemannian gradients on curved manifolds. Unlike the Euclidean norm, it is zero at a minimum."""
    norms = []
    for member in members:
        slot, gradient = member.slot, member.slot.parameter.grad
        if gradient is not None and not (slot.plain or is_sharded(gradient) or gradient.is_sparse):
            x = slot.read()
            norms.append(slot.manifold.norm(x, slot.manifold.egrad2rgrad(x, slot.view(gradient).to(x.dtype))))
    return total_norm(norms) if norms else None


def manifold_distance(members: list[Member]) -> Tensor | None:
    """The largest change in an entry that projecting the parameters would make."""
    distances = []
    for member in members:
        if not member.slot.plain and not is_sharded(member.slot.parameter):
            x = member.slot.read()
            x = _thinned(x) if member.momentum.manifold.ndim < x.ndim else x
            distances.append((member.momentum.nearest(x) - x).abs().max().to(members[0].device))
    return torch.stack(distances).max() if distances else None


def lowest(losses: list[Tensor]) -> Tensor:
    """Replace the losses by their least."""
    losses[:] = [torch.stack([loss.to(losses[-1]) for loss in losses]).nan_to_num(math.inf, math.inf).min()]
    return losses[0]
