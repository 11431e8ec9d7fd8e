"""What ``Bingham`` and ``MatrixFisher`` share: a matrix for a parameter, and a quadratic form that it defines."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import _compat
from torchgeowalk.distributions.base import ParametricDistribution
from torchgeowalk.distributions.quadratic_form import QuadraticForm, decompose
from torchgeowalk.distributions.support import Finite
from torchgeowalk.distributions.transport import MOST_COORDINATES
from torchgeowalk.manifolds import Manifold, linalg


class QuadraticLaw(ParametricDistribution):
    """The matrix is decomposed when the law is made, and again only after it has been edited in place."""

    arg_constraints: dict[str, Any] = {"matrix": Finite(event_dim=2)}

    def __init__(self, manifold: Manifold, matrix: Tensor, validate_args: bool | None) -> None:
        super().__init__(manifold, validate_args, matrix=matrix)
        self._decompose()
        self.has_rsample = self._decomposed.shape[-1] <= MOST_COORDINATES

    @property
    def matrix(self) -> Tensor:
        return self._parameter("matrix")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        form = self._form()
        return self._points(form._replace(matrix=form.matrix.detach()).draw((*sample_shape, *self.batch_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if not self.has_rsample:
            raise NotImplementedError(
                f"Draws have gradients up to Sphere({MOST_COORDINATES}), but this law is on {self.manifold}. Use "
                f"sample, and for the gradient of an expectation, that of (f(x).detach() * law.log_prob(x)).mean()."
            )
        return self._points(self._form().draw((*sample_shape, *self.batch_shape)))

    def _points(self, x: Tensor) -> Tensor:
        """Points of the manifold, in the dtype of results, from those of the quadratic form's sphere."""
        return x.to(self._dtype)

    def _symmetric(self, matrix: Tensor) -> Tensor:
        """The matrix of the quadratic form, from the parameter."""
        raise NotImplementedError

    def _decompose(self) -> None:
        given = self._given["matrix"]
        with torch.inference_mode(False):
            self._decomposed = self._symmetric(given.detach().double())
            self._spectrum = decompose(self._decomposed)
        self._version = _version(given)

    def _form(self) -> QuadraticForm:
        given = self._given["matrix"]
        matrix = self._symmetric(given.double())
        compiling = torch.compiler.is_compiling()
        made_elsewhere = compiling and self._version is not None
        if made_elsewhere or (not compiling and _compat.is_transforming()):  # an edit cannot be looked for
            return QuadraticForm(matrix, decompose(matrix))
        if linalg.on_host(given) and not compiling:
            if not torch.equal(matrix, self._decomposed):
                self._decompose()
            return QuadraticForm(matrix, self._spectrum)
        if _version(given) != self._version:
            self._decompose()
        # An edit that no version records, as through .data, gives NaN and never the old law.
        spoiled = torch.where(((matrix == self._decomposed) | matrix.isnan()).all(), 0.0, math.nan)
        return QuadraticForm(matrix, _compat.tree_map_only(Tensor, lambda x: x + spoiled, self._spectrum))

    def _divergence_from_uniform(self) -> Tensor:
        return self._form().divergence_from_uniform()

    def _divergence_of_uniform(self) -> Tensor:
        return self._form().divergence_of_uniform()

    def _divergence(self, other: "QuadraticLaw") -> Tensor:
        return self._form().divergence(other._form())


def _version(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else _compat.version(x)
