"""The tree of blocks on unmodified Diffulex, beside Diffulex's own loop."""

import itertools
import json
import os
import random
import shutil
from collections import defaultdict

import pytest

from raybench.engines import weights
from raybench.tasks.sums import problem
from tests.engines.torch_kit import FAMILIES, TRACES, Driver, outcomes, random_work, spell
from tests.kit.workbench import first_in_ci

pytestmark = pytest.mark.diffulex

LOOP = {"backend_args.share_forwards": False}
SUMS = {"model_name": "llada", "decoding_strategy": "multi_bd", "mask_token_id": 2, "max_tokens": 224, "num_pages": 999}
OF_THE_ENGINE = ("max_model_len", "auto_max_nfe_warmup_steps", "auto_max_nfe_tpf_floor")
CASES = int(os.environ.get("RAYBENCH_FUZZ_CASES", "16"))
GRID = [
    {"accept_threshold": accept, "buffer_size": buffer, "add_block_threshold": add}
    for accept, buffer, add in itertools.product((0.4, 0.9), (1, 3), (0.1, 0.6))
]
WORK = [(prompt, case) for prompt in ("Hi", "Sixteen letters.", "Count from one to ten, and back.") for case in GRID]


def essence(result):
    names = ("output_ids", "nfe", "finish_reason", "text", "decode_tokens", "decode_nfe", "accepted_at", "error")
    return [[answer[name] for name in names] for answer in result["answers"]]


def assert_shared(result):
    assert (result["looped"], result["audit"]["fallback"]) == (0, None)


@pytest.fixture
def dream(models):
    return {"model_path": str(models / "dream"), "block_size": 8, "max_model_len": 256, "max_tokens": 64, "max_nfe": 99}


def test_the_tree_gives_all_the_recorded_traces(drive, models):
    engines = defaultdict(list)
    for trace in TRACES:
        fixed = {
            name: value for name, value in trace["engine"].items() if "thresh" not in name and "buffer" not in name
        }
        engines[json.dumps(fixed | {"model_path": str(models / trace["model"])}, sort_keys=True)].append(trace)

    results = drive(
        *(
            {"settings": json.loads(key), "work": [(spell(t["prompt_ids"]), t["engine"] | t["sampling"]) for t in own]}
            for key, own in engines.items()
        )
    )

    for result, traces in zip(results, engines.values(), strict=True):
        assert_shared(result)
        assert [row[:3] for row in essence(result)] == [[t["output_ids"], t["nfe"], t["finish_reason"]] for t in traces]


@pytest.mark.full
def test_random_cases_get_the_loops_answers_and_count_its_rows(drive, models):
    kinds = [(f, s) for f in FAMILIES for s in ("d2f", "multi_bd") if (f, s) != ("fast_dllm_v2", "d2f")]
    jobs = []
    for seed, ((family, strategy), block) in enumerate(itertools.product(kinds, (4, 16))):
        work = random_work(seed, CASES, [block])
        fixed = {name: work[0][1][name] for name in (*OF_THE_ENGINE, "block_size")}
        settings = fixed | {"model_path": str(models / family), "model_name": family, "decoding_strategy": strategy}
        work = [(prompt, case | fixed) for prompt, case in work]
        jobs += [{"settings": settings, "work": work}, {"settings": settings | LOOP, "work": work}]

    results = drive(*jobs)

    for tree, loop in zip(results[::2], results[1::2], strict=True):
        assert_shared(tree)
        assert essence(tree) == essence(loop)
        for ours, theirs in zip(tree["answers"], loop["answers"], strict=True):
            assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=1e-4)
        assert tree["rows_asked"] == loop["rows_asked"] == loop["rows_run"] == loop["rows_of_the_model"]
    assert len({row[2] for result in results for row in essence(result)}) == 5


@pytest.mark.parametrize("dtype", first_in_ci("bfloat16", "float32"))
def test_the_trained_model_gets_the_loops_answers_in_its_dtype(drive, tmp_path, dtype):
    folder = shutil.copytree(weights.locate("raybench/sums"), tmp_path / "sums")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}))
    luck = random.Random(5)
    prompts = [f"Question: {problem(luck)['question']}\nAnswer:" for _ in range(4)]
    # In bfloat16, 0.85 rounds up and 0.999 is 1.
    cases = [{"accept_threshold": a, "buffer_size": size} for a in (0.5, 0.85, 0.999) for size in (1, 2)]
    settings = SUMS | {"model_path": str(folder), "block_size": 8, "max_nfe": 999}
    work = list(itertools.product(prompts, cases))

    tree, loop = drive({"settings": settings, "work": work}, {"settings": settings | LOOP, "work": work})

    assert_shared(tree)
    assert essence(tree) == essence(loop)
    assert tree["rows_run"] < tree["rows_asked"] / 1.5
    assert all("####" in answer["text"] for answer in tree["answers"][4::6])


