"""The errors that raybench raises.

RaybenchError
├── ConfigError   bad input: nothing ran (exit status 2)
│   └── Missing   the input may be fine, but this machine lacks something that it needs
└── RunError      the sweep had to stop; what was finished is stored (exit status 1)
"""

import difflib
import re
from collections.abc import Iterable

_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|ALLOC_FAILED|can't allocate memory|Insufficient free KV cache", re.IGNORECASE
)


class RaybenchError(Exception):
    """Base of every error whose message is meant for the user."""


class ConfigError(RaybenchError, ValueError):
    """A mistake in a file, a flag or an argument. The message names the place and the fix."""


class Missing(ConfigError):
    """Weights, data or a package that is not on this machine. `plan` only warns of it."""


class RunError(RaybenchError):
    """The sweep could not go on, or a check of its results failed."""


def is_out_of_memory(error: str) -> bool:
    """Whether this text of an error says so, in the words of torch, Python, torch_npu or Diffulex."""
    return bool(_OUT_OF_MEMORY.search(error))


def headline(error: str) -> str:
    """The line of a traceback that says what went wrong."""
    lines = error.strip().splitlines() or ["no message"]
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames and error.startswith("Traceback") else lines
    return next((line for line in after if not line.startswith(" ")), lines[-1])


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest known one, or the choices."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    if len(names) > 24:
        return f"Known names include {', '.join(difflib.get_close_matches(str(name), names, n=5, cutoff=0))}."
    return f"Choose from: {', '.join(names)}."
