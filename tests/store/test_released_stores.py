"""A store of each release opens whole. The folders beside this file are never written again."""

import json
import os
import shutil
from pathlib import Path

import pytest

import raybench
from raybench.keys import joined_key
from raybench.store import schema
from raybench.store.files import Files
from raybench.store.marker import Marker

RELEASED = Path(__file__).parent / "released"
SAMPLE_COLUMNS = ["case_id", "doc_id", "repeat", "text", "output_ids", "score", "nfe", "finish_reason", "error"]


@pytest.mark.parametrize("name", ["format-1-f8ae3de", *(f"format-{n}" for n in range(1, schema.FORMAT + 1))])
def test_a_released_store_reads_the_same_and_resumes_without_generating(name, tmp_path):
    folder = shutil.copytree(RELEASED / name, tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())

    def contents(results):
        cases = results.cases().select(list(expected["cases"][0])).to_pylist()
        return {"cases": cases, "samples": results.samples(columns=list(expected["samples"][0])).to_pylist()}

    assert contents(raybench.open_results(folder / "store")) == expected
    resumed = raybench.run(folder / "sweep.yaml", folder / "store")
    assert contents(resumed) == expected
    assert resumed.runs()[-1]["samples_generated"] == 0


def test_a_released_store_is_extended_and_its_parts_merge_with_those_that_have_newer_columns(tmp_path, in_process):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "copy")
    columns = [*SAMPLE_COLUMNS, "accepted_at", "confidence"]
    before = raybench.open_results(folder / "store").samples(columns=columns)
    assert (
        before["confidence"].null_count
        == len(raybench.open_results(folder / "store").samples(columns=["confidence"]))
        > 0
    )

    for seed in (1, 2):
        raybench.run(
            {"backend": "simulated", "dataset_name": "infill", "dataset_limit": 2, "temperature": seed},
            folder / "store",
        )

    assert not {path.name for path in RELEASED.glob("format-1/store/samples/*")} & set(
        os.listdir(folder / "store/samples")
    )
    assert raybench.open_results(folder / "store", sweep="f92ab9d1").samples(columns=columns) == before


def test_the_notes_that_format_1_keeps_among_its_salts_are_read_and_written_as_they_were(tmp_path):
    written = {"a": "run", "first key of b": "c", "first files of c": "one", "last files of c": "two"}
    marker = Marker(Files(tmp_path), {"salts": written})

    assert marker.salts == {"a": "run"} and marker.content()["salts"] == written
    assert [marker.notes.stored_key("b", files) for files in (None, "one")] == [joined_key("c", "two"), "c"]
