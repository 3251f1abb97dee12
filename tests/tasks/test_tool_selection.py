import csv
import json
import random
import re

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import raybench
from examples import encoder_baseline
from raybench.report.published import read_published
from raybench.tasks import MixedDataset
from raybench.tasks.tools import task
from tests.kit.workbench import ROOT

BERT = "sentence-transformers/all-MiniLM-L6-v2"
SHIPPED = ROOT / "raybench/tasks/builtin/tools.json"
CONTENT = json.loads(SHIPPED.read_text())


@pytest.fixture(scope="module")
def data():
    return MixedDataset(BERT, "test", SHIPPED, 6, 42)


def as_lists(item):
    return {key: value.tolist() for key, value in item.items()}


def test_items_have_the_layout_and_the_tasks_candidates(data):
    tokenizer = AutoTokenizer.from_pretrained(BERT)
    documents = task.load(tool_capacity=6, seed=42)["test"]

    assert len(data) == len(documents) == 60
    assert [(key, tuple(value.shape), value.dtype) for key, value in data[0].items()] == [
        ("inst_ids", (128,), torch.int64),
        ("inst_mask", (128,), torch.int64),
        ("tool_ids", (6, 128), torch.int64),
        ("tool_mask", (6, 128), torch.int64),
        ("correct_tool_mask", (6,), torch.bool),
    ]
    for item, document, sample in zip(data, documents, CONTENT["samples"], strict=True):
        expected = tokenizer([sample["instruction"], *document["candidates"]], padding="max_length", max_length=128)
        assert [item["inst_ids"].tolist(), *item["tool_ids"].tolist()] == expected["input_ids"]
        assert [item["inst_mask"].tolist(), *item["tool_mask"].tolist()] == expected["attention_mask"]
        marked = {text for text, right in zip(document["candidates"], item["correct_tool_mask"], strict=True) if right}
        assert marked == {CONTENT["tools"][tool]["description"] for tool in sample["tools"]}
        assert len(set(document["candidates"])) == 6


@pytest.mark.slow
def test_items_are_the_same_in_any_order_or_worker_and_leave_the_global_generators_alone(data):
    before = random.getstate(), torch.get_rng_state()
    backwards = [as_lists(data[index]) for index in reversed(range(60))][::-1]
    train = MixedDataset(BERT, "train", SHIPPED, 6, 42)
    picks = {tuple(train[4]["tool_ids"].tolist()) for _ in range(64)}
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])

    assert [as_lists(item) for item in DataLoader(data, batch_size=None, num_workers=2)] == backwards
    assert picks == set(map(tuple, data[4]["tool_ids"][data[4]["correct_tool_mask"]].tolist())) and len(picks) == 2
    assert list(train[4]) == ["inst_ids", "inst_mask", "tool_ids", "tool_mask"]
    assert as_lists(MixedDataset(BERT, "val", SHIPPED, 6, 43)[0])["tool_ids"] != backwards[0]["tool_ids"]


@pytest.mark.parametrize(
    ("change", "stage", "capacity", "message"),
    [
        (lambda c: c["tools"][5].update(id=2), "test", 6, "tools 2 and 5 have the same id, 2"),
        (lambda c: c["samples"][7].update(tools=[99]), "test", 6, "sample 7 names the tool id 99"),
        (lambda c: c["samples"][3].update(tools=[]), "train", 6, "sample 3 has no tools"),
        (lambda c: c["tools"][1].pop("description"), "test", 6, 'tool 1 has no "description"'),
        (lambda c: None, "test", 2, "sample 54 has 3 correct tools.*Choose from 3 to 24"),
        (lambda c: None, "test", 25, "there are 24 tools"),
        (lambda c: None, "trian", 6, "Did you mean 'train'"),
    ],
)
def test_bad_data_is_refused_on_load(tmp_path, change, stage, capacity, message):
    content = json.loads(SHIPPED.read_text())
    change(content)
    (tmp_path / "tools.json").write_text(json.dumps(content), encoding="utf-16")
    with pytest.raises(raybench.ConfigError, match=message):
        MixedDataset(BERT, stage, tmp_path / "tools.json", capacity, 0)


