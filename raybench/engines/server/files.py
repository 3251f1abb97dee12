"""The files that a started server is given. An edit to one can change its answers, though no setting shows it."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from raybench.config import secrets
from raybench.config.serving import as_text
from raybench.config.settings import Settings
from raybench.engines import model_files, weights
from raybench.engines.server import commands
from raybench.keys import text_key

_OF_OUTPUT = re.compile(
    r"(^|[-_])(logs?|logfile|logging|out|output|pids?|pidfile|cache|trace|profiler?|results?|dump|save|tmp|socket|uds"
    r"|ssl|cert|download|record)($|[-_])",
    re.IGNORECASE,
)
"""A flag or a variable whose file the server writes, or which cannot change an answer."""
_NO_INPUT = (".log", ".pid", ".out", ".jsonl", ".db", ".lock", ".md", ".pem", ".crt")
_MARKS_OF_A_MODEL = ("*config.json", "params.json", "*.safetensors", "*.gguf", "*.pth", "*.pt")


def _named_by(settings: Settings) -> tuple[str, ...]:
    """The files and model folders on this machine that the command or its variables name."""
    paths = [settings["model_path"]]
    for name, text in _named_texts(Settings(secrets.reveal(settings))):
        if not _OF_OUTPUT.search(name):
            # A path can also stand in `name=path`, or inside JSON.
            paths += [text, text.partition("=")[2], *re.findall(r'"([^"]+)"', text)]
    return tuple(sorted({os.path.abspath(path) for path in paths if _is_input(path, settings["model_path"])}))


def fingerprint(settings: Settings, choose: Callable[[list[Path]], list[Path]] = model_files.that_count) -> str | None:
    """`choose` picks from the files of a folder."""
    files = []
    for path in map(Path, _named_by(settings)):
        files += choose(_readable(sorted(path.iterdir()))) if path.is_dir() else _readable([path])
    hashes = [(file.name, weights.file_hash(file)) for file in files]
    return text_key(hashes) if hashes else None


def _readable(files: list[Path]) -> list[Path]:
    return [file for file in files if file.is_file() and os.access(file, os.R_OK) and file.suffix not in _NO_INPUT]


def _named_texts(settings: Settings) -> Iterator[tuple[str, str]]:
    variables, flag = commands.variables(settings), ""
    yield from ((name, as_text(value)) for name, value in variables.items())
    for argument in commands.arguments(settings):
        is_flag = argument.startswith("-")
        flag = argument.partition("=")[0] if is_flag else flag
        yield flag, commands.filled(argument.partition("=")[2] if is_flag else argument, variables)


def _is_input(path: str, model: str) -> bool:
    if os.path.isdir(path):
        return path == model or any(any(Path(path).glob(pattern)) for pattern in _MARKS_OF_A_MODEL)
    return os.path.isfile(path) and not path.endswith(_NO_INPUT)
