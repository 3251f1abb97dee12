"""The limits that a user puts on one run."""

from collections.abc import Iterable, Mapping
from typing import Any

from raybench.config.fields import is_number, whole
from raybench.errors import ConfigError, suggest

KINDS = {
    "gpu_hours": ("device_s", 3600),
    "device_s": ("device_s", 1),
    "forwards": ("forwards", 1),
    "samples": ("samples", 1),
}
"""For each kind of budget, what it counts, and how much of that is one of its units."""


def parse_budget(flags: Iterable[str]) -> dict[str, float]:
    """The values of repeated `--budget` flags. Of two with one kind the last counts."""
    budget: dict[str, float] = {}
    for flag in flags:
        kind, equals, text = flag.partition("=")
        if not equals:
            raise ConfigError(
                f"--budget {flag}: expected KIND=N, such as gpu_hours=2. The kinds are {', '.join(KINDS)}."
            )
        try:
            amount: float | str = float(text)
        except ValueError:
            amount = text
        budget |= read_budget({kind.strip(): whole(amount)}, f"--budget {flag}")
    return budget


def read_budget(written: Any, place: str) -> dict[str, float]:
    if not isinstance(written, Mapping):
        raise ConfigError(f"{place} is {written!r}, but must be a mapping such as {{'gpu_hours': 2}}.")
    for kind, amount in written.items():
        if kind not in KINDS:
            raise ConfigError(f"{place}: there is no budget of {kind!r}. {suggest(kind, KINDS)}")
        is_count = KINDS[kind][0] != "device_s"
        if not is_number(amount) or amount <= 0 or (is_count and amount != int(amount)):
            wanted = "a whole number above 0, such as 5000" if is_count else "a number above 0, such as 1.5"
            raise ConfigError(f"{place}: {kind} is {amount!r}, but must be {wanted}.")
    return {kind: whole(amount) for kind, amount in written.items()}
