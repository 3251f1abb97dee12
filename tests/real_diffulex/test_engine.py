"""Ranks, loading, lengths, seeds and timing on unmodified Diffulex."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import yaml
from safetensors.numpy import load_file, save_file

import raybench
from raybench.cluster.ray_pool import RayPool
from tests.kit.workbench import cli, wait_for

pytestmark = [pytest.mark.diffulex, pytest.mark.usefixtures("on_gpus")]

PAD, EOS, MASK = 97, 98, 99


def ranks():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if "spawn_main" in " ".join(process.cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found


@pytest.fixture
def shared_memory(monkeypatch):
    """Lists what this test's engines have in /dev/shm, which other programs use too."""
    prefixes, start = ["diffulex", f"sem.{os.environ['RAYBENCH_TEST_SEMAPHORES']}-"], RayPool.start
    before = set(os.listdir("/dev/shm"))

    def start_and_note(pool, spec, node_id):
        prefixes.append(spec.seat.name)
        return start(pool, spec, node_id)

    monkeypatch.setattr(RayPool, "start", start_and_note)
    return lambda: {name for name in os.listdir("/dev/shm") if name.startswith(tuple(prefixes))} - before


@pytest.mark.full
def test_tensor_and_data_parallel_engines_match_one_rank_and_leave_nothing(
    sweep_of, bench, assert_as_alone, shared_memory
):
    grid = {"tensor_parallel_size": [1, 2], "data_parallel_size": [1, 2], "accept_threshold": [0.4, 0.9]}
    sweep = sweep_of(grid=grid)  # through the tree, and through Diffulex's loop in each engine's audit

    results = raybench.run(sweep, bench.store)

    assert_as_alone(sweep, results)
    rows = results.cases().to_pylist()
    assert [len(row["devices"][0].split(",")) for row in rows[::2]] == [1, 2, 2, 4]
    assert len({row["tpf_mean"] for row in rows}) == 2
    wait_for(lambda: not ranks() and not shared_memory(), 20)


@pytest.mark.full
def test_commands_to_ranks_do_not_race(sweep_of, bench, caplog):
    bench.task(rows=[{"question": f"q{n}", "answer": "1"} for n in range(3000)], doc_to_text="{{question}}")
    sweep = sweep_of(tensor_parallel_size=2, max_tokens=4, max_num_reqs=1, backend_args={"share_forwards": False})

    results = raybench.run(sweep, bench.store)

    assert results.cases()["nfe"].to_pylist() == [3000]
    assert "an engine on" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("victim", ["rank", "actor"])
def test_a_dead_rank_is_noticed_at_once_and_its_work_runs_again(
    sweep_of, bench, assert_as_alone, shared_memory, caplog, victim
):
    grid = {"accept_threshold": {"start": 0.5, "stop": 0.95, "step": 0.05}}
    sweep = sweep_of(tensor_parallel_size=2, max_num_reqs=1, max_tokens=200, grid=grid, resources={"engines": 1})
    killed_at, in_use = [], set()

    def kill_a_rank():
        wait_for(bench.stored_samples, 200)
        in_use.update(shared_memory())
        (ranks()[0] if victim == "rank" else ranks()[0].parent()).kill()
        killed_at.append(time.time())

    threading.Thread(target=kill_a_rank).start()
    results = raybench.run(sweep, bench.store)

    (noticed,) = [record for record in caplog.records if "an engine on" in record.message]
    assert noticed.created - killed_at[0] < 30 < sweep.resources.hang_timeout_s
    assert {name.partition("-")[0] for name in in_use} == {"raybench", "sem.mp"}
    assert_as_alone(sweep, results)
    wait_for(lambda: not ranks() and not shared_memory(), 20)


