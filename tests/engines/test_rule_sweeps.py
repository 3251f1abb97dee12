"""Rules as users write them: in a file beside the sweep."""

import ast
import codecs
import json

import pytest
import yaml

import raybench
from raybench.cli import main
from raybench.cluster.submit import stage
from raybench.engines.python_source import meaning

pytestmark = pytest.mark.usefixtures("in_process")

RULES = """\
LEAST = 0.1


def lifted(tau):
    return max(tau, LEAST)


def mine(block, tau):
    return block.margin > lifted(tau)


def broken(block, *, k=1):
    return block.surprise
"""


@pytest.fixture
def sweep(tiny_models, bench):
    (bench.folder / "rules.py").write_text(RULES)
    bench.task(rows=[{"question": text, "answer": "1"} for text in ("Hi", "Ho")], doc_to_text="{{question}}")

    def write(**parts):
        engine = {"backend": "torch", "model_path": str(tiny_models / "dream"), "block_size": 8, "buffer_size": 1}
        task = {"dataset_name": "sums", "include_path": "tasks", "max_tokens": 32, "resources": {"engines": 1}}
        (bench.folder / "sweep.yaml").write_text(yaml.safe_dump(engine | task | parts, sort_keys=False))
        return bench.folder / "sweep.yaml"

    return write


def test_several_rules_share_an_engine_and_each_gets_only_its_own_arguments(sweep, bench):
    rules = ["threshold", "margin", "top_k", "rules.py:mine", "rules.py:broken"]
    grid = {"accept_rule": rules, "accept_threshold": [0.3, 0.6], "rule_args.tau": [0.2, 0.5], "rule_args.k": [1, 2, 3]}

    results = raybench.run(sweep(grid=grid), bench.store)

    cases = results.cases().to_pylist()
    names = [case["accept_rule"].rpartition(":")[2] for case in cases]
    assert names == ["threshold"] * 2 + ["margin"] * 2 + ["top_k"] * 3 + ["mine"] * 2 + ["broken"] * 3
    assert [case["status"] for case in cases] == ["done"] * 9 + ["failed"] * 3
    assert f"{bench.folder}/rules.py:13: the rule broken raised AttributeError" in cases[-1]["error"]
    assert [case["nfe"] for case in cases[2:4]] == [case["nfe"] for case in cases[7:9]]
    assert (cases[2]["rule_args.k"], cases[4]["rule_args.tau"]) == (None, None)
    assert results.runs()[-1]["engine_starts"] == 1


@pytest.mark.parametrize("more", [{}, {"timing": True, "timing_rounds": 1}])
def test_an_edit_to_a_rule_generates_again_and_a_comment_does_not(sweep, bench, more):
    path = sweep(accept_rule="rules.py:mine", rule_args={"tau": 0.3}, **more)

    def generated_after(old, new):
        (bench.folder / "rules.py").write_bytes(codecs.BOM_UTF8 + RULES.replace(old, new).encode())
        return raybench.run(path, bench.store).runs()[-1]["samples_generated"]

    assert generated_after("", "") == 2
    assert generated_after("    return block.margin", '    """Mine."""\n    # Why.\n    return   block.margin') == 0
    assert generated_after("surprise", "token") == generated_after("\n", "\r\n") == 0
    assert generated_after("margin", "confidence") == generated_after("max", "min") == 2
    assert generated_after("0.1", "0.2") == 2


def test_a_search_draws_rule_args_and_a_store_is_scored_again_without_the_file(sweep, bench):
    space = {"rule_args.tau": {"quniform": [0.1, 0.9, 0.1]}}
    path = sweep(accept_rule="rules.py:mine", search={"space": space, "metric": "tpf", "budget": {"trials": 3}})

    cases = raybench.search(path, bench.store).cases().to_pylist()

    assert len({case["rule_args.tau"] for case in cases}) == 3
    (bench.folder / "rules.py").unlink()
    with pytest.raises(SystemExit, match="0"):
        main(["rescore", str(bench.store)])


