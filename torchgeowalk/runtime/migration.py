"""Checkpoints of versions 1 and 2, which hold pickled objects. They are read as namespaces, and no class is loaded."""

import io
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

#: From the old records by name to the phases by name, each as the name of its latest record and its state.
Upgrade = Callable[[dict[str, Any]], dict[str, tuple[str, dict[str, Any]]]]


class Stored(SimpleNamespace):
    """An old object's attributes. ``kind`` names its class, and a named tuple has ``fields``."""

    kind: str
    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> "Stored":
        stored = super().__new__(cls)
        stored.fields = fields
        return stored


def _unpickle(record: dict[str, Any]) -> Any:
    class Reader(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            if isinstance(key, int):
                return record["tensors"][key]
            if isinstance(key, tuple):  # a parametrization and its variant
                return SimpleNamespace(kind=key[0], variant=key[1])
            return SimpleNamespace(kind=key, variant=None)  # something that the call was given, such as "kernel"

        def find_class(self, module: str, name: str) -> Any:
            return type(name, (Stored,), {"kind": name})

    return Reader(io.BytesIO(record["structure"].numpy().tobytes())).load()


def migrate(saved: dict[str, Any], upgrade: Upgrade) -> dict[str, Any]:
    """The fingerprint and the phases of the present version."""
    phases = {}
    for name, (latest, state) in upgrade({key: _unpickle(old) for key, old in saved["records"].items()}).items():
        record = saved["records"][latest]
        evaluations, stages, *compiler = record["counts"]
        phases[name] = {"state": state, "evaluations": evaluations, "stages": stages, "compiler": compiler}
        phases[name] |= {"random": record["random"], "device": record["device"]}
    if saved["witness"] is None:
        return {"phases": phases, "fingerprint": {}}
    points, _, values, _ = saved["witness"]
    return {"phases": phases, "fingerprint": {"walkers": {"points": points, "values": values}}}