@pytest.mark.full
def test_weights_and_adapters_that_do_not_load_fail_their_case(sweep_of, bench, models, assert_as_alone):
    def adapter(name, module, width=64):
        folder = bench.folder / name
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}))
        a, b = np.random.RandomState(0).randn(2, 2, width).astype(np.float32)
        prefix = f"base_model.model.model.layers.0.{module}"
        tensors = {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b.T.copy()}
        save_file(tensors, folder / "adapter_model.safetensors")
        return {"use_lora": True, "lora_path": str(folder)}

    shutil.copytree(models / "dream", bench.folder / "holed")
    weights = load_file(models / "dream/model.safetensors")
    del weights["model.layers.1.self_attn.k_proj.weight"]
    save_file(weights, bench.folder / "holed/model.safetensors")
    good = [{}, adapter("good", "self_attn.o_proj")]
    bad = [
        adapter("misnamed", "attention.o_proj"),
        adapter("misshapen", "self_attn.o_proj", width=48),
        {"model_path": str(bench.folder / "holed")},
    ]

    errors = raybench.run(sweep_of(include=good + bad), bench.store).cases()["error"].to_pylist()

    assert errors[:2] == [None, None]
    assert "0 of the 1 layers" in errors[2] and "Failed to load LoRA weights" in errors[3]
    assert "the checkpoint gave no values for 1 weights, such as model.layers.1.self_attn" in errors[4]
    plain, adapted = assert_as_alone(sweep_of(include=good), raybench.run(sweep_of(include=good), bench.store)).values()
    assert plain != adapted


def test_masks_are_not_output_and_exact_length_evens_out_the_window(sweep_of, bench):
    grid = {"exact_length": [False, True], "buffer_size": [1, 4]}
    sweep = sweep_of(grid=grid, ignore_eos=True, max_tokens=45, enforce_eager=True)

    results = raybench.run(sweep, bench.store)

    narrow, wide, *exact = results.cases().to_pylist()
    assert wide["output_tokens"] < narrow["output_tokens"] < 5 * 45
    assert [case["output_tokens"] for case in exact] == [5 * 45] * 2
    assert results.cases()["truncated"].to_pylist() == [1.0] * 4
    samples = results.samples().to_pylist()
    assert any(MASK in sample["output_ids"] for sample in samples)
    for sample in samples:
        assert sample["output_tokens"] == len(sample["output_ids"]) - sample["output_ids"].count(MASK)
        assert "<|mask|>" not in sample["raw_text"]


def test_prompts_that_diffulex_chokes_on_cost_only_their_own_sample(sweep_of, bench):
    lengths = [5, 128, 0, 120, 104]
    bench.task(rows=[{"question": "y" * n, "answer": "1"} for n in lengths], doc_to_text="{{question}}")

    results = raybench.run(sweep_of(max_model_len=128, max_num_batched_tokens=128), bench.store)

    errors = [error and error[:30] for error in results.samples()["error"].to_pylist()]
    assert errors == [
        None,
        "prompt too long: 128 tokens le",
        "the prompt has no tokens",
        "prompt too long: with its wind",
        None,
    ]
    assert results.runs()[-1]["engine_starts"] <= 2


@pytest.mark.full
def test_a_seed_repeats_sampled_answers_in_any_batch(sweep_of, bench):
    def run(store, **settings):
        results = raybench.run(sweep_of(temperature=1.0, grid={"seed": [1, 2]}, **settings), bench.folder / store)
        return results.samples()["output_ids"].to_pylist()

    together = run("together", resources={"engines": 1})

    assert together == run("apart", max_num_reqs=1)
    assert together[:5] != together[5:]


def test_a_timed_case_starts_with_an_empty_cache_and_reports_its_spread(sweep_of, bench, assert_as_alone):
    sweep = sweep_of(timing=True, page_size=8, grid={"accept_threshold": [0.4, 0.9]}, resources={"engines": 1})

    results = raybench.run(sweep, bench.store)

    assert_as_alone(sweep, results)  # a warm cache would change the prompts that are whole blocks
    for case in results.cases().to_pylist():
        assert case["output_tokens_per_s_min"] <= case["output_tokens_per_s"] <= case["output_tokens_per_s_max"]
        assert 0 < case["ttft_p50_s"] < case["latency_p99_s"]


@pytest.mark.full
def test_another_tokenizer_is_used(sweep_of, bench, models):
    shutil.copytree(models / "dream", bench.folder / "tokenizer")
    path = bench.folder / "tokenizer/tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["H"], vocabulary["x"] = vocabulary["x"], vocabulary["H"]
    path.write_text(json.dumps(content))
    bench.task(rows=[{"question": text, "answer": "1"} for text in ("Hi", "xi")], doc_to_text="{{question}}")

    results = raybench.run(sweep_of(grid={"tokenizer_path": [None, str(path.parent)]}), bench.store)

    ids = results.samples()["output_ids"].to_pylist()
    assert ids[:2] == ids[:1:-1] and ids[0] != ids[1]


