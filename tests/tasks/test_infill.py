import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybench import ConfigError
from raybench.config.settings import Settings
from raybench.records import Hide
from raybench.tasks.infill import Infill, read_texts
from raybench.tasks.protocol import Asked, Reply

TEXTS = ["The café opens at six.", "A line\u2028separator stays inside."]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("texts.jsonl", LINES.encode()),
        ("texts.JSONL", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("lines of json.txt", LINES.encode("utf-16")),
        ("texts.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
        ("texts.txt", ("\n" + " \r\n".join(TEXTS)).encode("utf-16")),
    ],
)
def test_texts_read_the_same_however_they_were_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_texts(tmp_path / name, "text") == TEXTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"text": "a"}\n{"question": "b"}', r":2: no 'text' field, only 'question'.*task_args.field"),
        (b'{"text": "a"}\n\n{"text": "b"', ":3: not JSON"),
        (b'{"text": 3}', ":1: 'text' is 3"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', ":2: not UTF-8"),
        (b"\n", "no texts"),
    ],
)
def test_a_bad_text_file_is_refused_with_its_line(tmp_path, data, message):
    (tmp_path / "texts.jsonl").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_texts(tmp_path / "texts.jsonl", "text")


@given(st.integers(1, 30), st.integers(0, 2**40), st.integers(0, 40))
def test_hidden_positions_are_distinct_ordered_and_seeded(count, seed, length):
    positions = list(range(1, length + 1))
    chosen = Hide(count, seed).choose(positions)
    assert chosen == sorted(set(chosen) & set(positions)) == Hide(count, seed).choose(positions)
    assert len(chosen) == min(count, length)


def test_the_score_is_the_share_of_tokens_that_come_back():
    from lm_eval.api.metrics import mean_stderr

    task = Infill(Settings())
    outputs = ([1, 2, 3, 4], [1, 9, 9, 9], [2, 1, 3, 4])
    graded = [task.grade(Asked("{}"), [Reply("", ids, [1, 2, 3, 4])]) for ids in outputs]

    assert [each.score for each in graded] == [1, 0.25, 0.5]
    results = task.aggregate([each.metrics for each in graded], final=True)
    assert list(results.values()) == pytest.approx([1.75 / 3, mean_stderr([1, 0.25, 0.5])])


def test_the_seed_changes_what_is_hidden_and_the_limit_does_not():
    def keys(limit, **arguments):
        return [document.key for document in Infill(Settings(arguments)).load(limit).documents]

    assert keys(3) == keys(None)[:3]
    assert not set(keys(3)) & set(keys(3, **{"task_args.seed": 1}))
