"""Samples for which an earlier release counted forwards beyond `max_tokens` are put right by the next run."""

import json

import pytest

import raybench
from raybench.engines import lengths
from raybench.engines.decoding.walk import Walk

pytestmark = pytest.mark.usefixtures("in_process", "tasks_in_process")

SWEEP = {"backend": "torch", "model_path": "raybench/sums", "model_name": "llada", "decoding_strategy": "multi_bd"}
SWEEP |= {"dataset_name": "sums", "dataset_limit": 3, "exact_length": True, "buffer_size": 1, "block_size": 16}
SWEEP |= {"grid": {"max_tokens": [12, 160]}, "timing_rounds": 1}
COUNTS = ["output_ids", "nfe", "decode_nfe", "decode_tokens", "finish_reason", "score"]


@pytest.mark.parametrize(
    ("has_trace", "timing", "generated"), [(True, False, 0), (False, False, 3), (True, True, 3)], ids=str
)
def test_they_become_what_a_new_store_has_and_no_other_is_generated_again(
    tmp_path, monkeypatch, caplog, has_trace, timing, generated
):
    sweep, old = SWEEP | {"timing": timing}, tmp_path / "old"
    with monkeypatch.context() as patch:
        patch.setattr(lengths, "is_full", lambda *_: False)
        if not has_trace:
            patch.setattr(Walk, "_trace", lambda *_: (None, None))
        before = raybench.run(sweep, old).samples(columns=COUNTS)
    (path,) = old.glob("runs/*.json")
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "ends_when_full"}))
    right = raybench.run(sweep, tmp_path / "new").samples(columns=COUNTS)
    assert "`run` corrects those samples" in " ".join(raybench.plan(sweep, old).notices)

    results = raybench.run(sweep, old)

    assert results.samples(columns=COUNTS) == right != before
    assert results.runs()[-1]["samples_generated"] == generated
    assert raybench.run(sweep, old).runs()[-1]["samples_generated"] == 0
    assert caplog.text.count("counted forwards for tokens beyond max_tokens") == 1
