"""Unmodified Diffulex on the CPU harness: a grid beside a shell loop, and one long case beside bare `generate`."""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import raybench
from benchmarks.common import RAYBENCH, ROOT, WORKERS, apart, folder_from, scratch, timed, write_sweep
from benchmarks.turns import Side, alternate, mark
from raybench.config import BenchmarkConfig
from tests.kit import make_tiny_models

GRID = {
    "add_block_threshold": [0.1, 0.3, 0.5, 0.7, 0.9],
    "semi_complete_threshold": [0.85, 0.9, 0.95],
    "accept_threshold": [0.85, 0.9, 0.95],
    "buffer_size": [1, 2, 4],
}
LOOP_SAMPLE = 8
LONG_CASE_DOCUMENTS = 600
LONG_CASE_ROUNDS = 2


def _settings(models: Path, documents: int) -> dict[str, Any]:
    return {
        "model_path": str(models / "sdar"),
        "model_name": "sdar",
        "decoding_strategy": "multi_bd",
        "block_size": 4,
        "max_model_len": 1024,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "dataset_name": "gsm8k_diffulex",
        "dataset_limit": documents,
    }


def _grid(folder: Path, checkout: Path, environment: dict[str, str]) -> dict[str, Any]:
    settings = _settings(folder, 4)
    sweep = write_sweep(folder, settings | {"grid": GRID, "resources": {"engines": WORKERS}})
    ours = timed([*RAYBENCH, "run", sweep, "--out", folder / "store"], env=environment).seconds
    cases = raybench.open_results(folder / "store").cases().to_pylist()

    def one(number: int) -> bool:
        case, out = cases[number * len(cases) // LOOP_SAMPLE], folder / f"loop-{number}"
        own = {"master_port": 29600 + number, "output_dir": str(out), "use_run_subdirectory": False}
        BenchmarkConfig.from_dict(settings | own | {name: case[name] for name in GRID}).save_yaml(f"{out}.yml")
        timed([sys.executable, "-m", "diffulex_bench.main", "--config", f"{out}.yml"], cwd=checkout, env=environment)
        return json.loads(next(out.rglob("diffulex_stats.json")).read_text())["total_nfe"] == case["nfe"]

    start = time.perf_counter()
    with ThreadPoolExecutor(WORKERS) as pool:
        agree = list(pool.map(one, range(LOOP_SAMPLE)))
    loop = (time.perf_counter() - start) * len(cases) / LOOP_SAMPLE
    return {
        "raybench_s": round(ours, 1),
        "shell_loop_s_scaled_from_a_sample": round(loop),
        "sampled_cases": LOOP_SAMPLE,
        "sampled_cases_with_our_nfe": sum(agree),
        "speedup": round(loop / ours, 1),
    }


def through_raybench(settings: dict[str, Any], store: str) -> None:
    from raybench.planner.planner import Planner
    from raybench.runner.session import RunOptions, Session

    with Session(raybench.load_sweep(settings | {"resources": {"engines": 1}}), store, RunOptions()) as session:
        cases = session.plan(Planner.add_grid)
        session.enter(cases)
        session.request((case, None) for case in cases)
        session.wait(until=lambda: session.fleet.usage.engine_starts > 0)
        mark("loaded")
        session.wait(until=lambda: not session.fleet.scheduler.busy)
        session.store.flush()
        mark("stored")
        session.wait()
        session.publish()
        mark("end")


def bare_generate(settings: dict[str, Any], prompts_file: str, tokens_file: str) -> None:
    from diffulex import Diffulex

    config = BenchmarkConfig.from_dict(settings)
    engine = Diffulex(config.model_path, **config.get_diffulex_kwargs(), master_port=29599)
    logging.disable(logging.INFO)
    prompts = json.loads(Path(prompts_file).read_text())
    mark("loaded")
    made = engine.generate(prompts, config.get_sampling_params(), progress_log_interval=0)
    mark("end")
    Path(tokens_file).write_text(json.dumps([each.token_ids for each in made.trajectories]))


def _long_case(folder: Path, environment: dict[str, str], task: dict[str, Any]) -> list[dict[str, Any]]:
    settings, rounds = _settings(folder, LONG_CASE_DOCUMENTS) | {"max_tokens": 64} | task, []
    prompts, tokens = folder / "prompts.json", folder / "tokens.json"
    apart(write_prompts, settings, prompts, env=environment)
    for number in range(LONG_CASE_ROUNDS):
        store = folder / f"{task['dataset_name']}-{number}"
        bare = Side(bare_generate, settings, prompts, tokens, env=environment)
        ours = Side(through_raybench, settings, store, env=environment)
        alternate(ours, bare)
        stored = raybench.open_results(store).samples()["output_ids"].to_pylist()
        rounds.append(
            {
                "generate_s": round(bare.marks["end"], 1),
                "speed_ratio": round(bare.marks["end"] / ours.marks["stored"], 3),
                "with_scoring": round(bare.marks["end"] / ours.marks["end"], 3),
                "same_tokens": stored == json.loads(tokens.read_text()),
            }
        )
    return rounds


def write_prompts(settings: dict[str, Any], file: str) -> None:
    from raybench.planner.planner import Planner
    from raybench.tasks.pool import TaskPool

    with TaskPool(1) as pool:
        planner = Planner(raybench.load_sweep(settings), pool)
        documents = planner.documents(planner.add_grid()[0]).documents
    Path(file).write_text(json.dumps([document.prompts[0].text for document in documents]))


def run() -> dict[str, Any]:
    checkout = folder_from("DIFFULEX_CHECKOUT")
    questions = str(folder_from("RAYBENCH_TEST_DATA") / "gsm8k/test.jsonl")
    # lm-eval scores with a pattern. diffulex_bench's SymPy scorer works over half as long as the tiny model does.
    tasks = [
        {"dataset_name": "gsm8k", "dataset_data_files": questions, "num_fewshot": 0},
        {"dataset_name": "gsm8k_diffulex"},
    ]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/kit/cpu_harness"), str(checkout), str(ROOT)]),
        "DIFFULEX_SAVE_TRACE": "0",  # spares the baselines a record of every step
        "DIFFULEX_CPU_MEMORY_MB": "64",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "OMP_NUM_THREADS": "1",
    }
    with scratch() as folder:
        make_tiny_models.main(folder)
        figures = {"grid_of_135": _grid(folder, checkout, environment)}
        for task in tasks:
            figures[f"one_long_case_of_{task['dataset_name']}"] = _long_case(folder, environment, task)
        return figures
