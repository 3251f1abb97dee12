"""The built-in `infill` task: hide a seeded set of tokens in each text, and count how many come back."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raybench.config import fields, schema
from raybench.config.settings import Settings
from raybench.config.text import read_text
from raybench.errors import ConfigError, suggest
from raybench.keys import int_key
from raybench.records import Hide
from raybench.tasks.protocol import Asked, DocumentMaker, Graded, Leaf, Loaded, Outline, Reply, TaskError

NAME = "infill"
OUTLINE = Outline([Leaf(NAME, infill=True, local=True, zero_shot=True)])

_TEXTS = Path(__file__).parent / "builtin" / "infill_texts.txt"
_ARGUMENTS: dict[str, tuple[Any, Any]] = {
    "hidden_tokens": (schema.Count, 16),
    "seed": (schema.Natural, 0),
    "field": (str, "text"),
}


class Infill:
    def __init__(self, settings: Settings) -> None:
        self._arguments = {name: default for name, (_, default) in _ARGUMENTS.items()}
        for name, value in settings.family("task_args").items():
            key = f"task_args.{name}"
            if name not in _ARGUMENTS:
                raise TaskError(f"infill has no argument {name!r}. {suggest(name, _ARGUMENTS)}", key)
            try:
                self._arguments[name] = fields.checked(_ARGUMENTS[name][0], value, key, NAME)
            except ConfigError as error:
                raise TaskError(str(error), key) from None
        for name in ("apply_chat_template", "system_instruction", "until", "think_end_token"):
            if settings[name]:
                raise TaskError(f"infill has no prompt or answer text for {name} to shape. Remove it.", name)
        if settings["score_metric"] not in (None, "accuracy", "accuracy,none"):
            raise TaskError("infill has only the metric accuracy. Remove score_metric.", "score_metric")
        files = settings["dataset_data_files"] or str(_TEXTS)
        if isinstance(files, dict):
            if settings["dataset_split"] not in files:
                split = settings["dataset_split"]
                raise TaskError(f"dataset_data_files has no split {split!r}. {suggest(split, files)}", "dataset_split")
            files = files[settings["dataset_split"]]
        self._files = [Path(file) for file in ([files] if isinstance(files, str) else files)]

    def load(self, limit: float | None) -> Loaded:
        texts = [text for file in self._files for text in read_texts(file, self._arguments["field"])]
        if limit is not None:
            texts = texts[: math.ceil(len(texts) * limit) if limit < 1 else int(limit)]
        maker = DocumentMaker()
        documents = []
        for doc_id, text in enumerate(texts):
            hide = Hide(self._arguments["hidden_tokens"], int_key(self._arguments["seed"], text))
            documents.append(maker.document(doc_id, [maker.prompt(text, hide=hide)], {"text": text}, text))
        return Loaded(documents, "infill-1")

    def prepare(self, count: int) -> None:
        pass

    def grade(self, asked: Asked, replies: Sequence[Reply]) -> Graded:
        (reply,) = replies
        if not reply.target_ids:
            raise ValueError("the engine hid no token of this text")
        right = sum(got == hidden for got, hidden in zip(reply.output_ids or (), reply.target_ids, strict=False))
        accuracy = right / len(reply.target_ids)
        return Graded(json.dumps({"accuracy,none": accuracy}), accuracy)

    def aggregate(self, graded: Sequence[str], *, final: bool) -> dict[str, Any]:
        scores = [json.loads(item)["accuracy,none"] for item in graded]
        mean = statistics.fmean(scores)
        spread = math.fsum((score - mean) ** 2 for score in scores)
        stderr = math.sqrt(spread / (len(scores) - 1) / len(scores)) if len(scores) > 1 else None
        return {"accuracy,none": mean, "accuracy_stderr,none": stderr}


def read_texts(path: Path, field: str) -> list[str]:
    """The texts of a JSON Lines file, a JSON list, or a file with one text a line."""
    content = read_text(path)
    lines = [(number, line.strip()) for number, line in enumerate(content.split("\n"), 1) if line.strip()]
    if not lines:
        raise ConfigError(f"{path}: no texts. Write one text a line, or JSON Lines with a {field!r} field.")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise ConfigError(f"{path}: infill does not read tables. Save one text a line as .txt, or JSON Lines.")
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    if is_json and lines[0][1].startswith("["):
        items = _parse(content, path, 1)
        return [_text(item, field, f"{path}: item {number}") for number, item in enumerate(items, 1)]
    if is_json or lines[0][1].startswith('{"'):
        return [_text(_parse(line, path, number), field, f"{path}:{number}") for number, line in lines]
    return [line for _, line in lines]


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ConfigError(f"{path}:{line}: not JSON ({error.msg}). Write one whole object on each line.") from None
    except RecursionError:
        raise ConfigError(f"{path}:{first_line}: nested too deeply. Write one flat object on each line.") from None


def _text(item: Any, field: str, place: str) -> str:
    if isinstance(item, dict):
        if field not in item:
            raise ConfigError(
                f"{place}: no {field!r} field, only {', '.join(map(repr, item)) or 'an empty object'}. "
                "Name the one to read in task_args.field."
            )
        item = item[field]
    if not isinstance(item, str) or not item.strip():
        raise ConfigError(f"{place}: {field!r} is {item!r}, but must be a text. Fill it in, or remove the entry.")
    return item.strip()
