"""One run in MLflow or Weights & Biases for each finished case. Both are plain users of `on_case`."""

import concurrent.futures
import contextlib
import importlib.util
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from raybench.analysis.rows import CaseRow, Row, describe
from raybench.config import secrets
from raybench.config.fields import TARGET, is_number
from raybench.errors import ConfigError, suggest
from raybench.keys import text_key

OnCase = Callable[[Row], object]
_MOST_FAILURES = 3
_FACTS = ("case_id", "task", "status", "metric", "reference", "simulated", "backend_version", "verdict", "error_cause")
_LONGEST_VALUE = 500
_MOST_NAMES = 100
_ABANDONED_S = 300
log = logging.getLogger(__name__)


class Tracker(Protocol):
    def log(self, key: str, name: str, row: CaseRow) -> None:
        """`key` is the same whenever the result is, so that a sweep which resumes repeats no run."""


def _metrics(row: CaseRow) -> dict[str, float]:
    return {_plain(name): value for name, value in row.items() if is_number(value) and name not in row.settings}


def _facts(row: CaseRow) -> dict[str, Any]:
    return {name: row[name] for name in _FACTS if row.get(name) is not None}


def _key(sweep: str, row: CaseRow) -> str:
    """Of all that is logged, and of when it was measured. A bootstrap's error may differ from one run to the next."""
    figures = {name: value for name, value in _metrics(row).items() if "stderr" not in name}
    targets = [row.settings[name] for name in TARGET]
    return text_key(sweep, row["generation_key"], row.get("last_sample_at"), targets, _facts(row), figures)


def _with_successors(name: str) -> list[str]:
    return [name, *(f"{name}-{number}" for number in range(2, _MOST_NAMES + 1))]


def _plain(name: str) -> str:
    """MLflow allows few signs in a name, and lm-eval's metrics have `,` and `@`."""
    return re.sub(r"[^\w.-]", "_", name)[:250]


class _MLflow:
    def __init__(self, sweep: str) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own seven take minutes
        import mlflow

        self._client = client = mlflow.MlflowClient()
        wanted = os.environ.get("MLFLOW_EXPERIMENT_NAME", sweep)
        for name in _with_successors(wanted):
            found = client.get_experiment_by_name(name)
            if found is None or found.lifecycle_stage != "deleted":
                break
        if name != wanted:
            log.warning(f"the MLflow experiment {wanted} was deleted, and its name stays taken. Runs go to {name}.")
        self._experiment = found.experiment_id if found else client.create_experiment(name)
        # Logging a case takes a moment, so a run that is still open after minutes has lost its driver.
        before_ms = int(1000 * (time.time() - _ABANDONED_S))
        left_open = f"attributes.status = 'RUNNING' and attributes.start_time < {before_ms}"
        for run in client.search_runs([self._experiment], left_open):
            if {"case_id", "task", "simulated"} <= run.data.tags.keys():
                client.set_terminated(run.info.run_id, "KILLED")

    def log(self, key: str, name: str, row: CaseRow) -> None:
        from mlflow.entities import Metric, Param

        client = self._client
        begun = client.search_runs([self._experiment], f"tags.raybench_key = '{key}'", max_results=1)
        if begun and begun[0].info.status in ("FINISHED", "FAILED"):
            return
        tags = {fact: str(value) for fact, value in _facts(row).items()} | {"raybench_key": key}
        run = (begun[0] if begun else client.create_run(self._experiment, tags=tags, run_name=name)).info
        metrics = [Metric(metric, value, run.start_time, 0) for metric, value in _metrics(row).items()]
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.settings.items()}
        client.log_batch(run.run_id, metrics, [Param(_plain(k), text[:_LONGEST_VALUE]) for k, text in texts.items()])
        client.set_terminated(run.run_id, "FINISHED" if row["status"] in ("done", "pruned") else "FAILED")


class _WandB:
    def __init__(self, sweep: str) -> None:
        self._sweep = sweep

    def log(self, key: str, name: str, row: CaseRow) -> None:
        for run_id in _with_successors(key):
            try:
                return self._log_as(run_id, name, row)
            except Exception as error:
                # The id of a run that was deleted stays taken.
                if "previously created and deleted" not in str(error) or run_id.endswith(f"-{_MOST_NAMES}"):
                    raise

    def _log_as(self, run_id: str, name: str, row: CaseRow) -> None:
        import wandb

        # The driver's console, machine and packages say nothing of a case, which ran elsewhere.
        quiet = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "raybench"),
            group=self._sweep,
            id=run_id,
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
        try:
            self._tracker = self._tracker or _TRACKERS[self._kind](self._sweep)
            self._tracker.log(_key(self._sweep, row), f"{row['task']} {describe(row, self._swept)}".strip()[:120], row)
            self._failures_in_a_row = 0
        except Exception as error:
            if not self._lost:
                reason = secrets.seal(" ".join(str(error).split()))[:300]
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
