import copy
import json
import math
import re
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.cli import main
from raybench.config.settings import Settings
from raybench.planner import case, grid

pytestmark = pytest.mark.usefixtures("tasks_in_process")

INFILL = {"backend": "simulated", "dataset_name": "infill"}
DIFFULEX = {"model_path": "/models/absent", "dataset_name": "gsm8k_diffulex", "decoding_strategy": "multi_bd"}
THE_135 = {
    "add_block_threshold": [0.1, 0.3, 0.5, 0.7, 0.9],
    "semi_complete_threshold": [0.85, 0.9, 0.95],
    "accept_threshold": [0.85, 0.9, 0.95],
    "buffer_size": [1, 2, 4],
}


def points(**parts):
    return [values for values, _ in grid.expand(raybench.load_sweep(INFILL | parts), {})]


def test_ranges_linked_axes_exclude_and_include():
    axes = {
        "accept_threshold": {"start": 0.7, "stop": 0.95, "step": 0.05},
        "buffer_size": [1, 2, 4],
        "block_size, page_size": [[16, 16], [32, 32]],
    }
    extra = {"accept_threshold": 1.0, "buffer_size": 1}

    plan = raybench.plan(
        INFILL
        | {"grid": axes, "exclude": [{"buffer_size": 1, "block_size": 16}], "include": [extra], "reference": extra}
    )

    assert len(plan) == 6 * 3 * 2 - 6 + 1
    assert sorted({row["params"]["accept_threshold"] for row in plan}) == [0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0]
    assert [row["params"] for row in plan if row["reference"]] == [extra | {"block_size": 32, "page_size": 32}]
    assert points(include=[extra]) == [extra]


@given(st.integers(0, 50), st.integers(1, 10), st.integers(0, 5))
def test_a_range_has_decimal_steps_and_includes_its_stop(start, step, count):
    wanted = [float(Decimal(start + n * step) / 100) for n in range(count + 1)]
    axis = {"start": wanted[0], "stop": wanted[-1], "step": step / 100}
    assert [point["accept_threshold"] for point in points(grid={"accept_threshold": axis})] == wanted


AXES = st.dictionaries(
    st.sampled_from(["buffer_size", "max_tokens", "seed", "block_size"]),
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    min_size=1,
)


@given(AXES, st.randoms())
def test_each_combination_is_one_case_whatever_the_order(axes, luck):
    shuffled = {name: luck.sample(axes[name], len(axes[name])) for name in luck.sample(list(axes), len(axes))}

    first, second = (
        [case.case_id("t", case.changed(Settings(p)), {}) for p in points(grid=g)] for g in (axes, shuffled)
    )

    assert len(first) == len(set(first)) == math.prod(len(set(values)) for values in axes.values())
    assert set(first) == set(second)


def test_a_case_id_is_the_same_in_every_release_and_ignores_the_limit():
    sweep = {"backend": "torch", "model_path": "distilbert/distilbert-base-uncased", "dataset_name": "infill"}
    sweep |= {"accept_threshold": 0.05, "block_size": 8, "buffer_size": 1}
    for more in ({}, {"dataset_limit": 3, "resources": {"engines": 2}, "master_port": 9}):
        assert [row["case_id"] for row in raybench.plan(sweep | more)] == ["97ad7a39d44a9ed8"]


def test_overrides_have_the_last_word(tmp_path, capfd):
    path = tmp_path / "sweep.json"
    path.write_text(json.dumps(INFILL | {"grid": {"accept_threshold": [0.5, 0.9], "buffer_size": [1, 2]}}))
    flags = ["--set", "buffer_size=3", "--set", "grid.max_tokens=[8, 9]", "--engine-arg", "device_ids=[0, 1]"]
    flags += ["--engine-arg", "decoding_thresholds={add_block_threshold: 0.8}"]

    with pytest.raises(SystemExit):
        main(["plan", str(path), "--format", "json", *flags])

    out, err = capfd.readouterr()
    rows = json.loads(out)
    assert [list(row["params"].values()) for row in rows] == [[0.5, 8], [0.5, 9], [0.9, 8], [0.9, 9]]
    kwargs = rows[0]["engine_kwargs"]
    assert (kwargs["buffer_size"], kwargs["device_ids"]) == (3, [0, 1])
    assert kwargs["decoding_thresholds"]["add_block_threshold"] == 0.8
    assert "--set buffer_size fixes buffer_size" in err and "4 cases, 4 distinct runs" in err


