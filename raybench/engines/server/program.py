"""The program that a command starts. Its upgrade can change answers, though no setting shows it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from raybench.config import secrets
from raybench.config.serving import as_text
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.server import commands, launch

_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = frozenset({"bash", "sh", "env", "nice", "numactl", "taskset", "uv", "conda", "srun", "docker", "podman"})
_KNOWN_SERVER = re.compile(r"(?<![\w/-])(vllm|sglang|diffulex|llama_cpp)(?![\w/-])")
_ENTRY_POINT = re.compile(r"^from (\w+)[\w.]* import \w+$(?=.*sys\.exit\()", re.MULTILINE | re.DOTALL)
_INSTALLED_SCRIPT_BYTES = 1000
_PROBE_S = 60


class Program(NamedTuple):
    """What a command names, as far as this machine has it."""

    files: tuple[str, ...]
    """Its executables, apart from Python, launchers and the scripts that pip writes."""
    python: str | None
    packages: tuple[str, ...]
    python_path: str

    def versions(self) -> dict[str, str]:
        found = {Path(file).name: weights.file_hash(Path(file)) for file in self.files}
        if self.python and self.packages:
            probe = [self.python, "-c", Path(__file__).with_name("probe.py").read_text(), *self.packages]
            environment = os.environ | {"PYTHONPATH": self.python_path}
            with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
                said = subprocess.run(probe, env=environment, capture_output=True, timeout=_PROBE_S, check=True).stdout
                found |= json.loads(said.splitlines()[-1])
        return found


def named_by(settings: Settings) -> Program:
    settings = Settings(secrets.reveal(settings))
    variables = commands.variables(settings)
    command = [commands.filled(part, variables) for part in commands.arguments(settings)]
    path = as_text(variables.get("PATH", launch.search_path()))
    # After a launcher, any argument may be the program.
    words = command if os.path.basename(command[0]) in _LAUNCHERS else command[:1]
    programs = [found for word in words if (found := shutil.which(word, path=path))]
    scripts = [part for part in command if part.endswith((".py", ".sh")) and os.path.isfile(part)]
    packages = set(_KNOWN_SERVER.findall(" ".join([*command, *(_head(script, -1) for script in scripts)])))
    python, files = None, []
    for program in programs:
        name, head = os.path.basename(program), _head(program, _INSTALLED_SCRIPT_BYTES)
        interpreter = re.match(r"#!.*?(\S*python[\d.]*)", head)
        if _PYTHON.fullmatch(name):
            python = program
            packages.add((commands.flag_value(command, "-m") or "").partition(".")[0])
        elif interpreter and len(head) < _INSTALLED_SCRIPT_BYTES and (entry := _ENTRY_POINT.search(head)):
            python = shutil.which(interpreter[1], path=path)
            packages.add(entry[1])
        elif name not in _LAUNCHERS and os.access(program, os.R_OK):
            files.append(program)
    return Program(
        files=tuple(files),
        python=python or shutil.which("python3", path=path),
        packages=tuple(sorted(filter(str.isidentifier, packages))),
        python_path=as_text(variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))),
    )


def _head(path: str, size: int) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(size)
    return ""
