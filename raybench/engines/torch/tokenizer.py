"""A checkpoint's tokenizer, loaded by transformers."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import transformers

from raybench.config.checkpoint import is_masked_lm, read_json
from raybench.config.fields import DEFAULTS
from raybench.errors import ConfigError


class Tokenizer:
    def __init__(self, folder: Path, config: dict[str, Any], mask_token_id: int, *, trust_remote_code: bool) -> None:
        loaded = load(folder, masked_lm=is_masked_lm(config), trust_remote_code=trust_remote_code)
        self._inner = loaded.backend_tokenizer
        self._inner.no_padding()
        self._inner.no_truncation()
        self.size = len(loaded)
        self.bos_token: str = loaded.bos_token or ""
        self.eos: int | None = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        masks = (
            [config.get("mask_token_id"), loaded.mask_token_id] if mask_token_id == DEFAULTS["mask_token_id"] else []
        )
        self.mask: int = next((int(mask) for mask in masks if mask is not None), mask_token_id)
        added = loaded.added_tokens_decoder
        self.special = frozenset({self.mask, *(token_id for token_id, token in added.items() if token.special)})
        self.encode = lru_cache(maxsize=256)(self._encode)
        """A text's ids, and which of them are its own rather than put around it. Every case asks for the same."""

    def _encode(self, text: str, add_special_tokens: bool = True) -> tuple[list[int], slice]:
        encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
        body = [position for position, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids, slice(body[0], body[-1] + 1) if body else slice(0, 0)

    def decode(self, ids: list[int]) -> str:
        """The text without its masks."""
        return str(self._inner.decode([token for token in ids if token != self.mask], skip_special_tokens=False))


def load(folder: Path, *, masked_lm: bool, trust_remote_code: bool) -> Any:
    has_code = "auto_map" in read_json(folder / "tokenizer_config.json")
    has_whole = bool(read_json(folder / "tokenizer.json"))
    if not has_code or trust_remote_code:
        loaded = _with(transformers.AutoTokenizer, folder, trust_remote_code=trust_remote_code)
        if loaded.is_fast:
            return loaded
    if has_whole:
        return _with(transformers.PreTrainedTokenizerFast, folder)
    if not masked_lm and (folder / "merges.txt").exists():
        return _with(transformers.Qwen2TokenizerFast, folder)  # Dream's and SDAR's own classes follow this one
    own_code = "Set backend_args.trust_remote_code to run the checkpoint's own, or set" if has_code else "Set"
    raise ConfigError(f"{folder} has no fast tokenizer. {own_code} tokenizer_path to a folder with a tokenizer.json.")


def _with(kind: Any, folder: Path, **arguments: Any) -> Any:
    try:
        return kind.from_pretrained(folder, **arguments)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"the tokenizer of {folder} cannot be loaded ({error}). Check tokenizer_path.") from None
