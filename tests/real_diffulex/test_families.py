"""Every family of the table against Diffulex's loop, on tiny checkpoints with the published models' traits."""

import itertools
import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import raybench
from raybench.engines.decoding.families import FAMILIES
from raybench.engines.diffulex import source
from tests.engines.torch_kit import Driver, equal_cases, outcomes, random_work
from tests.kit.make_tiny_models import MODEL_TYPES, VOCAB
from tests.kit.workbench import ROOT, cli, first_in_ci
from tests.real_diffulex.test_tree import LOOP, OF_THE_ENGINE, WORK, assert_shared, essence

pytestmark = pytest.mark.diffulex

EXACT = {"dtype": "float32", "vocabulary": VOCAB}
"""Without rounding, every answer must be equal. A small vocabulary only saves time."""
TWO_RANKS = {"tensor_parallel_size": 2}


def both_ways(settings, work):
    return {"settings": settings, "work": work, "then": [[(prompt, case | LOOP) for prompt, case in work]]}


def halves(result):
    rows = essence(result)
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def assert_both_ways_agree(result):
    tree, loop = halves(result)
    assert result["audit"]["fallback"] is None and result["looped"] == sum(row[1] for row in loop)
    assert tree == loop and len({str(row) for row in tree}) > 3


def test_each_model_that_diffulex_registers_is_in_the_table(installed):
    assert source.model_names() == FAMILIES.keys()


def test_each_family_gets_the_loops_answers_and_so_does_the_torch_backend(drive, published):
    jobs = []
    for seed, family in enumerate(MODEL_TYPES):
        for strategy in FAMILIES[family].strategies:
            work = random_work(seed, 10, [4 if strategy == "d2f" else 8])
            fixed = {name: work[0][1][name] for name in (*OF_THE_ENGINE, "block_size")}
            settings = published(family, **EXACT) | fixed | {"decoding_strategy": strategy}
            jobs.append(both_ways(settings, [(prompt, case | fixed) for prompt, case in work]))

    for job, result in zip(jobs, drive(*jobs), strict=True):
        assert_both_ways_agree(result)
        # transformers' layers are a second witness, also that Diffulex was given the checkpoint's rope_theta.
        if FAMILIES[job["settings"]["model_name"]].layers:
            theirs = outcomes(Driver(**job["settings"]).together(job["work"]))
            assert [tuple(row[:3]) for row in halves(result)[1]] == theirs, job["settings"]


def test_exact_length_ends_a_request_with_its_last_kept_token_in_the_loop_as_in_the_tree(drive, published):
    exact = {"block_size": 8, "max_tokens": 21, "exact_length": True, "ignore_eos": True}
    dream = published("dream", **EXACT) | exact | {"decoding_strategy": "multi_bd"}
    unstudied = published("fast_dllm_v2", **EXACT) | exact | {"decoding_strategy": "fast_dllm_v2"}
    work = [(prompt, {}) for prompt in ("Hi", "Sixteen letters.", "What is 2 + 2?", "One, two")]

    both, own = drive(both_ways(dream, work), {"settings": unstudied, "work": work})

    assert_both_ways_agree(both)
    assert all(answer["nfe"] == max(answer["accepted_at"]) for answer in both["answers"])
    assert {answer["output_tokens"] for answer in [*both["answers"], *own["answers"]]} == {21}
    assert all(answer["decode_tokens"] <= 21 for answer in own["answers"])


@pytest.mark.parametrize("family", first_in_ci(*reversed(MODEL_TYPES)))
def test_a_family_on_two_ranks_gets_the_loops_answers(drive, published, family):
    settings = published(family, **EXACT) | {"decoding_strategy": "multi_bd", "block_size": 8, "max_tokens": 40}

    one, two = drive(both_ways(settings, WORK[::3]), both_ways(settings | TWO_RANKS, WORK[::3]))

    assert_both_ways_agree(two)
    assert essence(two) == essence(one)


