"""`raybench trace`, and the report's traces, on a real sweep of the shipped model."""

import json
import re
import shutil

import pytest

import raybench
from raybench.analysis import traces
from raybench.analysis.rows import CaseRow
from raybench.engines import weights
from tests.analysis.conftest import command
from tests.engines import torch_kit
from tests.kit.in_process import engines_in_process
from tests.kit.workbench import ROOT, cli
from tests.report.pages import browser, page, visit

__all__ = ["browser", "command", "page", "torch_kit"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The store, the ids of a careful, a hasty and a `top_k` case, and a document that the hasty one loses."""
    folder = tmp_path_factory.mktemp("traces")
    model = shutil.copytree(weights.locate("raybench/sums"), folder / "model")
    engine = {"backend": "torch", "model_path": str(model), "model_name": "llada", "decoding_strategy": "multi_bd"}
    cases = [{"accept_threshold": 0.99}, {"accept_threshold": 0.5}, {"accept_rule": "top_k", "rule_args.k": 2}]
    sweep = engine | {"buffer_size": 1, "dataset_name": "sums", "dataset_limit": 3, "exact_length": True}
    with engines_in_process():
        results = raybench.run(sweep | {"include": cases, "reference": cases[0]}, folder / "store")
    scores = results.samples(columns=["score"])["score"].to_pylist()
    lost = next(doc for doc in range(3) if scores[doc] > scores[3 + doc])
    return folder / "store", results.cases()["case_id"].to_pylist(), lost


def test_one_case_shows_each_token_with_its_forward(command, swept):
    store, (careful, _, _), doc = swept
    columns = ["raw_text", "accepted_at", "confidence"]
    sample = raybench.open_results(store).samples(case_ids=[careful], columns=columns).to_pylist()[doc]

    rows = command("trace", f"{store}@{careful[:6]}", "--doc", doc, "--format", "json").rows
    plain = command("trace", f"{store}@{careful[:6]}", "--doc", doc).out

    assert "".join(row["token"] for row in rows) == sample["raw_text"]
    assert [[row[name] for row in rows] for name in columns[1:]] == [sample[name] for name in columns[1:]]
    assert sample["raw_text"] in re.sub(r"\[\d+\]", "", plain) and f"[{rows[-1]['accepted_at']}]" in plain


def test_on_a_terminal_the_forwards_are_colours(swept):
    store, (careful, _, _), doc = swept

    shown = cli("trace", f"{store}@{careful}", "--doc", doc, env={"FORCE_COLOR": "1", "COLORTERM": "truecolor"}).stdout

    assert len(set(re.findall(r"48;2;[\d;]+m", shown))) > 20 and "Accepted at forward" in shown


def test_two_cases_part_where_the_lower_threshold_first_lets_more_through(command, swept):
    store, (careful, hasty, by_rule), doc = swept

    said = command("trace", f"{store}@{careful}", f"{store}@{hasty}", "--doc", doc).out
    rows = command("trace", f"{store}@{careful}", f"{store}@{hasty}", "--doc", doc, "--format", "json").rows

    ours, theirs = (row for row in rows if row["is_parting"])
    assert 0.5 < theirs["confidence"] <= 0.99 and theirs["accepted_at"] < ours["accepted_at"]
    earlier = [
        (r["position"], r["token_id"], r["accepted_at"]) for r in rows if r["accepted_at"] < theirs["accepted_at"]
    ]
    assert earlier[: len(earlier) // 2] == earlier[len(earlier) // 2 :]
    assert f"They part at forward {theirs['accepted_at']}, position {theirs['position']}:" in said
    assert f"{theirs['token']!r} at forward {theirs['accepted_at']} with confidence {theirs['confidence']:.3f}" in said
    assert "above accept_threshold 0.5" in said
    assert "by the rule top_k(k=2)" in command("trace", f"{store}@{careful}", f"{store}@{by_rule}", "--doc", doc).out
    assert "same tokens" in command("trace", f"{store}@{careful}", f"{store}@{careful}", "--doc", doc).out


def made_up(*tokens, **config):
    sample = {"finish_reason": "eos_token_generated", "target_ids": None, "input_tokens": 2, "nfe": 9, "decode_nfe": 8}
    own = [traces.Token(position=p, id=i, text="x", forward=f, confidence=0.6) for p, (i, f) in enumerate(tokens)]
    return traces.Trace(CaseRow(config=json.dumps({"block_size": 4} | config)), sample, own)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([(1, 3), (2, 1), (3, 2)], None),
        ([(9, 3), (2, 1), (9, 2)], (2, 2)),
        ([(1, 1), (2, 1), (3, 2)], (1, 0)),
        ([(1, 3), (0, None), (3, 2)], (1, 1)),
        ([(1, 3), (2, 1)], (2, 2)),
    ],
)
def test_a_parting_is_the_earliest_difference_and_not_the_leftmost(other, expected):
    first, second = made_up((1, 3), (2, 1), (3, 2)), made_up(*other)

    assert traces.parting(first, second) == traces.parting(second, first) == (expected and traces.Parting(*expected))


def test_a_token_counts_as_forced_only_if_it_came_alone_in_its_block():
    tokens = [(1, 1), (1, 1), (1, 1), (1, 2)]  # the prompt fills half of the first block

    assert ["forced" in made_up(*tokens, accept_rule="margin").account(p) for p in range(4)] == [False] * 2 + [True] * 2
    assert ["forced" in made_up(*tokens, accept_threshold=t).account(3) for t in (0.5, 0.7)] == [False, True]
    assert "too close" in made_up(*tokens, accept_threshold=0.5999).account(3)
    assert made_up(*tokens).account(4) == "has its end token there"


def test_what_has_no_trace_is_explained(command, swept):
    store, (careful, _, _), _ = swept
    old = ROOT / "tests/store/released/format-1/store"
    old_case = raybench.open_results(old).cases()["case_id"][0].as_py()

    for location, doc, words in [
        (store, 0, "Write STORE@CASE"),
        (f"{store}@{careful}", 7, "no answer to document 7"),
        (f"{old}@{old_case}", 0, "--fresh"),
    ]:
        outcome = command("trace", location, "--doc", doc)
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err


def test_tokens_are_shown_by_id_when_the_tokenizer_is_not_the_one_that_ran(command, swept, tiny_models, monkeypatch):
    store, (careful, _, _), doc = swept
    monkeypatch.setattr(traces, "_decoder", lambda _, load=traces._decoder: load(str(tiny_models / "dream")))

    rows = command("trace", f"{store}@{careful}", "--doc", doc, "--format", "json").rows

    assert [row["token"] for row in rows] == [f"<{row['token_id']}>" for row in rows]


@pytest.mark.slow
def test_in_a_browser_a_flipped_document_has_both_traces_and_the_first_token_that_differs(
    page, command, swept, tmp_path
):
    store, (careful, hasty, _), doc = swept
    command("report", store, "--within", 100, "--out", tmp_path / "report.html")
    rows = command("trace", f"{store}@{careful}", f"{store}@{hasty}", "--doc", doc, "--format", "json").rows

    visit(page, tmp_path / "report.html")

    figure = page.locator(f"#flips figure[data-name='trace-{hasty[:8]}-{doc}']")
    drawn = [series.locator(".point").count() for series in figure.locator(".scatterlayer .trace").all()]
    ours, theirs = ([row["token_id"] for row in rows if row["case_id"] == case] for case in (careful, hasty))
    assert drawn == [len(ours), len(theirs), 2, 1]
    differing = next(position for position, token in enumerate(ours) if token != theirs[position])
    parting = next(row["position"] for row in rows if row["is_parting"])
    rings = figure.locator(".plot").evaluate("plot => plot.data.slice(2).map(trace => [trace.name, trace.x])")
    assert rings == [["First token that differs", [differing] * 2], ["First forward that differs", [parting]]]
    assert f"token that differs is at position {differing}." in figure.locator("figcaption").inner_text()
