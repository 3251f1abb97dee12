import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybench
from tests.analysis.stores import edited

SPEEDS = ("output_tokens_per_s", "output_tokens_per_s_min", "output_tokens_per_s_max")


def case_of(store, **wanted):
    rows = raybench.open_results(store).cases().to_pylist()
    return f"{store}@{next(row for row in rows if wanted.items() <= row.items())['case_id'][:6]}"


def with_documents(store, target, change):
    edited(store, target, lambda row: None)
    for path in target.glob("documents/*.parquet"):
        table = pq.read_table(path)
        pq.write_table(pa.Table.from_pylist(change(table.to_pylist()), table.schema), path)
    return target


def test_a_worse_model_fails_with_its_flipped_documents_and_what_differs(command, stores):
    outcome = command("compare", stores.right, stores.hostile, "--format", "json")

    (row,) = outcome.rows
    assert (outcome.status, row["verdict"], row["test"]) == (1, "worse", "mcnemar")
    assert (row["lost_doc_ids"], row["gained"], row["p"]) == (list(range(10)), 0, pytest.approx(2**-9))
    assert set(row["differs"]) == {"model_path", "weights_key"}
    assert "documents lost: 0, 1, 2" in command("compare", stores.right, stores.hostile).words


@pytest.mark.parametrize("direction", [1, -1])
def test_too_few_documents_are_inconclusive_and_the_count_that_would_decide_is_given(
    command, papers, tmp_path, direction
):
    store = edited(papers.paper, tmp_path / "s", lambda row: row.update(higher_is_better=direction > 0))
    old, new = (case_of(store, task="sums", model_path=papers.first, accept_threshold=level) for level in (1, 0.5))

    outcome = command("compare", old, new, "--format", "json")

    (row,) = outcome.rows
    assert (outcome.status, row["verdict"]) == (1, "inconclusive") and "Inconclusive:" in outcome.err
    loss, reach = -direction * row["difference_points"], (row["difference_high"] - row["difference_low"]) / 2
    assert reach * (30 / row["documents_to_decide"]) ** 0.5 == pytest.approx(max(5 - loss, loss), rel=0.05)
    assert f"About {row['documents_to_decide']:,} in all" in command("compare", old, new).words
    worst = max(-direction * row[f"difference_{end}"] for end in ("low", "high"))
    assert [command("compare", old, new, "--within", worst + step).status for step in (-0.01, 0.01)] == [1, 0]
    assert command("compare", old, old, "--within", 0).status == 0


def test_equal_results_from_another_folder_match_by_the_ends_of_their_paths(papers, tmp_path):
    def move(row):
        config = json.loads(row["config"])
        config["model_path"] = "/elsewhere" + config["model_path"].replace("/papers/", "/copy/")
        row["config"] = json.dumps(config)

    def with_rules(store, folder):
        def change(row):
            rule = f"/{folder}/rules.py:rule_{row['accept_threshold']}"
            row["config"] = json.dumps(json.loads(row["config"]) | {"accept_rule": rule, "accept_threshold": 0.9})

        return edited(store, tmp_path / folder, change)

    moved = edited(papers.paper, tmp_path / "moved", move)
    rows = raybench.compare(with_rules(papers.paper, "here"), with_rules(moved, "there"))

    assert len(rows) == 16
    assert all(row["verdict"] == "no change" and row["old_case_id"] == row["new_case_id"] for row in rows)


def test_a_better_model_passes(command, stores):
    outcome = command("compare", stores.hostile, stores.right, "--slowdown", 100, "--format", "json")
    assert (outcome.status, outcome.rows[0]["verdict"]) == (0, "better")


def test_cases_match_by_their_settings_across_versions_and_ids(command, stores, tmp_path):
    def upgrade(row):
        config = json.loads(row["config"]) | {"model_path": "new", "page_size": 64}
        row.update(case_id=row["case_id"][::-1], backend_version="2", config=json.dumps(config))

    outcome = command("compare", stores.simulated, edited(stores.simulated, tmp_path / "s", upgrade))

    assert outcome.status == 0
    assert outcome.out.count("-0 +0") == 3
    assert "backend_version differs: simulated-1 -> 2" in outcome.words
    assert "page_size differs: 32 -> 64" in outcome.words


def test_two_cases_of_one_store_compare_by_the_bootstrap(command, stores):
    slow, fast = (case_of(stores.simulated, accept_threshold=value) for value in (1.0, 0.1))
    (row,) = command("compare", slow, fast, "--format", "json").rows
    assert (row["verdict"], row["test"], row["differs"]) == ("worse", "bootstrap", {"accept_threshold": [1.0, 0.1]})


def test_a_missing_or_partial_case_is_incomplete_and_an_added_one_is_not(command, stores, tmp_path):
    fewer = edited(stores.simulated, tmp_path / "s", lambda row: row["accept_threshold"] == 0.9)

    for old, new in ((stores.simulated, fewer), (stores.grid, stores.grid)):
        outcome = command("compare", old, new)
        assert outcome.status == 1 and "Incomplete:" in outcome.out
    assert command("compare", fewer, stores.simulated).status == 0


def test_fewer_documents_are_incomplete(command, stores, tmp_path):
    outcome = command("compare", stores.right, with_documents(stores.right, tmp_path / "s", lambda rows: rows[:5]))
    assert outcome.status == 1 and "only 5 of the old one's 10" in outcome.words


def test_other_tasks_documents_or_metrics_are_not_comparable(command, stores, tmp_path):
    others = [
        stores.simulated,
        with_documents(stores.right, tmp_path / "a", lambda rows: [row | {"target": "2"} for row in rows]),
        edited(stores.right, tmp_path / "b", lambda row: row.update(metric="f1,none")),
        edited(stores.right, tmp_path / "c", lambda row: row.update(score=0.3)),  # no mean of its documents
    ]
    for other in others:
        outcome = command("compare", stores.right, other)
        assert outcome.status == 1 and "Not comparable:" in outcome.out


def test_the_same_questions_under_other_prompts_still_pair(command, stores, tmp_path):
    other = with_documents(stores.right, tmp_path / "s", lambda rows: [row | {"doc_key": 1} for row in rows])
    (row,) = command("compare", stores.right, other, "--format", "json").rows
    assert (row["verdict"], row["n_docs"], list(row["differs"])) == ("no change", 10, ["prompts_key"])


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [({}, 1, "throughput fell"), ({"device_model": "H100"}, 0, "hardware differs"), ({"timed": False}, 0, "one side")],
)
def test_throughput_counts_only_between_timed_runs_on_like_hardware(command, stores, tmp_path, change, status, words):
    slower = edited(stores.right, tmp_path / "s", lambda row: row.update(dict.fromkeys(SPEEDS, 0.5) | change))
    outcome = command("compare", stores.right, slower)
    assert outcome.status == status and words in outcome.words


def test_markdown_has_the_verdict_and_no_live_markup(command, stores):
    outcome = command("compare", stores.right, stores.hostile, "--format", "markdown")
    assert outcome.status == 1
    assert outcome.out.startswith("**Worse:") and "| worse | -100.00 |" in outcome.out
    assert "hostile&lt;i&gt;" in outcome.out and "<" not in outcome.out


def test_an_unknown_case_gets_a_message(command, stores):
    outcome = command("compare", f"{stores.right}@zzz", stores.right)
    assert outcome.status == 2 and "no case 'zzz'" in outcome.err
