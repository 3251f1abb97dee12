"""When each token of an answer was accepted, and where two answers to one document parted."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from raybench import records
from raybench.analysis.rows import CaseRow, Row, describe
from raybench.analysis.selection import find_case
from raybench.config.strategies import is_on_a_canvas
from raybench.engines import weights
from raybench.engines.decoding.acceptance import THRESHOLD
from raybench.engines.decoding.families import threshold_of
from raybench.engines.decoding.schedule import SCHEDULE, fills_first_position_alone
from raybench.errors import ConfigError
from raybench.store.results import Results
from raybench.store.schema import CONFIDENCE_STEPS

COLUMNS = (
    *("case_id", "doc_id", "repeat", "raw_text", "output_ids", "target_ids", "accepted_at", "confidence"),
    *("input_tokens", "nfe", "decode_nfe", "score", "finish_reason", "error"),
)
"""Those of a sample that a trace is made of."""
log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Token:
    position: int
    """In the answer, from 0."""
    id: int
    text: str
    forward: int | None
    """None for a mask that was never filled."""
    confidence: float | None


@dataclass(frozen=True)
class Trace:
    case: CaseRow
    sample: Row
    tokens: list[Token]
    described: str = ""
    """The case's swept values."""

    @property
    def prefill_forwards(self) -> int:
        return int(self.sample["nfe"] - self.sample["decode_nfe"])

    def account(self, position: int) -> str:
        """What stands at a position, and how it got there."""
        if position >= len(self.tokens):
            has_end_token = position == len(self.tokens) and self.sample["finish_reason"] == records.EOS
            return "has its end token there" if has_end_token else "ends before that position"
        token = self.tokens[position]
        if token.forward is None:
            return "never filled that position"
        return (
            f"accepted {token.text!r} at forward {token.forward} with confidence {token.confidence:.3f}, "
            f"{self.reason(token)}"
        )

    def reason(self, token: Token) -> str:
        """The rule that let an accepted token through. A block that accepts nothing has its surest mask forced."""
        settings = self.case.settings
        is_first_of_block = token.position % settings["block_size"] == 0
        if is_on_a_canvas(settings) and fills_first_position_alone(settings) and is_first_of_block:
            return "as the first position of its block, which Dream fills first when it has a cache"
        if settings["accept_rule"] == SCHEDULE:
            return "as one of the surest masks of its block, by the schedule"
        if settings["accept_rule"] != THRESHOLD:
            arguments = ", ".join(f"{name}={value}" for name, value in settings.family("rule_args").items())
            rule = f"by the rule {settings['accept_rule'].rpartition(':')[2]}({arguments})"
            return f"{rule}, or forced as the surest mask of its block" if self._may_be_forced(token) else rule
        level = threshold_of(settings)
        if self._may_be_forced(token) and (token.confidence or 0) <= level:
            return f"forced as the surest mask of its block, since none was above accept_threshold {level:g}"
        if self._may_be_forced(token) and (token.confidence or 0) - 1 / CONFIDENCE_STEPS < level:
            return f"too close to accept_threshold {level:g} to tell whether it passed or was forced"
        return f"above accept_threshold {level:g}"

    def _may_be_forced(self, token: Token) -> bool:
        """A forced token is the only one that its forward accepted in its block."""
        size = self.case.settings["block_size"]
        # Blocks are counted from the prompt's start where it is prefilled, and otherwise from the first gap.
        first = self.sample["input_tokens"] if self.prefill_forwards else 0
        block = (first + token.position) // size
        return [(first + t.position) // size for t in self.tokens if t.forward == token.forward].count(block) == 1


@dataclass(frozen=True)
class Parting:
    forward: int
    position: int


def read_trace(results: Results, case_prefix: str, doc_id: int, repeat: int) -> Trace:
    """Of one sample, which then also has its `prompt`."""
    cases = {row["case_id"]: row for row in results.cases().to_pylist()}
    case = CaseRow(cases[find_case(case_prefix, cases, results.files.label)])
    name = f"case {case.place}"
    if case["members"]:
        raise ConfigError(f"{name} is the group {case['task']}. Give one of its tasks' cases, from `raybench show`.")
    is_wanted = (pc.field("doc_id") == doc_id) & (pc.field("repeat") == repeat)
    pieces = results.sample_pieces(case_ids=[case["case_id"]], columns=[*COLUMNS, "prompt"])
    sample = next((sample for piece in pieces for sample in piece.filter(is_wanted).to_pylist()), None)
    if sample is None or (sample["error"] and sample["output_ids"] is None):
        why = sample["error"].partition("\n")[0] if sample else "`raybench show --samples` lists those that it has."
        which = f"document {doc_id}" + (f", repeat {repeat}" if repeat else "")
        raise ConfigError(f"{name} has no answer to {which}: {why}")
    found = trace_of(case, sample)
    if found is None:
        raise ConfigError(
            f"{name} has no trace of document {doc_id}. The torch backend records one, and so does diffulex for the "
            "models that docs/decoding.md lists. For a sample that is older than traces, run the sweep with --fresh."
        )
    return replace(found, described=describe(case, results.swept))


def trace_of(case: CaseRow, sample: Row) -> Trace | None:
    """None for a sample whose engine did not tell, or that was stored before traces were."""
    if sample["accepted_at"] is None:
        return None
    entries = zip(sample["output_ids"], _spelt(case, sample), sample["accepted_at"], sample["confidence"], strict=True)
    tokens = [
        Token(position=position, id=token_id, text=text, forward=forward, confidence=confidence)
        for position, (token_id, text, forward, confidence) in enumerate(entries)
    ]
    return Trace(case, sample, tokens)


def parting(first: Trace, second: Trace) -> Parting | None:
    """The first forward that accepted something in one answer and not in the other, and the leftmost such position.

    Tokens from the end token on are not stored, so a difference among them alone cannot be seen.
    """
    differences = []
    for ours, theirs in zip(first.tokens, second.tokens, strict=False):
        if (ours.id, ours.forward) != (theirs.id, theirs.forward):
            forwards = [token.forward for token in (ours, theirs) if token.forward is not None]
            differences += [(min(forwards), ours.position)] if forwards else []
    shorter, longer = sorted((first.tokens, second.tokens), key=len)
    if len(longer) > len(shorter) and (forward := longer[len(shorter)].forward) is not None:
        differences.append((forward, len(shorter)))
    return Parting(*min(differences)) if differences else None


def _spelt(case: CaseRow, sample: Row) -> list[str]:
    """The store has ids, and the tokenizer may be elsewhere, or have changed since."""
    settings = case.settings
    decode = _decoder(settings["tokenizer_path"] or settings["model_path"])
    real = [token for token, forward in zip(sample["output_ids"], sample["accepted_at"], strict=True) if forward]
    if decode is None or (sample["target_ids"] is None and not decode(real).startswith(sample["raw_text"])):
        return [f"<{token}>" for token in sample["output_ids"]]
    return spell_ids(case, sample["output_ids"])


def spell_ids(case: CaseRow, ids: list[int]) -> list[str]:
    settings = case.settings
    decode = _decoder(settings["tokenizer_path"] or settings["model_path"]) if ids else None
    if decode is None:
        return [f"<{token}>" for token in ids]
    # Many tokenizers drop the space before a text's first word, so each token is spelt after itself.
    return [decode([token, token]).removeprefix(decode([token])) or decode([token]) for token in ids]


@cache
def _decoder(name: str) -> Callable[[list[int]], str] | None:
    try:
        tokenizer = _tokenizer(weights.locate(name, download=False, weights=False))
    except ConfigError:
        log.info(f"the tokenizer of {name} is not on this machine, so tokens are shown by their ids.")
        return None
    return lambda ids: str(tokenizer.decode(ids, skip_special_tokens=False))


def _tokenizer(folder: Path) -> Any:
    if (folder / "tokenizer.json").exists():
        import tokenizers  # seconds quicker to import than transformers

        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    from raybench.engines.torch import tokenizer

    return tokenizer.load(folder, masked_lm=False, trust_remote_code=False).backend_tokenizer
