"""Finding out whether a user's rule has changed anything that outlives its call."""

import contextlib
import io
import pickle
import random
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np


def global_generators() -> bytes:
    """Their states."""
    torch = sys.modules.get("torch")
    return pickle.dumps((random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()))


def state_of(module: ModuleType) -> dict[str, bytes]:
    """For each of its globals, all that a call could change in it: also a function's defaults and attributes."""
    state = {}
    for name, value in vars(module).items():
        if not name.startswith("__") and not isinstance(value, ModuleType):
            stream = io.BytesIO()
            # Of what cannot be pickled, such as an open file, the part before it is compared.
            with contextlib.suppress(Exception):
                _Pickler(stream, module.__name__).dump(value)
            state[name] = stream.getvalue()
    return state


class _Pickler(pickle.Pickler):
    """Writes the module's own functions and classes as what they hold, where pickle would write their names."""

    def __init__(self, stream: io.BytesIO, module_name: str) -> None:
        super().__init__(stream)
        self._module_name = module_name
        self._seen: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, ModuleType | property | staticmethod | classmethod):
            return id(value)
        if not isinstance(value, FunctionType | type):
            return None
        if value.__module__ != self._module_name or id(value) in self._seen:
            return id(value)
        self._seen.add(id(value))
        attributes = {name: each for name, each in vars(value).items() if not name.startswith("__")}
        if isinstance(value, type):
            return attributes
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return attributes, value.__defaults__, value.__kwdefaults__, cells
