"""Evaluation items a second from `MixedDataset`, beside a plain implementation of the same layout."""

import json
import random
import time
from pathlib import Path
from typing import Any

from benchmarks.common import folder_from, scratch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CAPACITY = 16


class Plain:
    """Lists the other tools for each item, and tokenizes what it drew in one call."""

    def __init__(self, path: Path) -> None:
        from transformers import AutoTokenizer

        content = json.loads(path.read_text())
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.tools = {tool["id"]: tool["description"] for tool in content["tools"]}
        self.samples = content["samples"]

    def __getitem__(self, index: int) -> dict[str, Any]:
        import torch

        sample = self.samples[index]
        others = [tool for tool in self.tools if tool not in sample["tools"]]
        offered = sample["tools"] + random.Random(42 + index).sample(others, CAPACITY - len(sample["tools"]))
        texts = [sample["instruction"], *(self.tools[tool] for tool in offered)]
        encoded = self.tokenizer(texts, max_length=128, padding="max_length", truncation=True, return_tensors="pt")
        ids, mask = encoded["input_ids"], encoded["attention_mask"]
        correct = torch.tensor([tool in sample["tools"] for tool in offered])
        return {
            "inst_ids": ids[0],
            "inst_mask": mask[0],
            "tool_ids": ids[1:],
            "tool_mask": mask[1:],
            "correct_tool_mask": correct,
        }


def run() -> dict[str, Any]:
    from raybench.tasks import MixedDataset

    content = json.loads((folder_from("RAYBENCH_TEST_DATA") / "metatool/tools.json").read_text())
    own, items, results = content["tools"], len(content["samples"]), {}
    for count in (199, 20_000):
        tools = [
            {"id": n, "description": own[n % len(own)]["description"] + " (variant)" * (n >= len(own))}
            for n in range(count)
        ]
        with scratch() as folder:
            path = folder / "tools.json"
            path.write_text(json.dumps(content | {"tools": tools}))
            row = {}
            for name, make in (
                ("plain", Plain),
                ("raybench", lambda path: MixedDataset(MODEL, "test", path, CAPACITY, 42)),
            ):
                start = time.perf_counter()
                data = make(path)
                loaded = time.perf_counter()
                for index in range(items):
                    data[index]
                row[f"{name}_items_per_s"] = round(items / (time.perf_counter() - loaded))
                row[f"{name}_load_s"] = round(loaded - start, 2)
        results[f"{count}_tools"] = row | {"speedup": round(row["raybench_items_per_s"] / row["plain_items_per_s"], 1)}
    return results
