"""Write distilbert.parquet: python -m benchmarks.search.record GSM8K_TEST_JSONL STORE."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq

import raybench
from benchmarks.search.replay import RECORDED


def record(questions: str, store: str) -> None:
    sweep = raybench.load_sweep(RECORDED.with_suffix(".yaml"), {"dataset_data_files": questions})
    results = raybench.run(sweep, store)
    measured = ["score", "output_tokens", "nfe"]
    rows = []
    for case in sorted(results.cases().to_pylist(), key=lambda case: not case["reference"]):
        samples = results.samples(case_ids=[case["case_id"]], columns=["doc_id", *measured]).sort_by("doc_id")
        rows.append({name: case[name] for name in results.swept} | samples.select(measured).to_pydict())
    pq.write_table(pa.Table.from_pylist(rows), RECORDED, compression="zstd")


if __name__ == "__main__":
    record(*sys.argv[1:])