def test_llada2_compares_its_threshold_unrounded_and_forces_the_first_of_a_tie(drive, published):
    """In bfloat16, 0.999 rounds to 1, which no confidence exceeds, and equal confidences are common."""
    settings = published("llada2_mini", vocabulary=VOCAB) | {"decoding_strategy": "multi_bd", "max_nfe": 99}
    settings |= {"block_size": 16, "buffer_size": 1, "max_tokens": 64, "ignore_eos": True}
    work = [(prompt, {"accept_threshold": level}) for prompt in ("Hi", "2 + 2?", "x" * 20) for level in (0.999, 1.0)]
    sharpen(Path(settings["model_path"]))

    for result in drive(both_ways(settings, work), both_ways(settings | {"enable_vectorized_sampler": True}, work)):
        assert_both_ways_agree(result)
        tree, _ = halves(result)
        assert sum(row[1] for row in tree[::2]) < sum(row[1] for row in tree[1::2])


def sharpen(folder):
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] *= 3
    save_file(weights, folder / "model.safetensors")


def test_llada2s_samplers_draw_the_same_from_a_seed_in_any_batch(drive, published):
    settings = published("llada2", **EXACT) | {"decoding_strategy": "multi_bd", "block_size": 8, "max_tokens": 48}
    work = [("Hi", {"temperature": 1.0}), ("Hi", LOOP), ("Hi", {"temperature": 1.0})]
    variants = [{}, {"max_num_reqs": 1}, {"enable_vectorized_sampler": True}]

    plain, *others = drive(*({"settings": settings | variant, "work": work} for variant in variants))

    assert [essence(result) for result in others] == [essence(plain)] * 2
    assert len({str(row) for row in essence(plain)}) == 3


def test_a_rope_theta_that_transformers_5_saved_reaches_diffulex(drive, published):
    models = [published("dream", **EXACT), published("dream", **EXACT), published("dream", **EXACT, rope_theta=1e4)]
    path = Path(models[1]["model_path"], "config.json")
    config = json.loads(path.read_text())
    rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    path.write_text(json.dumps(config | {"rope_parameters": rope}))

    older, newer, default = drive(*({"settings": model | {"block_size": 8}, "work": WORK[:1]} for model in models))

    assert essence(older) == essence(newer) != essence(default)


def test_cases_that_the_planner_calls_equal_get_equal_answers_from_the_loop(drive, published):
    jobs, sizes = [], []
    for seed, family in enumerate(["dream", "sdar_moe", "llada2_mini", "stable_diffcoder", "fast_dllm_v2"]):
        settings = published(family, **EXACT) | {"decoding_strategy": "multi_bd", "block_size": 8} | LOOP
        groups = equal_cases(settings | {"backend": "diffulex"}, seed)
        jobs.append({"settings": settings | {"enforce_eager": True}, "work": list(itertools.chain(*groups))})
        sizes.append(list(map(len, groups)))

    for result, counts in zip(drive(*jobs), sizes, strict=True):
        rows = iter(essence(result))
        assert [len({str(row) for row in itertools.islice(rows, count)}) for count in counts] == [1] * len(counts)


def test_a_published_dream_in_bfloat16_passes_the_audit_with_its_logits_in_pieces(drive, published):
    settings = published("dream") | {"block_size": 32, "buffer_size": 1, "max_nfe": 2, "max_num_reqs": 1}
    work = [(f"Prompt {number}", {}) for number in range(24)]

    (result,) = drive({"settings": settings, "work": work})

    assert_shared(result)
    assert result["widest_forward"] == 24 * 32, "max_num_reqs is no limit on the tree's batches"


@pytest.mark.full
def test_plan_says_which_way_each_of_diffulexs_configs_goes_and_why(installed, in_process, tmp_path):
    ways = {}
    for path in sorted((installed / "diffulex_bench/configs").glob("*.yml")):
        (case,) = raybench.plan(
            raybench.load_sweep(path, {"dataset_name": "sums", "dataset_data_files": None}), tmp_path
        )
        ways[path.stem] = case["through"], case["through_because"]

    assert [way for way, _ in ways.values()].count("tree") == 9
    assert {name: reason.rpartition(" ")[2] for name, (way, reason) in ways.items() if way == "loop"} == {
        "diffusion_gemma_gsm8k": "diffusion_gemma",
        "fast_dllm_v2_gsm8k": "fast_dllm_v2",
        "llada2_mini_dmax_gsm8k": "dmax",
    }
    mixed = ["--set", "backend=diffulex", "--set", "grid.temperature=[0, 1]", "--out", tmp_path]
    done = cli("plan", ROOT / "sweeps/quickstart.yaml", *mixed)
    assert "12 cases through the tree" in done.stderr and "12 cases through the loop: the tree is greedy" in done.stderr
