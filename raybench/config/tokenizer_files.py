"""What a checkpoint's JSON files say of its special tokens. Reading them needs neither transformers nor its code."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from raybench.config.checkpoint import read_json

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "sep_token", "cls_token")


class SpecialTokens(NamedTuple):
    """Plain values only: a sweep's record keeps them as JSON, for scoring again without the checkpoint."""

    ends: list[str]
    """The tokenizer's EOS, and those of generation_config.json."""
    special: list[str]
    added: dict[str, str]
    """The text of each added token, special or not, by its id."""
    bos: str | None
    adds_bos: bool
    """Whether encoding a text puts the BOS token before it."""


def named_tokens(folder: Path) -> dict[str, str]:
    described = _described(folder)
    return {role: _text(described[role]) for role in _ROLES if described.get(role)}


def special_tokens(tokenizer: Path, model: Path) -> SpecialTokens:
    described, whole, named = _described(tokenizer), read_json(tokenizer / "tokenizer.json"), named_tokens(tokenizer)
    entries = {str(number): {"content": text} for text, number in read_json(tokenizer / "added_tokens.json").items()}
    entries |= {str(entry["id"]): entry for entry in whole.get("added_tokens") or ()}
    entries |= described.get("added_tokens_decoder") or {}
    added = {number: entry["content"] for number, entry in entries.items()}
    special = {*named.values(), *(entry["content"] for entry in entries.values() if entry.get("special"))}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = described.get(key) or ()
        special.update(map(_text, listed.values() if isinstance(listed, dict) else listed))
    generation = read_json(model / "generation_config.json") or read_json(model / "config.json")
    eos_ids = generation.get("eos_token_id")
    ends = [added.get(str(number)) for number in (eos_ids if isinstance(eos_ids, list) else [eos_ids])]
    bos = named.get("bos_token")
    in_template = bos is not None and json.dumps(bos) in json.dumps(whole.get("post_processor"))
    return SpecialTokens(
        ends=sorted(set(filter(None, [named.get("eos_token"), *ends]))),
        special=sorted(filter(None, special)),
        added=added,
        bos=bos,
        adds_bos=in_template or bool(described.get("add_bos_token")),
    )


def _described(folder: Path) -> dict[str, Any]:
    """As in transformers, the older file counts only beside a config that does not list the added tokens."""
    config, older = read_json(folder / "tokenizer_config.json"), read_json(folder / "special_tokens_map.json")
    return older | config if "added_tokens_decoder" in config else config | older


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)
