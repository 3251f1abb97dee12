"""Each command's peak memory with answers of 4,000 tokens, at 1,000 samples and at ten times as many."""

import json
import os
import random
from pathlib import Path
from typing import Any

from benchmarks.common import RAYBENCH, scratch, timed, write_sweep
from raybench.config.settings import Settings
from raybench.engines import Answer, Backend, Engine, Identity, Request, Seat

TOKENS = 4000
SHAPES = {"1000": (10, 100), "10000_by_cases": (100, 100), "10000_by_documents": (10, 1000)}
"""Cases and documents."""


class WordyBackend(Backend):
    """Every answer is different, and takes no time. Cases come document by document, the order hardest to read."""

    name = "wordy"
    loads_weights = False

    def identify(self, settings: Settings, *, download: bool) -> Identity:
        return Identity("wordy-1", "none")

    def shared_documents(self, settings: Settings) -> int:
        return 1

    def start(self, settings: Settings, seat: Seat) -> Engine:
        return _WordyEngine()


class _WordyEngine(Engine):
    def __init__(self) -> None:
        self._waiting: list[Request] = []

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> list[Answer]:
        request = self._waiting.pop(0)
        ids = random.Random(request.seed).choices(range(30_000), k=TOKENS)
        text = " ".join(map("{:x}".format, ids))
        return [Answer(request_id=request.id, text=text, output_ids=ids, output_tokens=TOKENS, nfe=ids[0] + 1)]

    def close(self) -> None:
        self._waiting.clear()


def _prepare(folder: Path, cases: int, documents: int) -> Path:
    (folder / "site/wordy-1.dist-info").mkdir(parents=True)
    (folder / "site/wordy-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: wordy\nVersion: 1\n")
    (folder / "site/wordy-1.dist-info/entry_points.txt").write_text(
        f"[raybench.backends]\nwordy = {__name__}:WordyBackend\n"
    )
    (folder / "tasks").mkdir()
    (folder / "questions.jsonl").write_text("".join(f'{{"q": "Why {n}?", "a": "1"}}\n' for n in range(documents)))
    task = {
        "task": "essays",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "tasks/essays.yaml").write_text(json.dumps(task))
    settings = {
        "backend": "wordy",
        "model_path": "wordy",
        "dataset_name": "essays",
        "include_path": "tasks",
        "temperature": 1,
    }
    return write_sweep(folder, settings | {"resources": {"engines": 1}, "grid": {"seed": list(range(cases))}})


def _peaks(cases: int, documents: int) -> dict[str, float]:
    with scratch() as folder:
        store = folder / "store"
        run = ["run", _prepare(folder, cases, documents), "--out", store]
        commands = {
            "run": run,
            "resume": run,
            "show": ["show", store],
            "show_5_samples": ["show", store, "--samples", "--limit", 5],
            "best": ["best", store, "--within", 1],
            "export_csv": ["export", store, "--out", folder / "csv"],
            "export_lm_eval": ["export", store, "--out", folder / "lm-eval", "--format", "lm-eval"],
        }
        path = os.pathsep.join([str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
        peaks = {}
        for name, command in commands.items():
            arguments = [RAYBENCH[0], "-c", _WITH_ITS_PEAK, *command]
            peaks[name] = float(timed(arguments, env=os.environ | {"PYTHONPATH": path}).output.split()[-1])
    return peaks


# The peak of the command's own process. A scorer's, which is higher and constant, would hide it.
_WITH_ITS_PEAK = """
import atexit, resource
from raybench.cli import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
main()
"""


def run() -> dict[str, Any]:
    peaks = {shape: _peaks(*size) for shape, size in SHAPES.items()}
    return {
        name: {f"{shape}_mib": round(own[name]) for shape, own in peaks.items()}
        | {"worst_ratio": round(max(own[name] for own in peaks.values()) / small, 2)}
        for name, small in peaks["1000"].items()
    }
