"""A checkpoint's tokenizer. Most load without transformers, whose import takes longer than a small model's load."""

from pathlib import Path
from typing import Any

import tokenizers

from raybench.config.fields import DEFAULTS
from raybench.engines.torch.config import is_masked_lm, read_json
from raybench.errors import ConfigError

# Older checkpoints leave these to the defaults of their tokenizer class.
_USUAL = {"mask_token": ("[MASK]", "<mask>"), "eos_token": ("[SEP]", "</s>", "<|endoftext|>"), "bos_token": ()}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, folder: Path, config: dict[str, Any], mask_token_id: int, *, trust_remote_code: bool) -> None:
        described = read_json(folder / "tokenizer_config.json", required=False)
        self._inner = _load(folder, described, is_masked_lm(config), trust_remote_code)
        self._inner.no_padding()
        self._inner.no_truncation()
        self._add_listed_tokens(described)
        older = read_json(folder / "special_tokens_map.json", required=False)
        described = older | described if "added_tokens_decoder" in described else described | older
        named = {role: self._named(described, role) for role in _USUAL}
        self.size: int = self._inner.get_vocab_size()
        self.bos_token = named["bos_token"] or ""
        self.eos: int | None = self._inner.token_to_id(named["eos_token"]) if named["eos_token"] else None
        if mask_token_id != DEFAULTS["mask_token_id"]:
            self.mask = mask_token_id
        elif config.get("mask_token_id") is not None:
            self.mask = int(config["mask_token_id"])
        else:
            self.mask = self._inner.token_to_id(named["mask_token"]) if named["mask_token"] else mask_token_id
        added = self._inner.get_added_tokens_decoder()
        self.special = frozenset({self.mask, *(token_id for token_id, token in added.items() if token.special)})

    def encode(self, text: str) -> tuple[list[int], slice]:
        """The ids, and which of them are the text's own rather than put around it."""
        encoding = self._inner.encode(text)
        own = [position for position, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids, slice(own[0], own[-1] + 1) if own else slice(0, 0)

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def _add_listed_tokens(self, described: dict[str, Any]) -> None:
        listed = described.get("added_tokens_decoder", {})
        for token in (listed[token_id] for token_id in sorted(listed, key=int)):
            if self._inner.token_to_id(token["content"]) is None:
                flags = {flag: token[flag] for flag in _FLAGS if flag in token}
                self._inner.add_tokens([tokenizers.AddedToken(token["content"], **flags)])

    def _named(self, described: dict[str, Any], role: str) -> str | None:
        if role not in described:
            added = {token.content for token in self._inner.get_added_tokens_decoder().values()}
            return next((token for token in _USUAL[role] if token in added), None)
        token: Any = described[role]
        token = token["content"] if isinstance(token, dict) else token
        if token and self._inner.token_to_id(token) is None:
            self._inner.add_special_tokens([token])
        return token or None


def _load(folder: Path, described: dict[str, Any], masked_lm: bool, trust_remote_code: bool) -> Any:
    has_code = "auto_map" in described
    if has_code and trust_remote_code and (own := _transformers(folder, "AutoTokenizer", trust_remote_code=True)):
        return own
    if (folder / "tokenizer.json").exists():
        try:
            return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(f"{folder / 'tokenizer.json'} cannot be read ({error}). Download it again.") from None
    loaded = None
    if not masked_lm and (folder / "merges.txt").exists():
        # Dream's and SDAR's own tokenizer classes follow this one.
        loaded = _transformers(folder, "Qwen2TokenizerFast")
    elif has_code and not trust_remote_code:
        raise ConfigError(
            f"the tokenizer of {folder} needs the checkpoint's own code. Set backend_args.trust_remote_code to run "
            "it, or set tokenizer_path to a folder with a tokenizer.json."
        )
    elif not has_code and any(any(folder.glob(pattern)) for pattern in ("vocab.*", "*.model")):
        loaded = _transformers(folder, "AutoTokenizer", trust_remote_code=False)
    if loaded is None:
        raise ConfigError(f"{folder} has no fast tokenizer. Set tokenizer_path to a folder with a tokenizer.json.")
    return loaded


def _transformers(folder: Path, class_name: str, **arguments: Any) -> Any:
    """The `tokenizers` object behind one of transformers' classes, or None if that is written in Python."""
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(getattr(transformers, class_name).from_pretrained(folder, **arguments), "backend_tokenizer", None)
