"""The command that starts a new sweep."""

import json
import os
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from raybench.cli.console import say
from raybench.errors import ConfigError

_SCHEMA = "raybench.schema.json"


def init(file: Annotated[str, typer.Argument(metavar="[FILE]", help="A file, or a folder.")] = "sweep.yaml") -> None:
    """Write a commented starter sweep, and beside it the JSON Schema that editors check it with."""
    from raybench.config.json_schema import sweep_schema

    path = Path(os.path.expanduser(file))
    path = path / "sweep.yaml" if path.is_dir() or not path.suffix else path
    if path.exists():
        raise ConfigError(f"{path} exists already. Give another name.")
    starter = resources.files("raybench.config").joinpath("starter.yaml").read_text(encoding="utf-8")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(starter.replace("sweep.yaml", path.name), encoding="utf-8")
        path.with_name(_SCHEMA).write_text(json.dumps(sweep_schema(), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} cannot be written ({error.strerror}). Choose another place.") from None
    say(f"Wrote {path} and {_SCHEMA}. Next: raybench run {path}")


COMMANDS = (init,)
