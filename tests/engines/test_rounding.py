"""`--verify` tells rounding from a fault, on the torch backend with planted differences in its scores."""

import logging

import pytest

import raybench
from raybench.engines import logits
from raybench.engines.decoding.rounding import Acceptance, Account, Disagreement, Run, Weighing
from raybench.engines.decoding.scores import Scores
from raybench.engines.torch.backend import TorchBackend
from tests.kit.make_tiny_models import VOCAB

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def sweep_of(bench, published):
    def make(dtype, **more):
        engine = published("llada", dtype=dtype, vocabulary=VOCAB) | {"backend": "torch", "block_size": 8}
        task = {"dataset_name": "sums", "include_path": str(bench.tasks), "dataset_limit": 4, "max_tokens": 48}
        return engine | task | {"accept_threshold": 0.5, "buffer_size": 2, "max_nfe": 99, "ignore_eos": True} | more

    return make


def store_with_lower_confidences(sweep, store, by):
    greedy = logits.greedy

    def lowered(*arguments):
        scores = greedy(*arguments)
        scores.confidence = [confidence - by for confidence in scores.confidence]
        return scores

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logits, "greedy", lowered)
        raybench.run(sweep, store)


@pytest.mark.parametrize("rule", [{}, {"accept_rule": "factor", "rule_args": {"f": 1.5}}], ids=["threshold", "rule"])
def test_a_difference_within_the_dtypes_rounding_is_counted_and_passes(sweep_of, bench, caplog, rule):
    sweep = sweep_of("bfloat16", **rule)
    store_with_lower_confidences(sweep, bench.store, by=0.04)

    with caplog.at_level(logging.INFO):
        raybench.run(sweep, bench.store, verify=True)

    assert "more parted at a decision within the dtype's rounding" in caplog.text


@pytest.mark.parametrize(("dtype", "by"), [("bfloat16", 0.3), ("float32", 0.04)])
def test_a_greater_difference_is_a_fault(sweep_of, bench, dtype, by):
    sweep = sweep_of(dtype)
    store_with_lower_confidences(sweep, bench.store, by)

    with pytest.raises(raybench.RunError, match="not by rounding: at forward"):
        raybench.run(sweep, bench.store, verify=True)


def test_a_false_claim_that_two_rules_are_equal_is_no_rounding(sweep_of, bench, monkeypatch):
    simplify = TorchBackend.simplify
    monkeypatch.setattr(TorchBackend, "simplify", lambda *given: simplify(*given) | {"rule_args.k": None})

    with pytest.raises(raybench.RunError, match="4 of 8 samples differ"):
        raybench.run(sweep_of("bfloat16", accept_rule="top_k", grid={"rule_args.k": [1, 3]}), bench.store, verify=True)


@pytest.mark.parametrize(("after_the_end", "is_rounding"), [(0.89, True), (0.5, False)])
def test_a_close_decision_that_a_stored_trace_cannot_show_explains_another_nfe(after_the_end, is_rounding):
    """The answer is one token. Then come the end token, and a mask that takes a second forward here."""
    first = Weighing(1, [0, 1, 2], Scores([5, 98, 98], [0.99, 0.99, after_the_end], [0.9, 0.9, 0.4]), [0, 1])
    second = Weighing(2, [2], Scores([98], [0.99], [0.9]), [0])
    ours = Account(output_ids=[5], nfe=2, finish_reason="eos", choices=[first, second], threshold=0.9, tolerance=1 / 16)
    stored = Run(output_ids=[5], nfe=1, finish_reason="eos", accepted={0: Acceptance(1, 5, 0.99)}, is_cut=True)

    if is_rounding:
        assert ours.parted_by_rounding(stored)
    else:
        with pytest.raises(Disagreement, match="nfe differs"):
            ours.parted_by_rounding(stored)
