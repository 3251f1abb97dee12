"""The `raybench` command: argument parsing and printing, and nothing else."""

import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import raybench
from raybench.cli import answers, clusters, paper, results, search, starter, status, stores, sweeps, trace
from raybench.cli.console import ConsoleHandler, say
from raybench.errors import ConfigError, RaybenchError

_QUIET_HUB = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
_OF_A_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES, errno.ENOTDIR)
_GROUPS = {
    "Run a sweep": (*starter.COMMANDS, *sweeps.COMMANDS, *search.COMMANDS, *status.COMMANDS),
    "Get an answer": answers.COMMANDS,
    "See and share results": (*results.COMMANDS, *paper.COMMANDS, *trace.COMMANDS),
    "Manage stores": stores.COMMANDS,
    "Use a cluster": clusters.COMMANDS,
}


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Under headings, and with whole descriptions. By default they would be cut to one line."""
        width = max(map(len, self.commands))
        for heading, commands in _GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(command.__name__.ljust(width), command.__doc__) for command in commands])


app = typer.Typer(
    cls=_GroupedHelp,
    help="Accuracy and speed sweeps for diffusion language models, on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _commands in _GROUPS.values():
    for _command in _commands:
        app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"raybench {raybench.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@contextlib.contextmanager
def _system_errors_explained() -> Iterator[None]:
    """Any command can meet a name that the system refuses, or bytes that are no text."""
    try:
        yield
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 40) : error.end + 40]
        raise ConfigError(f"{text!a} is not UTF-8 text. Type it again, or rename the file or folder.") from None
    except OSError as error:
        if error.errno not in _OF_A_PATH or error.filename is None:
            raise
        raise ConfigError(f"{error.filename}: {error.strerror}. Check the path.") from None


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 when done, 1 when a case or a gate failed, 2 on bad input, and 130 when interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # model output, on a terminal that is not UTF-8
    for name, value in _QUIET_HUB.items():
        os.environ.setdefault(name, value)
    logger = logging.getLogger("raybench")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    try:
        with _system_errors_explained():
            for argument in sys.argv[1:] if arguments is None else arguments:
                if not os.path.exists(argument):
                    argument.encode()
            app(arguments, prog_name="raybench")
    except RaybenchError as error:
        say(f"error: {error}", "red")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