def test_a_rule_goes_with_a_submitted_sweep(sweep, bench, tmp_path_factory):
    path, job = sweep(accept_rule="rules.py:mine", rule_args={"tau": 0.3}), tmp_path_factory.mktemp("job")
    (planned,) = raybench.plan(path)

    staged = stage(raybench.load_sweep(path), job)
    (bench.folder / "rules.py").unlink()

    (case,) = raybench.run(job / staged, bench.store).cases().to_pylist()
    assert (case["case_id"], case["status"]) == (planned["case_id"], "done")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"accept_rule": "topk"}, "Did you mean 'top_k'"),
        ({"accept_rule": "top_k"}, "top_k needs rule_args.k"),
        ({"accept_rule": "top_k", "rule_args": {"k": 0}}, "rule_args.k is 0"),
        ({"accept_rule": "top_k", "rule_args": {"k": 1, "by": "luck"}}, "'confidence', 'margin' or 'entropy'"),
        ({"accept_rule": "margin", "rule_args": {"tau": 0.1, "tua": 1}}, "no rule of this sweep takes 'tua'"),
        ({"rule_args": {"tau": 0.1}}, "Remove it, or set accept_rule"),
        ({"accept_rule": "rules.py:mien"}, "Did you mean 'mine'"),
        ({"accept_rule": "rules.py:mine"}, "mine needs rule_args.tau"),
        ({"accept_rule": "absent.py:mine"}, "absent.py cannot be read"),
        ({"accept_rule": "tasks/sums.yaml:mine"}, r"sums.yaml:\d+ is not Python"),
        ({"accept_rule": "margin", "rule_args": {"tau": 0.1}, "backend": "diffulex", "temperature": 1}, "greedy"),
        ({"accept_rule": "margin", "rule_args": {"tau": 0.1}, "backend": "server", "base_url": "http://a"}, "honour"),
    ],
)
def test_a_mistake_in_a_rule_is_refused_before_anything_starts(sweep, settings, words):
    with pytest.raises(raybench.ConfigError, match=rf"sweep.yaml:\d+: .*{words}"):
        raybench.plan(sweep(**settings))


def test_the_meaning_of_source_never_changes_since_stores_hold_it():
    assert json.dumps(meaning(ast.parse("def f(x):\n    'Doc.'\n    return f'{x:>{x}}'"))) == (
        '["Module", {"body": [["FunctionDef", {"name": "f", "args": ["arguments", {"args": [["arg", {"arg": "x"}]]}], '
        '"body": [["Return", {"value": ["f", ["FormattedValue", {"value": ["Name", {"id": "x", "ctx": ["Load", {}]}], '
        '"conversion": -1, "format_spec": ["f", "\'>\'", ["FormattedValue", {"value": ["Name", {"id": "x", "ctx": '
        '["Load", {}]}], "conversion": -1}]]}]]}]]}]]}]'
    )


COIN = "def coin(block):\n    return block.random.random(len(block.token)) < 0.4\n"


def texts_by_seed(results):
    seeds = {row["case_id"]: row["seed"] for row in results.cases().to_pylist()}
    return {(seeds[row["case_id"]], row["doc_id"]): row["text"] for row in results.samples().to_pylist()}


def test_a_rule_that_draws_follows_the_seed_also_after_a_resume(sweep, bench):
    (bench.folder / "rules.py").write_text(RULES + COIN)
    file = sweep(accept_rule="rules.py:coin", grid={"seed": [0, 1]}, ignore_eos=True, until=["never"])
    raybench.run(raybench.load_sweep(file, {"dataset_limit": 1}), bench.store)

    resumed, whole = (texts_by_seed(raybench.run(file, store)) for store in (bench.store, bench.folder / "other"))

    assert resumed == whole and len(set(whole.values())) == 4
    assert raybench.plan(sweep(accept_rule="rules.py:mine", rule_args={"tau": 0.2}, grid={"seed": [0, 1]})).runs == 1


def test_a_rule_that_names_a_file_beside_it_is_refused_before_anything_is_served(sweep, bench):
    (bench.folder / "tau.json").write_text("0.5")
    (bench.folder / "rules.py").write_text("def mine(block): return block.margin > float(open('tau.json').read())")

    with pytest.raises(raybench.ConfigError, match=r"reads .*tau.json, which is not in the key"):
        raybench.plan(sweep(accept_rule="rules.py:mine"))


@pytest.mark.slow
@pytest.mark.parametrize(("line", "starts"), [("while True: pass", 1), ("time.sleep(12)", 2)])
def test_a_rule_that_hangs_fails_with_its_line_and_costs_one_start_at_most(sweep, bench, line, starts):
    (bench.folder / "rules.py").write_text(f"import time\ndef hangs(block, tau):\n    {line}\n")
    grid = {"accept_rule": ["threshold", "rules.py:hangs"], "rule_args.tau": [0.1, 0.2]}

    results = raybench.run(sweep(grid=grid), bench.store)

    rows = results.cases().to_pylist()
    assert [row["status"] for row in rows] == ["done", "failed", "failed"]
    assert all("rules.py:3: the rule hangs hangs here" in row["error"] for row in rows[1:])
    assert results.runs()[0]["engine_starts"] == starts
