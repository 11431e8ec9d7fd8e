"""Library objects as bytes and tensors, which ``torch.load(weights_only=True)`` accepts."""

import collections
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds.parametrization import Parametrization

#: The only modules whose classes a record may name. Nothing else is ever imported or called on loading.
_PLAIN = tuple(
    f"torchgeowalk.{name}"
    for name in ("annealing.", "engine.population", "kernels.", "sampling.", "search.", "target.", "verdict")
)


def encode(value: Any, shared: dict[str, Any]) -> dict[str, Any]:
    """Tensors are not copied. The ``shared`` objects, such as the user's functions, are stored by name."""
    tensors: dict[int, Tensor] = {}
    places: dict[int, int] = collections.defaultdict(lambda: len(places))
    names = {id(item): name for name, item in shared.items() if item is not None}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, Tensor):
                tensors[places[id(item)]] = item
                return places[id(item)]
            return ("parametrization", item.variant) if isinstance(item, Parametrization) else names.get(id(item))

    stream = io.BytesIO()
    Writer(stream, protocol=5).dump(value)
    return {"structure": torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8), "tensors": tensors}


def decode(record: dict[str, Any], shared: dict[str, Any], device: torch.device) -> Any:
    tensors = {place: tensor.to(device) for place, tensor in record["tensors"].items()}

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, tuple):  # version 1 knew one parametrization for each manifold, and stored only its name
                return shared["parametrization"].with_variant(key[1])
            return tensors[key] if isinstance(key, int) else shared[key]

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name) if module.startswith(_PLAIN) and "." not in name else None
            if not isinstance(found, type) or found.__module__ != module:
                raise ValueError(f"The checkpoint names {module}.{name}, which is no part of a run's state.")
            return found

    return Reader(io.BytesIO(record["structure"].numpy().tobytes())).load()
