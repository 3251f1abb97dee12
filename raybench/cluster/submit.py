"""Handing a sweep, with the files that it needs, to Ray's Jobs API."""

import glob
import json
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from raybench.config import secrets
from raybench.config.sweep import Sweep
from raybench.errors import ConfigError

_SHIPPED = ("include_path", "dataset_data_files")
_NOT_COPIED = shutil.ignore_patterns("__pycache__", ".git", ".gitignore", ".rayignore", ".venv")
_POLL_S = 1.0


class Submission:
    def __init__(self, address: str, sweep: Sweep, command: list[str], out: str) -> None:
        """Submit `raybench COMMAND` on the sweep. Models are not shipped: the workers must have them."""
        if "://" not in out and not os.path.isabs(out):
            raise ConfigError(
                f"--out {out}: a job's working folder is temporary. Give a bucket such as s3://bucket/sweeps, "
                "or an absolute path on the head node."
            )
        self.address = address if "://" in address else f"http://{address}"
        try:
            from ray.job_submission import JobSubmissionClient

            self._client = JobSubmissionClient(self.address)
            with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
                entrypoint = ["python", "-m", "raybench", command[0], stage(sweep, Path(folder)), "--out", out]
                self.id: str = self._client.submit_job(
                    entrypoint=shlex.join([*entrypoint, *command[1:]]),
                    runtime_env={"working_dir": folder},
                    metadata={"sweep": sweep.name},
                )
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"--address {address}: the job was not accepted ({' '.join(str(error).split())[:300]}). Give the "
                "dashboard's address, such as http://127.0.0.1:8265, set RAY_AUTH_TOKEN, and install `ray[default]`."
            ) from None

    def follow(self, write: Callable[[str], object]) -> int:
        """Pass on the job's log until it ends, and return its exit status."""
        shown = 0
        while True:
            info = self._client.get_job_info(self.id)
            log = self._client.get_job_logs(self.id)
            write(log[shown:])
            shown = max(shown, len(log))
            if info.status.is_terminal():
                if info.driver_exit_code is None and info.status != "SUCCEEDED":
                    write(f"{info.message}\n")
                status: int | None = info.driver_exit_code
                return 0 if info.status == "SUCCEEDED" else status if status in (2, 130) else 1
            time.sleep(_POLL_S)


def stage(sweep: Sweep, folder: Path) -> str:
    """Fill the job's working folder, and return the name of the sweep file in it."""
    shutil.copytree(Path(__file__).parents[1], folder / "raybench", ignore=_NOT_COPIED)
    # Case ids go by the paths as the user wrote them, so they are the same there as here.
    written = dict(sweep.portable)

    def ship(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ship(item) for key, item in value.items()}
        if isinstance(value, list):
            return [ship(item) for item in value]
        if not value or "://" in value or not _copy(value, folder):
            return value  # perhaps on the head node
        written[_staged(value)] = sweep.portable.get(value, value)
        return _staged(value)

    def convert(name: str, value: Any) -> Any:
        if name == "accept_rule" and isinstance(value, str) and ":" in value:
            file, _, function = value.rpartition(":")
            staged = f"{ship(file)}:{function}"
            written[staged] = sweep.portable.get(value, value)
            return staged
        return ship(value) if name in _SHIPPED else secrets.reveal(value)

    definition = sweep.to_dict(convert)
    (folder / f"{sweep.name}.json").write_text(json.dumps({**definition, "$paths": written}, default=str))
    return f"{sweep.name}.json"


def _staged(path: str | Path) -> str:
    """Files keep their whole path under `files`, so relative paths between them stay true."""
    return f"files{os.path.abspath(path)}"


def _copy(pattern: str, folder: Path) -> bool:
    sources = [Path(path) for path in ([pattern] if os.path.exists(pattern) else glob.glob(pattern))]
    for source in sources:
        target = folder / _staged(source)
        if source.is_dir():
            for child in set(os.listdir(source)) - _NOT_COPIED(str(source), os.listdir(source)):
                _copy(str(source / child), folder)
        elif not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            if source.suffix == ".yaml":
                _copy_named_files(source, target, folder)
    return bool(sources)


def _copy_named_files(task_file: Path, copy: Path, folder: Path) -> None:
    text = task_file.read_text(encoding="utf-8")
    try:
        config = yaml.load(text, Loader=yaml.BaseLoader)
        named = set(_strings([config.get("include"), (config.get("dataset_kwargs") or {}).get("data_files")]))
    except (yaml.YAMLError, AttributeError):
        return
    for name in sorted(named, key=len, reverse=True):
        if not os.path.isabs(name) and _copy(str(task_file.parent / name), folder):
            continue
        if _copy(found := os.path.abspath(os.path.expanduser(name)), folder):
            text = text.replace(name, os.path.relpath(found, task_file.parent))
    copy.write_text(text, encoding="utf-8")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif value:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
