"""Giving a seed to the shuffles that a task leaves to chance, so that every command builds the same prompts.

lm-eval seeds the global generators. That leaves those which a task makes itself, and the processes of
`map(num_proc=N)`, in which Python seeds `random` anew.
"""

import contextlib
import copy
import functools
import inspect
import os
import random
import sys
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np

from raybench.tasks.code import is_users

_GO_BETWEENS = ("random", "secrets", "numpy")
_seed = random.Random.seed
_urandom = os.urandom
_map_single = datasets.Dataset._map_single
_numpy_state_at_fork = functools.cache(np.random.get_state)
_generators_at_fork: dict[tuple[str | None, str], Any] = {}


@contextlib.contextmanager
def seeded(stage: str, folders: Collection[Path]) -> Iterator[None]:
    """Within this, the user's code and that in `folders` get the same entropy each time. Libraries get the system's."""
    # A stream for each function, so that what one draws does not depend on which others have run.
    stream_of = functools.cache(lambda function: random.Random(f"{stage} {function}"))

    def entropy(size: int) -> bytes:
        caller = _caller()
        file = Path(caller.co_filename)
        is_of_task = file.is_file() and (is_users(file) or any(map(file.is_relative_to, folders)))
        return stream_of(caller.co_name).randbytes(size) if is_of_task else _urandom(size)

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        _seed(generator, entropy(32) if a is None else a, version)

    @functools.wraps(_map_single)
    def map_shard(**arguments: Any) -> Iterator[Any]:
        if arguments.get("rank") is None:
            yield from _map_single(**arguments)
            return
        # A quick process takes a second shard, which must fare as it would in any other.
        shard = f"{stage} {getattr(arguments['function'], '__name__', '')} {arguments['rank']}"
        random.seed(shard)
        np.random.set_state(_numpy_state_at_fork())
        _rewind_generators(getattr(arguments["function"], "__globals__", {}))
        with seeded(shard, folders):
            yield from _map_single(**arguments)

    seed_torch()
    with (
        patch("random._urandom", entropy),  # the source of SystemRandom, and so of NumPy's generators
        patch("os.urandom", entropy),
        patch("random.Random.seed", seed),
        patch("random.seed", functools.partial(seed, vars(random)["_inst"])),
        patch("datasets.Dataset._map_single", staticmethod(map_shard)),
    ):
        yield


def seed_torch() -> None:
    """As lm-eval does. It takes seconds to import, so only once a task has."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(1234)


def _rewind_generators(module: dict[str, Any]) -> None:
    """Put those at the top of a module back to where they were when this process was forked."""
    for name, value in module.items():
        if type(value) in (random.Random, np.random.Generator, np.random.RandomState):
            module[name] = copy.deepcopy(_generators_at_fork.setdefault((module.get("__name__"), name), value))


def _caller() -> CodeType:
    """The function that asks for entropy. A token names something, such as a folder, that scorers must not share."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_go_between = frame.f_globals is globals() or package in _GO_BETWEENS
        if not is_go_between or frame.f_code.co_name == "token_bytes":
            break
    return frame.f_code