def test_a_tool_that_a_sample_repeats_counts_once(tmp_path):
    content = CONTENT | {"samples": [{"instruction": "Rain?", "tools": [0, 0, "0"]}]}
    (tmp_path / "tools.json").write_text(json.dumps(content))
    assert task.load(str(tmp_path / "tools.json"), tool_capacity=1)["test"][0]["correct"] == [1]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" 3, 12", (1, 1, 1, 0)),
        ("Tools 12 and 3.", (1, 1, 1, 0)),
        ("3. Gives a 10-day forecast", (0, 1, 0.5, 0)),
        ("3, 4, 5, 3", (0, 1 / 3, 0.5, 0)),
        ("17", (0, 0, 0, 1)),
        ("The weather tool.", (0, 0, 0, 1)),
    ],
)
def test_an_answer_is_its_first_list_of_numbers(answer, expected):
    metrics = task.process_results({"candidates": [""] * 16, "correct": [3, 12]}, [answer])
    names = ["accuracy", "precision", "recall", "unreadable"]
    assert metrics == dict(zip([*names, *(f"{name}_2" for name in names)], expected * 2, strict=True))


def test_a_capacity_that_cannot_be_met_fails_in_the_plan_with_its_line(bench, tasks_in_process):
    sweep = bench.sweep(eval={"dataset_name": "tool_selection"}, grid={"task_args.tool_capacity": [4, 25]})
    line = sweep.read_text().splitlines().index("  task_args.tool_capacity:") + 1
    with pytest.raises(raybench.ConfigError, match=re.escape(f"sweep.yaml:{line}: tool_capacity is 25")):
        raybench.plan(sweep)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_an_engine_that_always_names_the_first_candidate_scores_at_chance(bench, outside_data):
    bench.model(text="1")
    settings = {"dataset_name": "tool_selection", "dataset_data_files": str(outside_data / "metatool/tools.json")}
    sweep = bench.sweep(eval=settings, grid={"task_args.tool_capacity": [4, 16]})

    cases = raybench.run(sweep, bench.store).cases().to_pylist()

    for case, capacity in zip(cases, (4, 16), strict=True):
        assert (case["task_args.tool_capacity"], case["n_docs"], case["unreadable,none"]) == (capacity, 2200, 0)
        assert abs(case["accuracy_1,none"] - 1 / capacity) < 3 * case["accuracy_1_stderr,none"]
        assert abs(case["precision_2,none"] - 2 / capacity) < 3 * case["precision_2_stderr,none"]
        assert (case["accuracy_2,none"], case["score"]) == (0, pytest.approx(case["accuracy_1,none"] * 2000 / 2200))


def baseline(tmp_path, *arguments):
    encoder_baseline.main([*map(str, arguments), "--out", str(tmp_path / "points.csv")])
    with (tmp_path / "points.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.full
@pytest.mark.slow
def test_the_encoder_baseline_gives_the_known_figures(outside_data, tmp_path):
    everything, sixteen = baseline(
        tmp_path, outside_data / "metatool/tools.json", "--capacity", 199, 16, "--limit", 200
    )

    assert (everything["hits"], everything["samples"]) == ("106", "200")
    assert 160 <= int(sixteen["hits"]) <= 174
    points = read_published(str(tmp_path / "points.csv"), ["tool_selection"])
    assert [point.score for point in points] == [100 * float(row["accuracy"]) for row in (everything, sixteen)]


@pytest.mark.full
@pytest.mark.slow
def test_fine_tuning_fits_the_training_file(tmp_path):
    (before,) = baseline(tmp_path, SHIPPED, "--capacity", 24)
    (after,) = baseline(tmp_path, SHIPPED, "--capacity", 24, "--train", SHIPPED, "--epochs", 6)
    assert int(after["hits"]) > int(before["hits"])
