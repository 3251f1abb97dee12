"""The functions of the lm-eval task `tool_selection`."""

import re
from pathlib import Path
from typing import Any

import datasets

from raybench.config import fields, schema
from raybench.errors import ConfigError
from raybench.tasks.protocol import TaskError
from raybench.tasks.tools.tool_set import ToolSet

_SHIPPED = Path(__file__).parents[1] / "builtin" / "tools.json"
# The first list of numbers: "3", "3, 12", "Tools 3 and 12", "[3] & [12]". What follows may quote a description.
_NUMBERS = re.compile(r"\d+(?:(?:[ ,;&+#()\[\]*]|and|tools?)+\d+)*", re.IGNORECASE)


def load(data_files: Any = None, tool_capacity: Any = 16, seed: Any = 42, **_: Any) -> dict[str, datasets.Dataset]:
    if isinstance(data_files, dict):
        data_files = data_files.get("test")
    elif data_files is None:
        data_files = str(_SHIPPED)
    if not isinstance(data_files, str):
        raise TaskError("tool_selection reads one file, because tool ids are local to it.", "dataset_data_files")
    tools = ToolSet.read(Path(data_files))
    name = "task_args.seed"
    try:
        seed = fields.checked(int, seed, name, "tool_selection")
        name = "task_args.tool_capacity"
        capacity = fields.checked(schema.Count, tool_capacity, name, "tool_selection")
        tools.check_capacity(capacity)
    except ConfigError as error:
        raise TaskError(str(error), name) from None
    documents = []
    for index, instruction in enumerate(tools.instructions):
        offered = tools.candidates(index, capacity, seed)
        documents.append(
            {
                "instruction": instruction,
                "candidates": [tools.descriptions[tool] for tool in offered],
                "correct": [number for number, tool in enumerate(offered, 1) if tool in tools.correct[index]],
            }
        )
    return {"test": datasets.Dataset.from_list(documents)}


def doc_to_text(doc: dict[str, Any]) -> str:
    listing = "".join(f"{number}. {' '.join(text.split())}\n" for number, text in enumerate(doc["candidates"], 1))
    return (
        f"Tools:\n{listing}\nRequest: {doc['instruction'].strip()}\n\n"
        "Which of the tools does the request need? Answer with their numbers only, separated by commas.\nAnswer:"
    )


def doc_to_target(doc: dict[str, Any]) -> str:
    return ", ".join(map(str, doc["correct"]))


def process_results(doc: dict[str, Any], results: list[str]) -> dict[str, float]:
    found = _NUMBERS.search(results[0])
    chosen = {int(number[:9]) for number in re.findall(r"\d+", found[0])} if found else set()
    if not all(1 <= number <= len(doc["candidates"]) for number in chosen):
        chosen = set()
    correct = set(doc["correct"])
    metrics = {
        "accuracy": float(chosen == correct),
        "precision": len(chosen & correct) / len(chosen) if chosen else 0.0,
        "recall": len(chosen & correct) / len(correct),
        "unreadable": float(not chosen),
    }
    # lm-eval averages a metric over the documents that report it.
    group = len(correct) if len(correct) <= 2 else "other"
    return metrics | {f"{name}_{group}": value for name, value in metrics.items()}
