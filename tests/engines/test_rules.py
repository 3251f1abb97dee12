"""Acceptance rules: the built-in ones against plain statements of them, and users' own on the torch backend."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raybench.config.settings import Settings
from raybench.engines import Request, logits
from raybench.engines.decoding.function_rules import rule_of
from raybench.engines.decoding.history import History
from raybench.engines.decoding.scores import Sampling, Scores
from raybench.records import Hide, Prompt
from tests.engines.test_torch_masked import write_masked_lm
from tests.engines.torch_kit import MASK, TRACES, Driver, outcomes, spell, tiny

CASE = {"block_size": 8, "buffer_size": 2, "max_tokens": 48, "max_nfe": 99, "ignore_eos": True}
# Eighths are exact in binary, and few enough to tie and to land on a threshold.
EIGHTHS = st.integers(1, 8).map(lambda count: count / 8)
BLOCKS = st.lists(st.tuples(EIGHTHS, EIGHTHS, EIGHTHS), min_size=1, max_size=7).map(
    lambda rows: Scores([5] * len(rows), *map(list, zip(*rows, strict=True)))
)


def chosen(name, scores, threshold=0.9, **arguments):
    settings = Settings({"accept_rule": name} | {f"rule_args.{key}": value for key, value in arguments.items()})
    rule, places = rule_of(Request(0, Prompt(0, ""), settings), threshold), range(len(scores.token))
    return list(rule.choose(scores, places, places, History(0, int)).accepted)


def ranked(values):
    """From the least, and from the left on a tie."""
    return [index for _, index in sorted(zip(values, itertools.count()))]


@given(BLOCKS, EIGHTHS)
def test_the_three_thresholds_are_strict(scores, level):
    masks = range(len(scores.token))

    assert chosen("threshold", scores, level) == [i for i in masks if scores.confidence[i] > level]
    assert chosen("margin", scores, tau=level) == [i for i in masks if scores.margin[i] > level]
    assert chosen("entropy", scores, tau=level) == [i for i in masks if scores.entropy[i] < level]


@given(BLOCKS, st.integers(1, 9), st.sampled_from(["confidence", "margin", "entropy"]))
def test_top_k_takes_the_k_surest(scores, k, by):
    doubts = scores.entropy if by == "entropy" else [-value for value in getattr(scores, by)]

    assert chosen("top_k", scores, k=k, by=by) == sorted(ranked(doubts)[:k])


@given(BLOCKS, EIGHTHS)
def test_factor_takes_the_largest_n_under_its_bound(scores, f):
    order = ranked([-confidence for confidence in scores.confidence])
    fitting = [n for n in range(1, len(order) + 1) if (n + 1) * (1 - scores.confidence[order[n - 1]]) < 2 * f]

    assert chosen("factor", scores, f=2 * f) == sorted(order[: max(fitting, default=0)])


@given(BLOCKS, EIGHTHS)
def test_entropy_bound_takes_the_longest_run_within_gamma(scores, gamma):
    order = ranked(scores.entropy)
    runs = [[scores.entropy[index] for index in order[:n]] for n in range(1, len(order) + 1)]
    longest = max(len(run) for run in runs if sum(run) - max(run) <= gamma)

    assert chosen("entropy_bound", scores, gamma=gamma) == sorted(order[:longest])


def test_margin_and_entropy_are_those_of_the_distribution_and_only_on_request():
    row = torch.tensor([[0.2, 0.5, 0.3, 0.0]]).log()

    plain, full = (logits.greedy(row, Sampling(), measures) for measures in ((), ("margin", "entropy")))

    assert (plain.token, plain.margin, plain.entropy) == ([1], None, None)
    assert full.margin == pytest.approx([0.2])
    assert full.entropy == pytest.approx([-sum(p * math.log(p) for p in (0.2, 0.5, 0.3))])


def own(body, **arguments):
    """A case with a rule of its own. The body begins on line 3."""
    source = f"import numpy\ndef rule(block, **arguments):\n    {body}\n"
    return (
        CASE
        | {"accept_rule": "/far/rules.py:rule", "source": source}
        | {f"rule_args.{k}": v for k, v in arguments.items()}
    )


@pytest.mark.parametrize(
    "body",
    [
        "return block.confidence > arguments['tau']",
        "return numpy.where(block.confidence > arguments['tau'])",
        "block.confidence[:] -= arguments['tau']; return [i for i, c in enumerate(block.confidence) if c > 0] * 2",
    ],
)
def test_a_restatement_of_threshold_gives_its_samples_and_shares_all_its_blocks(tiny_models, body):
    driver = Driver(tiny_models / "dream")
    plain = driver.one("Hello", accept_threshold=0.6, **CASE)
    rows = driver.rows

    answers = driver.together([("Hello", own(body, tau=0.6)), ("Hello", CASE | {"accept_threshold": 0.6})])

    assert outcomes(answers) == outcomes([plain] * 2)
    assert (answers[0].accepted_at, answers[0].confidence) == (plain.accepted_at, plain.confidence)
    assert driver.rows == 2 * rows


def test_rules_in_one_batch_give_what_they_give_alone(tiny_models):
    cases = [CASE, CASE | {"accept_rule": "top_k", "rule_args.k": 3, "rule_args.by": "margin"}]
    cases += [CASE | {"accept_rule": "entropy_bound", "rule_args.gamma": 1.5}]
    cases += [own("try:\n        return block.entropy < 1.25\n    except Exception:\n        return []")]
    cases += [CASE | {"accept_rule": "entropy", "rule_args.tau": 1.25}]
    cases += [own("return block.confidence > 1 - block.step / 20") | {"buffer_size": size} for size in (1, 2, 3)]
    work = [(prompt, case) for prompt in ("Hi", "Sixteen letters.") for case in cases]

    together = outcomes(Driver(tiny_models / "dream").together(work))

    assert together == outcomes(Driver(tiny_models / "dream", **{"backend_args.share_forwards": False}).alone(work))
    assert together[3] == together[4], "a rule cannot swallow the request for a measure"
    assert len({repr(each) for each in together}) >= 12


def test_margin_and_entropy_are_computed_only_for_a_document_whose_rule_asks(tiny_models, monkeypatch):
    asked, greedy = [], logits.greedy
    monkeypatch.setattr(logits, "greedy", lambda *arguments: asked.append(set(arguments[-1])) or greedy(*arguments))
    driver = tiny(tiny_models, "dream")

    driver.together([("Hi", CASE), ("Hi", own("return block.confidence > 0.25"))])
    assert set().union(*asked) == set()
    driver.one("Hi", **own("return block.margin > 0.25"))
    assert set().union(*asked) == {"margin"}


@pytest.mark.parametrize("masked", [False, True])
def test_a_rule_sees_places_in_the_answer_and_the_number_of_the_forward(tiny_models, tmp_path, masked):
    if masked:
        write_masked_lm(tmp_path, "distilbert")
    driver = Driver(tmp_path) if masked else tiny(tiny_models, "llada")
    prompt = Prompt(0, "The quick brown fox", hide=Hide(6, 0)) if masked else "Hi"

    answer = driver.one(prompt, **own("return block.position // 2 == 3 - block.step"))

    assert answer.accepted_at[:6] == [3, 3, 2, 2, 1, 1]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1 / 0", "rules.py:3: the rule rule raised ZeroDivisionError"),
        ("raise SystemExit", "rules.py:3: the rule rule raised SystemExit"),
        ("return []\nimport not_installed", "rules.py:4: the rule rule raised ModuleNotFoundError"),
        ("pass", "rules.py:2: the rule rule returned None for 6 masks"),
        ("return block.confidence", "rules.py:2: the rule rule returned array(["),
        ("return [True]", "returned [True] for 6 masks"),
        ("return True", "returned True"),
        ("return [6]", "indices from 0 to 5"),
        ("return [-1]", "returned [-1]"),
        ("return [[0], [1, 2]]", "returned [[0], [1, 2]]"),
        ("return 'all'", "returned 'all'"),
    ],
)
def test_a_rule_that_raises_or_returns_nonsense_fails_only_its_own_requests(tiny_models, body, words):
    driver = tiny(tiny_models, "dream")

    broken, sound = driver.together([("Hi", own(body)), ("Hi", CASE)])

    assert words in broken.error
    assert outcomes([sound]) == outcomes([driver.one("Hi", **CASE)])


def test_a_trace_has_the_forwards_that_diffulex_recorded(tiny_models):
    traces = [t for t in TRACES if t["model"] == "dream" and t["finish_reason"] == "max_nfe_reached"]
    work = [(spell(trace["prompt_ids"]), trace["engine"] | trace["sampling"]) for trace in traces]
    whole = 0

    for answer, trace in zip(tiny(tiny_models, "dream").together(work), traces, strict=True):
        is_mask = [token == MASK for token in answer.output_ids]
        assert [each is None for each in answer.accepted_at] == [each is None for each in answer.confidence] == is_mask
        if answer.output_tokens == sum(trace["accepted_per_forward"]):  # else some came after an end token
            whole += 1
            assert [answer.accepted_at.count(n + 1) for n in range(answer.nfe)] == trace["accepted_per_forward"]
    assert whole >= 3
