"""What lm-eval lets pass in a task's prompts, though it spoils the score."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from raybench.errors import suggest
from raybench.records import Document
from raybench.tasks.protocol import TaskError
from raybench.tasks.tables import DataFiles


class WatchedSampler:
    """Stands in for a task's few-shot sampler, and keeps the examples of each prompt."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.drawn: list[Sequence[Any]] = []

    def sample(self, *arguments: Any, **options: Any) -> Sequence[Any]:
        self.drawn.append(self.sampler.sample(*arguments, **options))
        return self.drawn[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)


def own_answers(name: str, docs: Sequence[Any], examples: Sequence[Sequence[Any]]) -> Iterator[str]:
    if count := sum(doc in drawn for doc, drawn in zip(docs, examples, strict=False)):
        yield (
            f"{name}: {count} of {len(docs)} prompts hold their own answer, because the few-shot examples are drawn "
            "from the scored documents. Give the task a fewshot_split with other rows. If that is also its "
            "test_split, lm-eval keeps each document out of its own examples."
        )


def against_files(task: Any, files: DataFiles, documents: Sequence[Document]) -> Iterator[str]:
    """lm-eval takes the name of a column that is missing for the text itself, and an empty cell for an answer."""
    yield from dict.fromkeys(files.notices)
    name, columns = task.task_name, list(getattr(task, "features", ()))
    is_target_scored = task.config.process_results is None
    for key in ("doc_to_text", "doc_to_target") if is_target_scored else ("doc_to_text",):
        written = task.config[key]
        if isinstance(written, str) and re.fullmatch(r"[^\W\d][\w.-]*", written) and written not in columns:
            problem = f"{name}: its {key} is {written!r}, which is no column. {files.describe()}"
            if key == "doc_to_text" or written.lower() in (column.strip().lower() for column in columns):
                advice = f"{suggest(written, columns)} A header row must name the columns."
                raise TaskError(f"{problem} {advice}", "dataset_data_files")
            yield f"{problem} So that very word is the right answer to every document."
    path = files.splits.get(task.config.test_split or task.config.validation_split, ["its data"])[0]
    parts = {"prompt": [document.prompts[0].text for document in documents]}
    if is_target_scored:
        parts["target"] = [document.target for document in documents]
    for part, texts in parts.items():
        if empty := [number for number, text in enumerate(texts) if text.strip() in ("", "None")]:
            yield (
                f"{name}: the {part} is empty in {len(empty)} of {len(documents)} documents of {path}, first in "
                f"document {empty[0]}. Fill those cells in, or remove the rows."
            )
