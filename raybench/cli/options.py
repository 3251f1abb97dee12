"""Arguments that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raybench.analysis.query import WHERE_HELP, Query, flag_of

if TYPE_CHECKING:
    from raybench.config.sweep import Sweep
    from raybench.config.yaml_reader import Section


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


SweepFile = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep file or a diffulex_bench config.")]
Store = Annotated[str, typer.Argument(metavar="STORE", help="The folder or bucket that a run wrote to.")]
Location = Annotated[str, typer.Argument(metavar="SOURCE", help="A store, or a CSV or Parquet table of points.")]
Out = Annotated[
    str | None, typer.Option("--out", metavar="STORE", help="The store. Default: eval.output_dir, or results/NAME.")
]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting with a YAML value.")
]
EngineArgs = Annotated[
    list[str] | None, typer.Option("--engine-arg", metavar="KEY=VALUE", help="Override an engine field.")
]
RowFormat = Annotated[Format, typer.Option("--format", help="How to print the rows.")]
SweepName = Annotated[
    str | None, typer.Option("--sweep", metavar="NAME", help="A sweep's name or id, or `all`. Default: the latest.")
]
Where = Annotated[list[str] | None, typer.Option("--where", metavar="CONDITION", help=WHERE_HELP)]
Within = Annotated[
    float, typer.Option("--within", metavar="POINTS", help="How far below the reference a score may be.")
]
SAFE_FLAG = typer.Option(
    "--safe/--as-measured",
    help="Take the fastest case that should hold on new documents (the default), or that passes on these.",
    show_default=False,
)
Safe = Annotated[bool, SAFE_FLAG]
EachTask = Annotated[bool, typer.Option("--each-task", help="Hold every task to --within, not their mean.")]
AcrossModels = Annotated[
    bool, typer.Option("--across-models", help="Give one answer for all models, against the best of their references.")
]
Published = Annotated[
    list[str] | None, typer.Option("--points", metavar="TABLE", help="Published points to lay over the figures.")
]
Address = Annotated[
    str | None, typer.Option("--address", metavar="HOST:PORT", help="Join this Ray cluster, or `auto`.")
]
Fresh = Annotated[bool, typer.Option("--fresh", help="Generate again what the store already has.")]
NoShortcuts = Annotated[
    bool, typer.Option("--no-shortcuts", help="Give each case its own engines, and treat none as equivalent.")
]
Trackers = Annotated[
    list[str] | None, typer.Option("--log", metavar="mlflow|wandb", help="Log each finished case as a tracked run.")
]
Budget = Annotated[
    list[str] | None,
    typer.Option("--budget", metavar="KIND=N", help="Stop after this many gpu_hours, device_s, forwards or samples."),
]
Consent = Annotated[
    bool, typer.Option("--confirm-run-unsafe-code", help="Allow tasks that run code which the model wrote.")
]


Command = Callable[..., None]


def with_query(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each field of `Query`. The command gets their values as its parameter `query`."""
    flags = [_flag(field) for field in dataclasses.fields(Query) if field.name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**values: Any) -> None:
            query = Query(**{flag.name: values.pop(flag.name) for flag in flags})
            command(query=query, **values)

        others = [each for each in inspect.signature(command).parameters.values() if each.name != "query"]
        with_flags.__signature__ = inspect.Signature([*others, *flags])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in (*others, *flags)}
        return with_flags

    return decorate


def _flag(field: dataclasses.Field[Any]) -> inspect.Parameter:
    text = list[str] if field.metadata["is_repeatable"] else str
    kind = bool if field.type is bool else text | None
    option = typer.Option(flag_of(field.name), metavar=field.metadata["metavar"], help=field.metadata["help"])
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def overrides(sets: list[str] | None, engine_args: list[str] | None = None, *, consent: bool = False) -> "Section":
    from raybench.config.loading import parse_overrides

    return parse_overrides([*(sets or ()), *(["confirm_run_unsafe_code=true"] if consent else [])], engine_args or ())


def budget(flags: list[str] | None) -> dict[str, float]:
    from raybench.api import parse_budget

    return parse_budget(flags or ())


def read(path: str, sets: list[str] | None, engine_args: list[str] | None, *, consent: bool = False) -> "Sweep":
    from raybench.config.loading import read_sweep

    return read_sweep(path, overrides(sets, engine_args, consent=consent))
