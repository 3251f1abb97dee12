"""One run in MLflow or Weights & Biases for each finished case. Both are plain users of `on_case`."""

import concurrent.futures
import contextlib
import importlib.util
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from raybench.analysis.rows import CaseRow, Row, describe
from raybench.config.fields import is_number
from raybench.errors import ConfigError, suggest
from raybench.keys import text_key

OnCase = Callable[[Row], object]
_MOST_FAILURES = 3
_FACTS = ("case_id", "task", "status", "metric", "reference", "simulated", "backend_version", "verdict", "error_cause")
_LONGEST_VALUE = 500
log = logging.getLogger(__name__)


class Tracker(Protocol):
    def log(self, key: str, name: str, row: CaseRow) -> None:
        """`key` is the same whenever the result is, so that a sweep which resumes repeats no run."""


def _metrics(row: CaseRow) -> dict[str, float]:
    return {_plain(name): value for name, value in row.items() if is_number(value) and name not in row.settings}


def _facts(row: CaseRow) -> dict[str, Any]:
    return {name: row[name] for name in _FACTS if row.get(name) is not None}


def _plain(name: str) -> str:
    """MLflow allows few signs in a name, and lm-eval's metrics have `,` and `@`."""
    return re.sub(r"[^\w.-]", "_", name)[:250]


class _MLflow:
    def __init__(self, sweep: str) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own seven take minutes
        import mlflow

        self._client = client = mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", sweep)
        found = client.get_experiment_by_name(name)
        self._experiment = found.experiment_id if found else client.create_experiment(name)

    def log(self, key: str, name: str, row: CaseRow) -> None:
        from mlflow.entities import Metric, Param

        client = self._client
        if client.search_runs([self._experiment], f"tags.raybench_key = '{key}'", max_results=1):
            return
        tags = {fact: str(value) for fact, value in _facts(row).items()}
        run = client.create_run(self._experiment, tags=tags, run_name=name).info
        metrics = [Metric(metric, value, run.start_time, 0) for metric, value in _metrics(row).items()]
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.settings.items()}
        client.log_batch(run.run_id, metrics, [Param(_plain(k), text[:_LONGEST_VALUE]) for k, text in texts.items()])
        client.set_terminated(run.run_id, "FINISHED" if row["status"] in ("done", "pruned") else "FAILED")
        client.set_tag(run.run_id, "raybench_key", key)


class _WandB:
    def __init__(self, sweep: str) -> None:
        self._sweep = sweep

    def log(self, key: str, name: str, row: CaseRow) -> None:
        import wandb

        # The driver's console, machine and packages say nothing of a case, which ran elsewhere.
        quiet = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "raybench"),
            group=self._sweep,
            id=key,
            name=name,
            config=dict(row.settings) | _facts(row),
            resume="allow",
            reinit="create_new",
            settings=quiet,
        )
        try:
            run.log(_metrics(row))
        finally:
            run.finish(exit_code=0 if row["status"] in ("done", "pruned") else 1)


_TRACKERS: dict[str, Callable[[str], Tracker]] = {"mlflow": _MLflow, "wandb": _WandB}


class _Feed:
    """Logs on a thread of its own, since the driver must not wait for a network."""

    def __init__(self, kind: str, sweep: str, swept: Sequence[str]) -> None:
        self._kind, self._sweep, self._swept = kind, sweep, swept
        self._tracker: Tracker | None = None
        self._failures_in_a_row = self._lost = 0
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def put(self, row: CaseRow) -> None:
        self._thread.submit(self._log, row)

    def _log(self, row: CaseRow) -> None:
        if self._failures_in_a_row >= _MOST_FAILURES:
            self._lost += 1
            return
        key = text_key(self._sweep, *(row[name] for name in ("case_id", "generation_key", "status", "n_docs", "score")))
        try:
            self._tracker = self._tracker or _TRACKERS[self._kind](self._sweep)
            self._tracker.log(key, f"{row['task']} {describe(row, self._swept)}".strip()[:120], row)
            self._failures_in_a_row = 0
        except Exception as error:
            if not self._lost:
                reason = " ".join(str(error).split())[:300]
                log.warning(f"{self._kind} failed, and the sweep goes on ({type(error).__name__}: {reason}).")
            self._failures_in_a_row += 1
            self._lost += 1

    def close(self, *, drain: bool) -> None:
        self._thread.shutdown(wait=drain, cancel_futures=not drain)
        if self._lost:
            log.warning(f"{self._kind} lacks {self._lost:,} of the cases. The same command logs them from the store.")


@contextlib.contextmanager
def tracking(kinds: Sequence[str], sweep: str, swept: Sequence[str], then: OnCase | None) -> Iterator[OnCase | None]:
    """An `on_case` that feeds these trackers, and calls `then`. Leaving waits until all is logged."""
    for kind in kinds:
        if kind not in _TRACKERS:
            raise ConfigError(f"--log: there is no tracker {kind!r}. {suggest(kind, _TRACKERS)}")
        if importlib.util.find_spec(kind) is None:
            raise ConfigError(f"--log {kind}: it is not installed. Run `pip install 'raybench[{kind}]'`.")
    feeds = [_Feed(kind, sweep, swept) for kind in dict.fromkeys(kinds)]

    def on_case(row: Row) -> None:
        for feed in feeds:
            feed.put(CaseRow(row))
        if then:
            then(row)

    is_interrupted = False
    try:
        yield on_case if feeds else then
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        for feed in feeds:
            feed.close(drain=not is_interrupted)
