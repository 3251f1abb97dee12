"""What a plan learns of its tasks from the task workers, and how each model's answers to them are cut."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from raybench.config import fields, tokenizer_files
from raybench.config.settings import Settings
from raybench.config.tokenizer_files import SpecialTokens
from raybench.engines import weights
from raybench.engines.contradictions import CheckpointFiles
from raybench.engines.protocol import Backend, SettingError
from raybench.errors import Missing
from raybench.keys import text_key
from raybench.planner.case import Case
from raybench.records import Trim
from raybench.tasks.pool import TaskPool
from raybench.tasks.protocol import Leaf, Loaded, Outline, TaskError, TaskRef, TaskSpec

_CHOOSING = fields.SHAPES_TASK | {"dataset_name", "backend", "model_path", "tokenizer_path"}
_NO_TOKENS = SpecialTokens([], [], {}, None, False)


class Tasks:
    """Each question is asked once. With `lenient`, nothing is downloaded."""

    def __init__(
        self, pool: TaskPool, notices: dict[str, None], *, lenient: bool, special_tokens: dict[str, Any] | None
    ) -> None:
        self.outlines: dict[TaskSpec, Outline] = {}
        self.special_tokens = dict(special_tokens or {})
        self._pool = pool
        self._notices = notices
        self._lenient = lenient
        self._may_download = not lenient and special_tokens is None
        self._asked_for: set[str] = set()
        """The hub is asked for each name once."""
        self._specs: dict[str, TaskSpec] = {}
        self._leaves: dict[TaskRef, Leaf] = {}
        self._loaded: dict[tuple[TaskRef, Any], Loaded | None] = {}
        self._trimmed: dict[tuple[Any, ...], Loaded] = {}

    def spec_of(
        self,
        name: str,
        values: dict[str, Any],
        settings: Settings,
        backend: Backend,
        tolerating: Callable[[], AbstractContextManager[None]],
    ) -> TaskSpec:
        """For one name in a point's `dataset_name`. `values` are those of its settings that are not the common ones."""
        key = repr([name, *((setting, values[setting]) for setting in _choosing(tuple(values)))])
        if key not in self._specs:
            spec = TaskSpec.of(name, settings, self._template_folder(settings, backend))
            if spec not in self.outlines:
                self.outlines[spec] = Outline([Leaf(spec.name)])
                with tolerating():
                    self.outlines[spec] = self._pool.call("outline", spec)
                self._leaves |= {TaskRef(spec, leaf.name): leaf for leaf in self.outlines[spec].leaves}
                self._notices.update(dict.fromkeys(self.outlines[spec].notices))
            self._specs[key] = spec
        return self._specs[key]

    def leaf_of(self, ref: TaskRef) -> Leaf:
        return self._leaves[ref]

    def _template_folder(self, settings: Settings, backend: Backend) -> str | None:
        if not settings["apply_chat_template"]:
            if settings.template_arguments():
                notice = "chat_template_args and enable_thinking have no effect without apply_chat_template: true."
                self._notices[notice] = None
            return None
        if not backend.loads_weights or backend.takes_text:
            return None
        if settings.template_arguments().get("enable_thinking") and not settings["think_end_token"]:
            raise SettingError(
                'enable_thinking needs think_end_token, such as "</think>", or the reasoning would be scored. Add it.',
                *("enable_thinking", "chat_template_args"),
            )
        name: str = settings["tokenizer_path"] or settings["model_path"]
        with contextlib.suppress(Missing):
            return str(weights.locate(name, download=not self._lenient, weights=False))
        return name

    def load(self, ref: TaskRef, limit: float | None) -> Loaded | None:
        """None where the data would have to be downloaded, or could not be loaded before."""
        if (ref, limit) not in self._loaded:
            self._loaded[ref, limit] = None
            if self._leaves[ref].local or not self._lenient:
                self._loaded[ref, limit] = loaded = self._pool.call("load", ref, limit)
                self._notices.update(dict.fromkeys(loaded.notices))
        return self._loaded[ref, limit]

    def documents(self, case: Case) -> Loaded | None:
        settings = case.settings
        keeps_tokens = case.backend.keeps_special_tokens(settings)
        key = (case.ref, settings["dataset_limit"], case.model, bool(settings["add_bos_token"]), keeps_tokens)
        if key not in self._trimmed:
            loaded = self.load(case.ref, settings["dataset_limit"])
            if loaded is None:
                return None
            has_tokens = keeps_tokens and not self._leaves[case.ref].infill
            tokens = self._tokens_of(settings) if has_tokens else _NO_TOKENS
            trim = Trim(_think_end(settings, tokens), tuple(tokens.ends), tuple(tokens.special))
            is_bos_first = tokens.bos is not None and loaded.documents[0].prompts[0].text.startswith(tokens.bos)
            adds_bos = case.backend.loads_weights and (tokens.adds_bos or settings["add_bos_token"])
            encoding = "one BOS" if is_bos_first and adds_bos else ""
            # Models with the same tokens share one copy.
            alike = (case.ref, settings["dataset_limit"], trim, encoding)
            if alike not in self._trimmed:
                self._trimmed[alike] = _trimmed(loaded, tuple(settings["until"] or ()), trim, encoding)
            self._trimmed[key] = self._trimmed[alike]
        return self._trimmed[key]

    def _tokens_of(self, settings: Settings) -> SpecialTokens:
        model, tokenizer = settings["model_path"], settings["tokenizer_path"] or settings["model_path"]
        key = model if tokenizer == model else f"{model} with {tokenizer}"
        if key not in self.special_tokens:
            folder = self._folder(tokenizer)
            if folder is None:
                if not self._lenient:
                    notice = (
                        f"the tokenizer of {tokenizer} is not on this machine, so special tokens stay in the answers "
                        "that are scored. Point tokenizer_path at a copy of it, with generation_config.json."
                    )
                    self._notices[notice] = None
                return _NO_TOKENS
            self.special_tokens[key] = tokenizer_files.special_tokens(folder, self._folder(model) or folder)
        return SpecialTokens(*self.special_tokens[key])

    def checkpoint_files(self, model: tuple[Any, ...]) -> CheckpointFiles | None:
        """For a `Case.model`. None if its folder is not here."""
        _, name, tokenizer, adapter = model[:4]
        if (folder := self._folder(name)) is None:
            return None
        return CheckpointFiles(folder, self._folder(tokenizer or name), self._folder(adapter) if adapter else None)

    def _folder(self, name: str) -> Path | None:
        may_download = self._may_download and name not in self._asked_for
        self._asked_for.add(name)
        with contextlib.suppress(Missing):
            return weights.locate(name, download=may_download, weights=False)
        return None


def _think_end(settings: Settings, tokens: SpecialTokens) -> str | None:
    written: str | None = settings["think_end_token"]
    if written is None or not written.isdigit():
        return written
    if written not in tokens.added:
        raise TaskError(
            f"think_end_token {written} is not the id of an added token in a tokenizer that raybench can read. "
            'Write its text, such as "</think>".',
            "think_end_token",
        )
    return tokens.added[written]


def _trimmed(loaded: Loaded, until: tuple[str, ...], trim: Trim, encoding: str) -> Loaded:
    """Scores are stored under the scorer's key, so all that changes the scored text enters it."""
    if not until and trim == Trim():
        return loaded
    documents = []
    for document in loaded.documents:
        prompts = (replace(p, until=tuple(dict.fromkeys(until + p.until)), trim=trim) for p in document.prompts)
        documents.append(replace(document, prompts=tuple(prompts)))
    scorer_key = text_key(loaded.scorer_key, until, trim.to_json())
    return replace(loaded, documents=documents, scorer_key=scorer_key, encoding=encoding)


@cache
def _choosing(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name.partition(".")[0] in _CHOOSING)
