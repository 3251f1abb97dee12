"""48 threshold cases on DistilBERT: raybench, Ray Tune with a warm model, and one process per case.

Every side uses the same batched engine, two workers of one thread each, and must give the same samples.
"""

import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import RAYBENCH, WORKERS, apart, scratch, timed, write_sweep
from raybench.config.settings import Settings
from raybench.engines import Engine, Request, Seat
from raybench.engines.registry import backend_type
from raybench.tasks.infill import Infill
from raybench.tasks.protocol import Reply

DOCUMENTS = 64
COMMON = {"backend": "torch", "model_path": "distilbert/distilbert-base-uncased", "dataset_name": "infill"}
GRID = {
    "accept_threshold": [0.05, 0.15, 0.3, 0.5, 0.7, 0.9],
    "block_size": [8, 16],
    "buffer_size": [1, 2],
    "add_block_threshold": [0.1, 0.5],
}
POINTS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
_warm: list[Engine] = []


def one_case(common: dict[str, Any], point: dict[str, Any], folder: str) -> float:
    """What a user's own script does for one case. The model stays loaded for the next in this process."""
    settings = Settings(common | point | {"backend_args.share_forwards": False})
    if not _warm:
        _warm.append(backend_type("torch")().start(settings, Seat()))
    task = Infill(settings)
    documents = task.load(settings["dataset_limit"]).documents
    for document in documents:
        _warm[0].submit(Request(document.doc_id, document.prompts[0], settings))
    answers = []
    while len(answers) < len(documents):
        answers += _warm[0].step()
    answers.sort(key=lambda answer: answer.request_id)
    Path(folder, f"{POINTS.index(point):02}.json").write_text(json.dumps([[a.output_ids, a.nfe] for a in answers]))
    scores = [task.grade(a.request_id, [Reply(a.text, a.output_ids, a.target_ids)]).score for a in answers]
    return sum(scores) / len(scores)


def with_tune(common: dict[str, Any], folder: str) -> None:
    from raybench.cluster import connection

    with connection.embedded(WORKERS, {}):
        from ray import tune

        space = {name: tune.grid_search(values) for name, values in GRID.items()}
        trials = tune.Tuner(
            lambda point: {"score": one_case(common, point, folder)},
            param_space=space,
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=f"{folder}/tune", verbose=0),
        ).fit()
        assert not trials.num_errors


def _differing(folder: Path, ours: list[list[Any]]) -> int:
    theirs = [sample for path in sorted(folder.glob("*.json")) for sample in json.loads(path.read_text())]
    return sum(a != b for a, b in zip(ours, theirs, strict=True))


def run(documents: int = DOCUMENTS) -> dict[str, Any]:
    import raybench

    common = COMMON | {"dataset_limit": documents}
    backend_type("torch")().identify(Settings(common), download=True)  # no side pays for the download
    with scratch() as folder, scratch() as tuned, scratch() as looped:
        sweep = write_sweep(folder, common | {"grid": GRID, "resources": {"engines": WORKERS, "device": "cpu"}})
        ours = timed([*RAYBENCH, "run", sweep, "--out", folder / "store"]).seconds
        results = raybench.open_results(folder / "store")
        samples = [list(row.values()) for row in results.samples(columns=["output_ids", "nfe"]).to_pylist()]

        tune = apart(with_tune, common, tuned)[1].seconds

        start, one_thread = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
        with ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(lambda point: apart(one_case, common, point, looped, env=one_thread), POINTS))
        loop = time.perf_counter() - start

        return {
            "samples": len(samples),
            "forwards_of_all_cases": sum(results.cases()["nfe"].to_pylist()),
            "forwards_run": results.runs()[0]["forwards_run"],
            "raybench_s": round(ours, 1),
            "tune_s": round(tune, 1),
            "process_per_case_s": round(loop, 1),
            "speedup_over_tune": round(tune / ours, 2),
            "speedup_over_process_per_case": round(loop / ours, 2),
            "samples_that_differ": {"tune": _differing(tuned, samples), "processes": _differing(looped, samples)},
        }
