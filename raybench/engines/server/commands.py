"""A server's command line, as its settings spell it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from raybench.config.serving import as_text
from raybench.config.settings import Settings

PORT_VARIABLES = ("SERVER_PORT", "ENCODE_PORT", "PD_PORT", "PROXY_PORT")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def arguments(settings: Settings) -> list[str]:
    """`serve_cmd` with `serve_args` applied. Variables and `{port}` are still to be filled."""
    command = list(settings["serve_cmd"] or ())
    for name, value in settings.family("serve_args").items():
        command = with_flag(command, name if name.startswith("-") else f"--{name}", value)
    return [part.replace("{model}", settings["model_path"]) if "{model}" in part else part for part in command]


def with_flag(command: list[str], flag: str, value: Any) -> list[str]:
    """In place of the flag's old values. True is the flag alone, and False removes it."""
    if value is None:
        return command
    values = [] if value is True else [as_text(item) for item in (value if isinstance(value, list) else [value])]
    spans = _spans(command, [flag]) or [(len(command), len(command))]
    for start, end in reversed(spans):
        new = [flag, *values] if value is not False and start == spans[0][0] else []
        command = [*command[:start], *new, *command[end:]]
    return command


def flag_value(command: Sequence[str], *flags: str) -> str | None:
    """The value of the last of these flags: "" if it stands alone, None if there is none."""
    for start, end in _spans(command, flags)[-1:]:
        return command[start + 1] if end > start + 1 else command[start].partition("=")[2]
    return None


def _spans(command: Sequence[str], flags: Sequence[str]) -> list[tuple[int, int]]:
    # vLLM takes `_` for `-` in a flag's name.
    wanted = {flag.replace("_", "-") for flag in flags}
    spans = []
    for index, part in enumerate(command):
        name, equals, _ = part.partition("=")
        if name.replace("_", "-") in wanted:
            end = index + 1
            # A flag can have several values, as in `--cuda-graph-sizes 1 2 4`. Text after the first may be no value.
            while not equals and end < len(command) and _is_value(command[end], is_first=end == index + 1):
                end += 1
            spans.append((index, end))
    return spans


def _is_value(argument: str, *, is_first: bool) -> bool:
    return not re.match(r"--?[A-Za-z]", argument) if is_first else bool(re.fullmatch(r"-?[\d.]+", argument))


def filled(text: str, variables: Mapping[str, Any]) -> str:
    """`$X` and `${X}` from `variables`. Unknown ones stay."""
    return _VARIABLE.sub(lambda match: as_text(variables.get(match[1] or match[2], match[0])), text)


def variables(settings: Settings) -> dict[str, Any]:
    """Those of `envs` that are known before a server starts."""
    return {k: v for k, v in settings.family("envs").items() if v is not None and k not in PORT_VARIABLES}


def filled_length(settings: Settings) -> int:
    """At least the length of the command with its variables and model filled in, without making that text."""
    lengths = {name: len(as_text(value)) for name, value in variables(settings).items()}
    text = " ".join([*settings["serve_cmd"], *map(as_text, settings.family("serve_args").values())])
    of_variables = sum(lengths.get(match[1] or match[2], 0) for match in _VARIABLE.finditer(text))
    return len(text) + of_variables + text.count("{model}") * len(settings["model_path"])
