"""Backends by name: the built-in ones, and those that packages register."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from raybench.engines.protocol import Backend, SettingError
from raybench.errors import suggest

_GROUP = "raybench.backends"
_BUILT_IN = {
    "diffulex": "raybench.engines.diffulex.backend:DiffulexBackend",
    "torch": "raybench.engines.torch.backend:TorchBackend",
    "server": "raybench.engines.server.backend:ServerBackend",
    "simulated": "raybench.engines.simulated:SimulatedBackend",
}


@cache
def backend_type(name: str) -> type[Backend]:
    if name in _BUILT_IN:
        entry = EntryPoint(name, _BUILT_IN[name], _GROUP)
    else:
        outside = {entry.name: entry for entry in entry_points(group=_GROUP)}
        if name not in outside:
            raise SettingError(f"unknown backend {name!r}. {suggest(name, [*_BUILT_IN, *outside])}", "backend")
        entry = outside[name]
    found: type[Backend] = entry.load()
    return found
