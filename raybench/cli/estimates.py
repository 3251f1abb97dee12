"""What `plan` says of a sweep's cost, and the command for a pilot where it cannot tell."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raybench.cli.live import duration

if TYPE_CHECKING:
    from raybench.api import Plan
    from raybench.config.sweep import Sweep

PILOT_DOCUMENTS = 32


def cost_in_words(plan: "Plan") -> str | None:
    if not plan.device_hours or plan.device_hours_range is None:
        return "Still to spend: 0 device hours." if plan.device_hours == 0 else None
    low, high = map(_rounded, plan.device_hours_range)
    words = f"{_rounded(plan.device_hours)} device hours ({low} to {high})"
    words += f", which is {duration(3600 * plan.device_hours)}" if plan.device_hours < 1 else ""
    if plan.forwards and plan.forwards_range:
        low, high = map(_rounded, plan.forwards_range)
        words += f", and {_rounded(plan.forwards)} forwards ({low} to {high})"
    return f"Still to spend, by the store's pilot: about {words}."


def _rounded(number: float) -> str:
    """To three digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,.9f}".rstrip("0").rstrip(".")


def pilot_command(plan: "Plan", sweep: "Sweep", path: str, given: Sequence[tuple[str, str | None]]) -> str:
    """`given` has each of the user's flags with its value, or with None if it takes none. Secrets are masked."""
    from raybench.config import secrets

    # Only a search can run the points of a space.
    words = [*_program(), "search" if sweep.search and sweep.search.get("space") else "run", path]
    hidden = sorted(secrets.found_in(sweep.to_dict()), key=len, reverse=True)
    for flag, value in given:
        if value is None:
            words.append(flag)
        elif flag == "--out":
            words += [flag, secrets.seal(value) if "://" in value else value]
        else:
            name, equals, setting = value.partition("=")
            # A flag that a later one overrides has left no secret in the sweep.
            setting = secrets.seal(setting, name.rpartition(".")[2])
            for secret in hidden:
                setting = setting.replace(secret, secrets.MASK)
            words += [flag, f"{name}{equals}{setting}"]
    if any(row["n_docs"] is None or row["n_docs"] > PILOT_DOCUMENTS for row in plan.cases):
        words += ["--set", f"dataset_limit={PILOT_DOCUMENTS}"]
    return shlex.join(words)


def _program() -> list[str]:
    """How to start this very raybench, which need not be the one on the PATH."""
    script = os.path.join(os.path.dirname(sys.executable), "raybench")
    if not os.path.exists(script):
        return [sys.executable, "-m", "raybench"]
    found = shutil.which("raybench")
    return ["raybench" if found and os.path.samefile(found, script) else script]
