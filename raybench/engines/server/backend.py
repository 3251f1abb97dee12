"""What the planner needs to know of a server."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from raybench.config import fields, secrets
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.protocol import UNSEEN, Backend, Engine, Identity, Seat, SettingError
from raybench.engines.server import commands, diffulex, files, launch, program
from raybench.engines.server.options import ServerOptions
from raybench.errors import Missing

_TENSOR = ("--tensor-parallel-size", "-tp", "--tp-size", "--tp")
_PIPELINE = ("--pipeline-parallel-size", "-pp", "--pp-size", "--pp")
_CONTEXT = ("--prefill-context-parallel-size", "-pcp")
_DATA = ("--data-parallel-size", "-dp", "--dp-size", "--dp")
_LOCAL_DATA = ("--data-parallel-size-local", "-dpl")
_MAX_COMMAND_CHARACTERS = 2_000_000
_NOT_STARTED = (
    "this file describes a server that raybench does not start, since it spans nodes. Start it yourself, and give its "
    "address: --set base_url=http://HOST:PORT/v1"
)


_NO_EFFECT = dict.fromkeys(
    f"backend_args.{name}" for name in ("api_key_env", "retries", "request_timeout_s", "ready_timeout_s", "log_dir")
)
_HONOURED = {"temperature", "top_p", "max_tokens", "ignore_eos", "seed", "tensor_parallel_size", "data_parallel_size"}
_LIVE = frozenset({"backend_args.extra_body"})


class ServerBackend(Backend):
    name = "server"
    options_type = ServerOptions
    honours = fields.SERVING | _HONOURED
    loads_weights = False
    takes_text = True

    def __init__(self, version: str | None = None) -> None:
        super().__init__(version)
        self._versions = cache(program.Program.versions)

    def check(self, settings: Settings) -> None:
        if diffulex.is_started_by(settings):
            super().check(Settings({name: value for name, value in settings.items() if name not in diffulex.LIMITS}))
            diffulex.check(settings)
        else:
            super().check(settings)
        command, url = settings["serve_cmd"], settings["base_url"]
        if bool(command) == bool(url) and (command or not settings["deployment"]):
            raise SettingError(
                "the server backend takes either serve_cmd, to start a server, or base_url, for one that is running. "
                + ("Set one of them to null." if command else "Add one of them under `engine`."),
                *("base_url", "serve_cmd", "backend"),
            )
        if url and not _is_address(secrets.reveal(url)):
            raise SettingError("base_url is not an address. Write it like http://127.0.0.1:8000/v1.", "base_url")
        if not command and (names := list(settings.family("serve_args"))):
            raise SettingError(
                "serve_args change a serve_cmd, and there is none. Remove them.", f"serve_args.{names[0]}"
            )
        if command and commands.filled_length(settings) > _MAX_COMMAND_CHARACTERS:
            raise SettingError(
                f"with its variables filled in, serve_cmd is over the limit of {_MAX_COMMAND_CHARACTERS:,} characters. "
                "Put long values in a file.",
                "serve_cmd",
            )

    def identify(self, settings: Settings, *, download: bool) -> Identity:
        """A server fetches its own weights, perhaps from another hub. Only Diffulex's cannot."""
        if not (settings["serve_cmd"] or settings["base_url"]):
            raise Missing(_NOT_STARTED)
        key = UNSEEN
        if settings["serve_cmd"]:
            model, download = settings["model_path"], download and diffulex.is_started_by(settings)
            with contextlib.suppress(Missing):
                is_file = os.path.isfile(model)
                key = weights.file_hash(Path(model)) if is_file else weights.fingerprint(settings, download=download)
        return Identity("server-1", key)

    def notices(self, settings: Settings) -> Iterable[str]:
        command = settings["serve_cmd"]
        if command:
            yield f"server logs are kept in {launch.log_folder(settings)} on each engine's node."
            if (commands.flag_value(command, "--port") or "").isdigit():
                yield "the --port of serve_cmd is replaced with a free one, so that servers can share a node."
            if "envs.PATH" not in settings and not _is_installed(command[0]):
                yield (
                    f"{command[0]} is not on this machine. The nodes that run serve_cmd need it, and an upgrade there "
                    "cannot be seen from here: run with --fresh after one."
                )
            if diffulex.is_started_by(settings):
                yield from diffulex.notices(settings)
            flags = partial(commands.flag_value, commands.arguments(settings))
            if flags("--dllm-algorithm") and not flags("--max-running-requests"):
                yield "SGLang's diffusion mode runs one request at a time, unless it is given --max-running-requests."
        elif not settings["base_url"]:
            yield _NOT_STARTED

    def live_fields(self, settings: Settings) -> frozenset[str]:
        return _LIVE

    def simplify(self, settings: Settings) -> dict[str, Any]:
        template = settings.template_arguments() if settings["apply_chat_template"] else None
        # Keys leave a model's name out in favour of its content, but of a server's weights the name may be all we know.
        return _NO_EFFECT | {"model_path": settings["model_path"], "chat_template_args": template or None}

    def devices(self, settings: Settings) -> int:
        if not settings["serve_cmd"]:
            return 0
        command, known = commands.arguments(settings), commands.variables(settings)

        def width(*flags: str) -> int:
            written = commands.filled(commands.flag_value(command, *flags) or "", known)
            return int(written) if written.isdecimal() and len(written) < 10 else 0

        # SGLang's --attn-dp-size shares the devices of the tensor-parallel group, as its older flag makes --dp do.
        has_own_devices = commands.flag_value(command, "--enable-dp-attention") is None
        replicas = (width(*_LOCAL_DATA) or width(*_DATA)) if has_own_devices else 1
        total = math.prod(filter(None, [width(*_TENSOR), width(*_PIPELINE), width(*_CONTEXT), replicas]))
        nodes = 1 if width(*_LOCAL_DATA) else width("--nnodes") or 1
        return max(super().devices(settings), total // nodes)

    def service_address(self, settings: Settings) -> str | None:
        return settings["base_url"] or None

    def files_key(self, settings: Settings) -> str | None:
        return files.fingerprint(settings) if settings["serve_cmd"] else None

    def program(self, settings: Settings) -> dict[str, str] | None:
        return self._versions(program.named_by(settings)) if settings["serve_cmd"] else None

    def keeps_special_tokens(self, settings: Settings) -> bool:
        """Diffulex's server does. One that is running may be Diffulex's, so its tokenizer counts if it is named."""
        is_named = bool(settings["tokenizer_path"]) or os.path.isdir(settings["model_path"])
        return diffulex.is_started_by(settings) or (bool(settings["base_url"]) and is_named)

    def capacity(self, settings: Settings) -> int:
        return int(settings["batch_size"] or settings["max_num_reqs"])

    def start(self, settings: Settings, seat: Seat) -> Engine:
        from raybench.engines.server.engine import ServerEngine

        return ServerEngine(settings, seat, self)


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@cache
def _is_installed(program: str) -> bool:
    return shutil.which(program, path=launch.search_path()) is not None
