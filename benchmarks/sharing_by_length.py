"""How the share of forwards that the 48 cases have in common falls as their outputs get longer."""

from typing import Any

import raybench
from benchmarks.common import ROOT, scratch
from benchmarks.sharing import COMMON, GRID

LENGTHS = (8, 16, 32, 64)
DOCUMENTS = 4
TEXTS_PER_DOCUMENT = 3


def run() -> dict[str, Any]:
    texts = (ROOT / "raybench/tasks/builtin/infill_texts.txt").read_text().splitlines()
    documents = [" ".join(texts[start::DOCUMENTS][:TEXTS_PER_DOCUMENT]) for start in range(DOCUMENTS)]
    figures = {}
    with scratch() as folder:
        (folder / "texts.txt").write_text("\n".join(documents))
        for length in LENGTHS:
            own = {"dataset_data_files": str(folder / "texts.txt"), "task_args": {"hidden_tokens": length}}
            results = raybench.run(COMMON | own | {"grid": GRID}, folder / str(length))
            asked, ran = sum(results.cases()["nfe"].to_pylist()), results.runs()[0]["forwards_run"]
            figures[f"{length}_tokens"] = {"of_all_cases": asked, "run": ran, "ratio": round(asked / ran, 1)}
    return figures
