"""Task calls made in the test's own process. A real task worker takes seconds to import lm-eval."""

import pickle
import traceback

import pytest

from raybench.errors import ConfigError
from raybench.tasks import worker
from raybench.tasks.pool import TaskPool


def forget_tasks(*, keep_index=False):
    """What a new worker would not know."""
    from raybench.tasks import catalog, chat, harness, loading

    for cached in (worker._task, harness.task_of, loading.load, catalog.catalog_of, chat._tokenizer_of):
        cached.cache_clear()
    if not keep_index:
        catalog._index.cache_clear()


def _submit(pool, method, *arguments, done, timeout_s=None):
    pool.pending += 1
    try:
        outcome = pickle.loads(pickle.dumps(worker._CALLS[method](*arguments))), None
    except ConfigError as error:
        outcome = None, error
    except Exception:
        outcome = None, RuntimeError(traceback.format_exc())
    pool._results.put((done, *outcome))


@pytest.fixture
def tasks_in_process(monkeypatch, tmp_path_factory):
    import datasets

    from raybench.tasks import caches

    monkeypatch.setattr(TaskPool, "submit", _submit)
    monkeypatch.setattr(TaskPool, "__enter__", lambda pool: forget_tasks() or pool)
    # That would change this process for good, and lm-eval as the referee needs the caches as they are.
    monkeypatch.setattr(caches, "distrust", lambda: None)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
