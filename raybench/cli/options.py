"""Arguments that several commands share."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from raybench.config.sweep import Sweep
    from raybench.config.yaml_reader import Section


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


SweepFile = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep file or a diffulex_bench config.")]
Store = Annotated[str, typer.Argument(metavar="STORE", help="The folder or bucket that a run wrote to.")]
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
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="CONDITION", help="Such as 'score>=0.7', block_size=32 or model_path~llada."),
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


def overrides(sets: list[str] | None, engine_args: list[str] | None = None, *, consent: bool = False) -> "Section":
    from raybench.config.loading import parse_overrides

    return parse_overrides([*(sets or ()), *(["confirm_run_unsafe_code=true"] if consent else [])], engine_args or ())


def budget(flags: list[str] | None) -> dict[str, float]:
    from raybench.runner.budget import parse_budget

    return parse_budget(flags or ())


def read(path: str, sets: list[str] | None, engine_args: list[str] | None, *, consent: bool = False) -> "Sweep":
    from raybench.config.loading import read_sweep

    return read_sweep(path, overrides(sets, engine_args, consent=consent))
