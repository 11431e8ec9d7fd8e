"""The pairs of laws that ``torch.distributions.kl_divergence`` knows."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import register_kl

from torchgeowalk.distributions.base import ManifoldDistribution, ParametricDistribution, broadcast
from torchgeowalk.distributions.bingham import Bingham
from torchgeowalk.distributions.matrix_fisher import MatrixFisher
from torchgeowalk.distributions.quadratic_law import QuadraticLaw
from torchgeowalk.distributions.uniform import Uniform
from torchgeowalk.distributions.von_mises_fisher import VonMisesFisher


def _batch_shape(p: ManifoldDistribution, q: ManifoldDistribution) -> torch.Size:
    if type(p.manifold) is not type(q.manifold) or p.event_shape != q.event_shape:
        raise ValueError(f"A divergence needs two laws on one manifold, got {p.manifold} and {q.manifold}.")
    return broadcast(p=p.batch_shape, q=q.batch_shape)


@register_kl(ManifoldDistribution, Uniform)
def _by_entropy(p: ManifoldDistribution, q: Uniform) -> Tensor:
    shape = _batch_shape(p, q)
    if repr(p.manifold) != repr(q.manifold):  # such as products of other factors
        raise ValueError(f"A divergence needs two laws on one manifold, got {p.manifold} and {q.manifold}.")
    entropy = p.entropy()
    return (q._entropy_like(entropy) - entropy).expand(shape)


@register_kl(ParametricDistribution, Uniform)
def _from_uniform(p: ParametricDistribution, q: Uniform) -> Tensor:
    shape = _batch_shape(p, q)
    return p._divergence_from_uniform().to(p._dtype).expand(shape)


@register_kl(Uniform, VonMisesFisher)
@register_kl(Uniform, QuadraticLaw)
def _of_uniform(p: Uniform, q: VonMisesFisher | QuadraticLaw) -> Tensor:
    shape = _batch_shape(p, q)
    return q._divergence_of_uniform().to(q._dtype).expand(shape)


@register_kl(VonMisesFisher, VonMisesFisher)
@register_kl(Bingham, Bingham)
@register_kl(MatrixFisher, MatrixFisher)
def _within_a_family(p: Any, q: Any) -> Tensor:
    shape = _batch_shape(p, q)
    return p._divergence(q).to(torch.promote_types(p._dtype, q._dtype)).expand(shape)
