"""Lets the searches run on the new runtime until they are replaced."""

# mypy: ignore-errors
import time
from types import SimpleNamespace

from torchgeowalk import smc
from torchgeowalk.runtime.context import Context as Engine

Engine.evaluate, Engine.populate, Engine.move = smc.evaluate, smc.populate, smc.move
Engine.aside = Engine.uncounted
Engine.retarget = lambda self, population, path: smc.step(self, population, path, 0)
Engine.deadline = property(lambda self: self._deadline, lambda self, value: setattr(self, "_deadline", value))
Engine.out_of_time = property(lambda self: time.monotonic() > self._deadline)
Engine.journal = SimpleNamespace(carry=lambda _, start: start(), mark=lambda *_, **__: None, witness=lambda _: None)
