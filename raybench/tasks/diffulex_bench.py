"""diffulex_bench's own lm-eval tasks, used without importing its engine."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType

from raybench.config.diffulex_source import INSTALL_GUIDE, package_folder
from raybench.tasks.protocol import TaskMissing

# Lets a plan tell a task that needs Diffulex installed from a misspelt one.
_NAMES = {
    "gsm8k": "diffulex diffulex_dmax_chat diffusion_gemma lightning_json_sdar_lightning llada2 sdar",
    "math500": "diffulex diffulex_4shot diffulex_dmax_chat diffulex_n32 llada2 sdar",
    "humaneval": "diffulex diffulex_dmax_chat dinfer_dmax_chat dmax_reference_chat llada2 plus_llada2 plus_sdar sdar",
    "mbpp": "diffulex diffulex_dmax_chat dmax_reference_chat plus_llada2 plus_sanitized_llada2 plus_sanitized_sdar "
    "plus_sdar sanitized_dinfer_dmax_chat sanitized_llada2 sanitized_sdar sdar",
    "prime_intellect": "stdio_diffulex",
}
KNOWN_TASKS = frozenset(f"{data}_{form}" for data, forms in _NAMES.items() for form in forms.split())


def expose() -> Path | None:
    """The package's folder, if it is installed. Its task modules become importable, and its `__init__` never runs."""
    if "diffulex_bench" not in sys.modules:
        folder = package_folder("diffulex_bench")
        if folder is None:
            return None
        stand_in = ModuleType("diffulex_bench")
        stand_in.__path__ = [str(folder)]
        sys.modules["diffulex_bench"] = stand_in
    return Path(sys.modules["diffulex_bench"].__path__[0])


def not_installed(name: str) -> TaskMissing:
    return TaskMissing(f"the task {name} comes with Diffulex, which is not installed. Install it: {INSTALL_GUIDE}")


def is_math_task(name: str) -> bool:
    return name in KNOWN_TASKS and name.startswith(("gsm8k", "math500"))


def missing_dependencies(name: str) -> Iterator[str]:
    """The math scorers swallow import errors, and then mark right answers wrong."""
    if not is_math_task(name):
        return
    try:
        antlr = metadata.version("antlr4-python3-runtime")
    except metadata.PackageNotFoundError:
        antlr = ""
    if not antlr.startswith("4.11"):
        yield (
            f"{name}: its scorer cannot read LaTeX, so answers such as \\frac{{36}}{{2}} for 18 will score 0. "
            "Run `pip install antlr4-python3-runtime==4.11.1`, then `raybench rescore`."
        )
    if name in ("math500_llada2", "math500_diffulex_dmax_chat") and not importlib.util.find_spec("math_verify"):
        yield f"{name}: its scorer is less lenient without math-verify. Install it, then run `raybench rescore`."


def warm_up(name: str) -> None:
    """The math scorer counts a call of over a second as wrong, and its first call takes about that long."""
    if is_math_task(name):
        with contextlib.suppress(Exception):
            from sympy import simplify
            from sympy.parsing.latex import parse_latex

            simplify(parse_latex(r"\frac{36}{2} + \sqrt{x}") - parse_latex("18"))
