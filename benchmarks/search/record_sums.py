"""Write sums_8.parquet or sums_32.parquet: python -m benchmarks.search.record_sums BLOCK_SIZE.

A table has a row for each document. Beside each run's score and counts it keeps which runs need each block, so that
a replay knows the `rows_run` of any set of runs on that document.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybench
from benchmarks.search.recorded import SWEEP, path_of
from raybench.config.settings import Settings
from raybench.engines import Request, Seat
from raybench.engines.decoding.block_walk import BlockWalk
from raybench.engines.decoding.tree import Node
from raybench.engines.torch.backend import TorchBackend
from raybench.planner.planner import Planner
from raybench.records import Document
from raybench.tasks.pool import TaskPool

_DOCUMENTS_AT_ONCE = 8
_ANSWER = re.compile(r"#### (\d+)")


class Recorder:
    def __init__(self, runs: list[Settings]) -> None:
        self._runs = runs
        self._engine = TorchBackend().start(runs[0], Seat())
        self._needed: dict[int, set[Node]] = defaultdict(set)
        """By request."""
        choose = BlockWalk._needed

        def noted(walk: BlockWalk, nodes: list[Node], base: Node) -> Node | None:
            if node := choose(walk, nodes, base):
                self._needed[walk.request.id].update(node.lineage())
            return node

        BlockWalk._needed = noted

    def rows(self, documents: list[Document]) -> list[dict[str, Any]]:
        runs, answers = len(self._runs), {}
        for place, document in enumerate(documents):
            for number, settings in enumerate(self._runs):
                self._engine.submit(Request(place * runs + number, document.prompts[0], settings))
        while len(answers) < len(documents) * runs:
            answers |= {answer.request_id: answer for answer in self._engine.step()}
        found = []
        for place, document in enumerate(documents):
            own = [answers[place * runs + number] for number in range(runs)]
            results = (_ANSWER.search(document.prompts[0].cut(answer.text)) for answer in own)
            found.append(
                {
                    "correct": [bool(result) and result[1] == document.target for result in results],
                    "output_tokens": [answer.output_tokens for answer in own],
                    "nfe": [answer.nfe for answer in own],
                    **_sharing([self._needed.pop(answer.request_id) for answer in own]),
                }
            )
        return found


def _sharing(needed: list[set[Node]]) -> dict[str, list[Any]]:
    """Each set of runs, as bits, and the rows of the blocks that just those runs need."""
    sharers: dict[Node, np.ndarray] = defaultdict(lambda: np.zeros(len(needed), bool))
    for number, nodes in enumerate(needed):
        for node in nodes:
            sharers[node][number] = True
    rows: Counter[bytes] = Counter()
    for node, flags in sharers.items():
        rows[np.packbits(flags).tobytes()] += len(node.tokens)
    return {"sharers": sorted(rows), "rows": [rows[bits] for bits in sorted(rows)]}


def record(block_size: int) -> None:
    sweep = raybench.load_sweep(SWEEP, {"block_size": block_size})
    with TaskPool(1) as pool:
        planner = Planner(sweep, pool)
        cases = planner.add_grid()
        documents = list(planner.documents(cases[0]).documents)
    runs = {}
    for case in sorted(cases, key=lambda case: not case.is_reference):
        runs.setdefault(case.behaviour, case)
    recorder = Recorder([case.settings for case in runs.values()])
    rows = []
    for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        rows += recorder.rows(documents[start : start + _DOCUMENTS_AT_ONCE])
        print(f"{len(rows):,} of {len(documents):,} documents of {len(runs)} runs", end="\r", file=sys.stderr)
    table = pa.Table.from_pylist(rows, metadata={"runs": json.dumps([c.params(sweep.swept) for c in runs.values()])})
    pq.write_table(table, path_of(block_size), compression="zstd", compression_level=19)


if __name__ == "__main__":
    record(int(sys.argv[1]))
