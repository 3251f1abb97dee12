"""python -m benchmarks [NAME ...]: run benchmarks in turn, and print one JSON object."""

import json
import os
import platform
import sys

from benchmarks.common import ROOT, apart, outcome_of
from raybench.errors import suggest

NAMES = sorted(
    path.stem
    for path in (ROOT / "benchmarks").iterdir()
    if not path.name.startswith(("_", ".")) and path.stem != "common"
)


def main(names: list[str]) -> None:
    for name in set(names) - set(NAMES):
        sys.exit(f"unknown benchmark {name!r}. {suggest(name, NAMES)}")
    results = {"machine": {"cores": os.cpu_count(), "python": platform.python_version()}}
    for name in names or NAMES:
        # A child's peak memory starts at its parent's, so what one benchmark imports must not stay for the next.
        results[name] = apart(outcome_of, name)[0]
        print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
