"""Keeping a task worker from caches that can outlive what they were made from.

`datasets` knows a function by its name or its own code, but not by what it calls or reads, and a local file by the
time of its last change. Python trusts bytecode if the source has the same size and changed in the same second.
Downloads stay cached.
"""

import functools
import os
import tempfile
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

import datasets

from raybench.tasks.catalog import FILE_FORMATS
from raybench.tasks.code import is_users


@functools.cache
def distrust() -> None:
    """Changes this process for good."""
    scratch = tempfile.mkdtemp()
    load_dataset, from_generator = datasets.load_dataset, datasets.Dataset.from_generator
    path_stats = SourceFileLoader.path_stats

    @functools.wraps(load_dataset)
    def load_afresh(path: str, *arguments: Any, **options: Any) -> Any:
        is_local = os.path.exists(path) or (path in FILE_FORMATS and "://" not in str(options.get("data_files")))
        return load_dataset(path, *arguments, **(options | {"cache_dir": scratch} if is_local else options))

    def stats_unless_users(loader: SourceFileLoader, path: str) -> Any:
        if is_users(path):
            raise OSError("with no time of change, importlib neither reads nor writes bytecode")
        return path_stats(loader, path)

    datasets.disable_caching()
    datasets.load_dataset = load_afresh
    datasets.Dataset.from_generator = staticmethod(functools.partial(from_generator, cache_dir=scratch))
    SourceFileLoader.path_stats = stats_unless_users  # type: ignore[method-assign,assignment]


def once_for_each_split(process_docs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """lm-eval calls it at every turn, and counts on the cache of `datasets` to get the same shuffle each time."""
    done: dict[int, tuple[Any, Any]] = {}

    @functools.wraps(process_docs)
    def process(split: Any) -> Any:
        if id(split) not in done:
            done[id(split)] = split, process_docs(split)
        return done[id(split)][1]

    return process