def test_equivalent_diffulex_cases_are_found_and_explained():
    sdar = raybench.plan(DIFFULEX | {"model_name": "sdar", "block_size": 4, "grid": THE_135})
    dream = raybench.plan(DIFFULEX | {"grid": THE_135})

    assert (len(sdar), sdar.runs, sdar.engine_starts, dream.runs) == (135, 9, 1, 87)
    notices = "\n".join(sdar.notices)
    for part in (
        "accept_threshold has no effect on sdar, for which Diffulex accepts at 0.95",
        "prefix cache is turned off",
        "not exist",
    ):
        assert part in notices
    assert any("exact_length" in notice for notice in dream.notices)
    unaided = raybench.plan(DIFFULEX | {"model_name": "sdar", "grid": THE_135}, shortcuts=False)
    assert (unaided.runs, unaided.engine_starts) == (135, 135)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoding_strategy": "multibd"}, "Did you mean 'multi_bd'"),
        ({"model_name": "lada"}, "Did you mean 'llada'"),
        ({"grid": {"block_size": [8, 12]}}, "Choose from: 4, 8, 16, 32"),
        ({"page_size": 16}, "above page_size"),
        ({"tensor_parallel_size": 16}, "allows 1 to 8"),
        ({"expert_parallel_size": 2}, "Choose from: 1."),
        ({"decoding_strategy": "dmax"}, "needs sampling_mode: edit"),
        ({"sampling_mode": "edit"}, "for llada2 models"),
        ({"model_name": "fast_dllm_v2", "decoding_strategy": "d2f", "buffer_size": 1}, "buffer_size above 1"),
        ({"use_lora": True}, "needs a lora_path"),
        ({"attn_impl": "naive"}, "answers are wrong"),
    ],
)
def test_diffulexs_rules_fail_in_the_plan(bench, settings, message):
    task = {"dataset_name": "sums", "include_path": str(bench.tasks)}
    with pytest.raises(raybench.ConfigError, match=re.escape(message)):
        raybench.plan(DIFFULEX | task | settings)


def test_rules_that_depend_on_the_checkpoint_are_errors_where_it_is_here(tiny_models):
    short = DIFFULEX | {"max_num_batched_tokens": 512}
    assert any("512 is below max_model_len 2048" in notice for notice in raybench.plan(short).notices)
    with pytest.raises(raybench.ConfigError, match="512 is below max_model_len 1024"):
        raybench.plan(short | {"model_path": str(tiny_models / "dream")})
    with pytest.raises(raybench.ConfigError, match="does not divide the model's num_key_value_heads of 2"):
        raybench.plan(DIFFULEX | {"model_path": str(tiny_models / "dream"), "tensor_parallel_size": 4})


def test_a_run_without_diffulex_points_to_its_install_guide(bench):
    with pytest.raises(raybench.ConfigError, match=r"sweep.yaml:2: Diffulex is not installed.*installation.html"):
        raybench.run(bench.sweep({"backend": "diffulex", "backend_args": {}}), bench.store)
    assert not bench.store.exists()


def test_the_written_setting_beats_the_tasks_unless_told_otherwise(bench):
    bench.task(generation_kwargs={"until": ["x"], "max_gen_toks": 8192, "temperature": 0.5}, unsafe_code=True)
    include = [{}, {"max_tokens": 256}, {"max_tokens": 64, "temperature": 0, "prefer_task_settings": True}]

    plan = raybench.plan(bench.sweep(include=include))

    assert [(row["sampling"]["max_tokens"], row["sampling"]["temperature"]) for row in plan] == [
        (8192, 0.5),
        (256, 0.5),
    ]
    assert any(re.search(r"max_tokens=256 .* 8192.*prefer_task_settings", notice) for notice in plan.notices)
    with pytest.raises(raybench.ConfigError, match=r"runs code that the model wrote.*confirm_run_unsafe_code"):
        raybench.run(bench.sweep(), bench.store)


@pytest.mark.parametrize(
    ("settings", "documents"),
    [
        ({"grid": {"dataset_limit": [0.5, 2]}}, 32),
        ({"grid": {"dataset_limit": [0.1, 9]}}, 9),
        ({"dataset_limit": 0.5, "num_prompts": 2, "case_type": "accuracy"}, 2),
        ({"dataset_limit": 0.1, "num_prompts": 20, "case_type": "accuracy"}, 7),
    ],
)
def test_a_share_and_a_count_of_documents_are_compared_by_size(settings, documents):
    assert [row["n_docs"] for row in raybench.plan(INFILL | settings)] == [documents]


def test_adapters_that_are_not_used_are_not_named():
    plan = raybench.plan(INFILL | {"grid": {"lora_path": ["org/a", "org/b"]}})
    assert [row["params"] for row in plan] == [{"lora_path": ""}]
    assert any("lora_path has no effect without use_lora" in notice for notice in plan.notices)


def test_planning_leaves_the_sweep_as_it_was(bench):
    engine = {"backend": "server", "backend_args": {}, "base_url": "http://127.0.0.1:9/v1"}
    sweep = raybench.load_sweep(bench.sweep(engine, include=[{"num_prompts": 2}, {"dataset_limit": 2}]))
    before = copy.deepcopy(sweep)

    assert raybench.plan(sweep).engine_starts == 2
    assert sweep == before and sweep.resources.engines is None


def test_a_rule_file_moves_with_its_sweep(tmp_path):
    ids = set()
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        (folder / "rules.py").write_text("def mine(block):\n    return block.margin > 0.5\n")
        (folder / "sweep.json").write_text(json.dumps(INFILL | {"accept_rule": "rules.py:mine"}))
        assert raybench.load_sweep(folder / "sweep.json").common.values["accept_rule"] == f"{folder}/rules.py:mine"
        ids |= {row["case_id"] for row in raybench.plan(folder / "sweep.json")}
    assert len(ids) == 1


def test_the_limit_on_cases_counts_each_task(bench, monkeypatch):
    monkeypatch.setattr("raybench.config.axes.MAX_CASES", 10)
    bench.task("more")
    with pytest.raises(raybench.ConfigError, match="the grid has 12 cases"):
        raybench.plan(bench.sweep(eval={"dataset_name": "sums, more"}, grid={"max_tokens": [1, 2, 3, 4, 5, 6]}))