def test_a_stock_config_gives_diffulex_benchs_numbers(installed, models, bench):
    """The task is diffulex_bench's own, on questions of which some have the tiny model's reply as their answer."""
    rows = [{"question": f"What is {n} times {n}?", "ground_truth_answer": "1"} for n in range(24)]
    shutil.copytree(models / "sdar", bench.folder / "brief")
    weights = load_file(models / "sdar/model.safetensors")
    weights["lm_head.weight"][EOS] = 1.05 * weights["lm_head.weight"][PAD]  # it ends where it would have padded
    save_file(weights, bench.folder / "brief/model.safetensors")
    data = bench.folder / "questions.json"
    data.write_text(json.dumps(rows))
    config = {
        "engine": {
            "model_path": str(bench.folder / "brief"),
            "model_name": "sdar",
            "decoding_strategy": "multi_bd",
            "block_size": 4,
            "buffer_size": 2,
            "max_model_len": 400,
            "enable_prefix_caching": False,
            "master_port": 29571,
            "decoding_thresholds": {
                "add_block_threshold": 0.1,
                "semi_complete_threshold": 0.9,
                "accept_threshold": 0.9,
            },
        },
        "eval": {"dataset_name": "gsm8k_diffulex", "dataset_data_files": str(data), "max_tokens": 16},
    }
    config["eval"] |= {"output_dir": str(bench.folder / "theirs"), "use_run_subdirectory": False}
    path = bench.folder / "config.yml"
    path.write_text(yaml.safe_dump(config))

    def ours():
        done = cli("run", path, "--out", bench.store, "--set", "prefer_task_settings=true", cwd=bench.folder)
        assert done.returncode == 0, done.stderr
        return raybench.open_results(bench.store)

    # diffulex_bench counts and shows the masks that a length stop leaves, so only answers that end by themselves do.
    ended = [sample for sample in ours().samples().to_pylist() if sample["finish_reason"] == "eos_token_generated"]
    assert len(ended) >= 4
    for sample in ended[::2]:
        rows[sample["doc_id"]]["ground_truth_answer"] = sample["text"].strip()
    data.write_text(json.dumps([rows[sample["doc_id"]] for sample in ended]))
    results = ours()
    command = [sys.executable, "-m", "diffulex_bench.main", "--config", path]
    for_float32 = os.environ | {"DIFFULEX_REFERENCE_RMSNORM": "1"}
    done = subprocess.run(command, cwd=installed, env=for_float32, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    def theirs(pattern):
        return json.loads(next((bench.folder / "theirs").rglob(pattern)).read_text())

    (case,) = results.cases().to_pylist()
    stats, scores = theirs("diffulex_stats.json"), theirs("results*.json")["results"]["gsm8k_diffulex"]
    assert results.samples()["text"].to_pylist() == theirs("0x1_truncated_responses.json")
    assert (case["score"], case["score_stderr"]) == (scores["exact_match,none"], scores["exact_match_stderr,none"])
    assert 0 < case["score"] < 1
    assert (case["output_tokens"], case["nfe"]) == (stats["total_tokens"], stats["total_nfe"])
    assert (case["tpf"], case["tpf_mean"]) == (stats["aggregate_tpf"], pytest.approx(stats["tpf"], rel=1e-12))


def test_diffulex_benchs_tasks_plan_by_name_from_any_folder(installed, bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    names = ["gsm8k_diffulex", "math500_diffulex_n32", "humaneval_sdar"]

    plan = raybench.plan({"backend": "simulated", "dataset_name": names, "max_tokens": 256})

    assert [row["n_docs"] for row in plan] == [1319, 500, 164]
    assert any("max_tokens=256 runs in place of the task's own 8192" in notice for notice in plan.notices)
    assert not any(name.startswith("diffulex") for name in sys.modules)
    with pytest.raises(raybench.ConfigError, match="humaneval_sdar runs code that the model wrote"):
        raybench.run({"backend": "simulated", "dataset_name": names}, bench.store)


@pytest.mark.full
def test_tool_selection_sweeps_over_capacity(sweep_of, bench, assert_as_alone):
    grid = {"task_args.tool_capacity": [3, 6], "accept_threshold": [0.4, 0.9]}
    sweep = sweep_of(dataset_name="tool_selection", dataset_limit=3, max_model_len=1024, grid=grid)

    results = raybench.run(sweep, bench.store)

    assert_as_alone(sweep, results)
    few, _, many, _ = results.cases().to_pylist()
    assert few["input_tokens"] < many["input_tokens"] and 0 <= many["unreadable,none"] <= 1
