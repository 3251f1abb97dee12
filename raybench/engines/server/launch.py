"""Starting a server under its warden, and asking how it is."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from raybench.config import secrets
from raybench.config.secret_names import is_secret
from raybench.config.serving import as_text
from raybench.config.settings import Settings
from raybench.engines.ports import free_port
from raybench.engines.protocol import Seat
from raybench.engines.server import commands, diffulex
from raybench.engines.server.warden import scrub

_ALLOTTED = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_TAIL_BYTES = 4000
_END_S = 8.0


def log_folder(settings: Settings) -> str:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "raybench", "servers")
    return str(settings.get("backend_args.log_dir") or default)


def search_path() -> str:
    """With raybench's own environment, which need not be the activated one."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])


def secrets_of(settings: Settings, *others: str) -> list[str]:
    """All that must not show in a log or an error, the longest first."""
    inherited = (value for name, value in os.environ.items() if is_secret(name) and len(value) >= 8)
    return secrets.spellings([*secrets.found_in(settings), *inherited, *others])


class Server:
    def __init__(self, settings: Settings, seat: Seat, hidden: Iterable[str]) -> None:
        self._hidden = list(hidden)
        self._ending: str | None = None
        self.command, self.environment = _invocation(settings, seat.port)
        self.log = Path(log_folder(settings)).expanduser().absolute() / f"{seat.name}.log"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        self.command = _with_config_file(self.command, self.log.with_suffix(".yaml"))
        host = commands.flag_value(self.command, "--host") or "0.0.0.0"
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{host}:{seat.port}/v1"
        order = {"command": self.command, "environment": self.environment, "log": str(self.log), "hidden": self._hidden}
        warden = [sys.executable, "-P", str(Path(__file__).with_name("warden.py"))]
        process = subprocess.Popen(warden, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert process.stdin and process.stdout
        self._lifeline, self._news = process.stdin, process.stdout
        self._lifeline.write(json.dumps(order).encode() + b"\n")
        self._lifeline.flush()
        process.wait()

    def check(self) -> None:
        if self._ending is None and select.select([self._news], [], [], 0)[0]:
            self._ending = self._news.readline().decode().strip() or self._ending or "ended"
        if self._ending is not None:
            raise self.failure(self._ending)

    def failure(self, what: str) -> RuntimeError:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
        last = f" It last said: {lines[-1].strip()[:300]}" if lines else ""
        # Quoted, so that a traceback in the log is not taken for the error's own.
        tail = "".join(f"\n  | {line}" for line in lines)
        message = f"the server {what}. Its log is {self.log} on {socket.gethostname()}.{last}{tail}"
        return RuntimeError(scrub(message, self._hidden))

    def close(self) -> None:
        """Returns once the server and all that it started have ended."""
        with contextlib.suppress(OSError):
            self._lifeline.close()
        select.select([self._news], [], [], _END_S)


def _with_config_file(command: list[str], path: Path) -> list[str]:
    """SGLang takes its thresholds only from a file, so a mapping is written to one."""
    config = commands.flag_value(command, "--dllm-algorithm-config") or ""
    if not config.startswith("{"):
        return command
    path.write_text(config)
    return commands.with_flag(command, "--dllm-algorithm-config", str(path))


def _invocation(settings: Settings, port: int) -> tuple[list[str], dict[str, str]]:
    is_lost = (secrets.MASK in part and type(part) is str for part in settings["serve_cmd"])
    if any(is_lost):
        raise RuntimeError("serve_cmd has a masked secret in it, as stored sweeps do. Run the file that has the value.")
    settings = Settings(secrets.reveal(settings))
    # A variable that is still masked comes from a stored sweep. The node's own value then applies.
    added = {k: as_text(v) for k, v in settings.family("envs").items() if v is not None and not secrets.is_mask(v)}
    for name in commands.PORT_VARIABLES[1:]:
        if added.get(name, "DEFAULT_PORT") == "DEFAULT_PORT":
            added[name] = str(free_port())
    added["SERVER_PORT"] = str(port)
    written = commands.arguments(settings)
    command = [commands.filled(part.replace("{port}", str(port)), added) for part in written]
    is_told = "envs.SERVER_PORT" in settings or any("{port}" in part or "SERVER_PORT" in part for part in written)
    if commands.flag_value(command, "--port") is not None or not is_told:
        command = commands.with_flag(command, "--port", port)
    if diffulex.is_started_by(settings):
        command, variables = diffulex.prepared(command, settings["model_path"], free_port())
        added = variables | added
    allotted = {name: os.environ[name] for name in _ALLOTTED if name in os.environ}
    return command, {**os.environ, "PATH": search_path(), "PYTHONUNBUFFERED": "1", **added, **allotted}