def test_a_small_cache_computes_blocks_again_and_changes_no_answer(drive, dream):
    sizes = [{}, {"num_pages": 13, "page_size": 8}, {"num_pages": 4, "page_size": 32}, {"num_pages": 3, "page_size": 8}]

    ample, *small, tiny = drive(*({"settings": dream | size, "work": WORK} for size in sizes))

    for result in small:
        assert_shared(result)
        assert essence(result) == essence(ample)
        assert result["rows_run"] > ample["rows_run"]
    for ours, expected in zip(essence(tiny), essence(ample), strict=True):
        assert ours == expected or "Raise gpu_memory_utilization or num_pages" in ours[-1]
    assert tiny["answers"][-1]["error"]


def test_the_loop_and_the_tree_take_turns_on_one_cache(drive, dream):
    others = [("Hi", {"temperature": 1.0}), ("Hi <|mask|>", {}), ("Hi", LOOP)]
    work = [*WORK[:12], *others, *WORK[12:]]

    mixed, loop = drive({"settings": dream, "work": work}, {"settings": dream | LOOP, "work": work})

    assert essence(mixed) == essence(loop)
    assert mixed["looped"] == sum(answer["nfe"] for answer in mixed["answers"][12:15])


def test_the_audit_costs_three_requests_and_catches_a_broken_executor(drive, dream):
    faults = [[], ["ignores_the_cache"], ["raises"], ["raises", 60]]
    work = [(f"{prompt} {number}", case) for number, (prompt, case) in enumerate(WORK)]
    small = dream | {"max_model_len": 128, "max_num_batched_tokens": 128}

    loop, sound, *broken = drive(
        {"settings": dream | LOOP, "work": work}, *({"settings": small, "work": work, "fault": f} for f in faults)
    )

    assert loop["audit"] is None
    assert sound["audit"] == {"requests": 3, "rounding": 0, "fallback": None}
    assert 0 < sound["rows_of_the_model"] - sound["rows_run"] < sound["rows_asked"] * 2 * 3 / len(work) * 1.5
    for result, words in zip(broken, ("disagree: at forward", "no such kernel", "no such kernel"), strict=True):
        assert words in result["audit"]["fallback"]
        assert essence(result) == essence(loop)
    assert broken[2]["audit"]["requests"] == 3 and 0 < broken[2]["looped"] < loop["looped"]


def test_a_difference_within_rounding_is_counted_and_the_tree_goes_on(drive, dream):
    (loop,) = drive({"settings": dream | LOOP, "work": [("Hi", {"accept_threshold": 0.0, "max_nfe": 1})]})
    least = min(confidence for confidence in loop["answers"][0]["confidence"] if confidence is not None)
    on_the_edge = [("Hi", {"accept_threshold": least - 2e-5})]

    (nudged,) = drive({"settings": dream, "work": on_the_edge, "fault": ["rounds_down"]})

    assert nudged["audit"] == {"requests": 1, "rounding": 1, "fallback": None}
    assert nudged["looped"] == 0


def test_an_audit_that_compared_nothing_lets_nothing_into_the_tree(drive, dream):
    """The first requests do not fit, or end before any token is scored. Only a later one shows the fault."""
    small = dream | {"num_pages": 12, "page_size": 8, "max_tokens": 32, "buffer_size": 1}
    blind = [("x" * 100, {}), ("y" * 100, {}), ("Sixteen letters.", {"max_nfe": 1})]
    telling = [("Count from one to ten.", {})]

    loop, nothing, later, among = drive(
        {"settings": small | LOOP, "work": blind + telling},
        {"settings": small, "work": blind},
        {"settings": small, "work": blind, "then": [telling], "fault": ["ignores_the_cache"]},
        {"settings": small, "work": blind * 4 + telling, "fault": ["ignores_the_cache"]},
    )

    assert nothing["audit"] is None and essence(nothing) == essence(loop)[:3]
    for result in (later, among):
        assert "disagree" in result["audit"]["fallback"] and essence(result)[-4:] == essence(loop)


def test_a_batch_that_runs_out_of_memory_is_cut_and_sharing_goes_on(drive, dream):
    job = {"settings": dream, "work": [*WORK, ("Hi", {"accept_rule": "margin", "rule_args.tau": 0.3})]}

    ample, scarce, hopeless = drive(
        job, job | {"fault": ["has_memory_for", 40]}, job | {"fault": ["has_memory_for", 7], "may_raise": True}
    )

    assert_shared(scarce)
    assert essence(scarce) == essence(ample) and ample["widest_forward"] > 80
    assert hopeless["raised"].startswith("MemoryError"), "so that the runner starts it again with a smaller cache"


def test_rules_give_the_torch_backends_answers_and_never_fall_back_to_the_loop(drive, dream):
    rules = [{"accept_rule": "entropy_bound", "rule_args.gamma": 1.5}, {"accept_rule": "margin", "rule_args.tau": 0.3}]
    rules[1]["top_p"] = 0.8
    work = [(prompt, case) for prompt in ("Hi", "Sixteen letters.") for case in (*rules, rules[0] | LOOP, {})]

    sound, broken = drive({"settings": dream, "work": work}, {"settings": dream, "work": work, "fault": ["raises"]})

    assert_shared(sound)
    assert [tuple(row[:3]) for row in essence(sound)] == outcomes(Driver(**dream).together(work))
    assert ["cannot apply accept_rule" in (row[-1] or "") for row in essence(broken)] == [True, True, True, False] * 2
