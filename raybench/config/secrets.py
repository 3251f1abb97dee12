"""Keeping credentials out of everything that is printed, hashed or stored.

A setting is sealed as it is read: its text is the masked form, and only `reveal` gives what was written. So code
that knows nothing of secrets cannot leak one, and a new token leaves case ids as they were.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

MASK = "***"

_NAME = re.compile(
    r"(^|_)(secrets?|password|passwd|passphrase|credentials?|authorization|cookie)(_|$)"
    r"|(^|_)(key|keys|auth|pass|pat|ak|sk|sig|signature)(_\d+)?$|(token|apikey|password|secret)(_\d+)?$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)(bos|eos|pad|unk|mask|stop|max|per|first)_token$")
_BY_SHAPE = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[^\s\"']+|(?<![\w/-])(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,})")
_PAIR = re.compile(
    r"""(?:(?<![\w.-])(?P<flag>--[\w.-]+)\s+(?!-)|(?<![\w.-])(?P<name>[\w.-]+)(?:=|["']\s*:\s*))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s&,}]+))"""
)
_MASKED = re.compile(r"\*\*\*([0-9a-f]{8})?")
# A variable, or a value too plain to be a credential, such as the 1 of FUSE_PASS=1.
_NO_SECRET = re.compile(r"\$\w+|\$\{\w+\}|-?\d{1,2}(\.\d{1,2})?|true|false|on|off|yes|no", re.IGNORECASE)


class Sealed(str):
    written: str
    parts: tuple[str, ...]
    """The secrets in `written`."""


def is_secret(name: str) -> bool:
    """By whole words, so that TOKENIZERS_PARALLELISM and --max-num-batched-tokens are not."""
    words = re.sub(r"[-.]", "_", name.lower())
    return bool(_NAME.search(words)) and not _OF_A_TOKENIZER.search(words)


def is_mask(value: Any) -> bool:
    """Whether this is all that a stored sweep has left of a secret."""
    return type(value) is str and bool(_MASKED.fullmatch(value))


def seal(value: Any, name: str = "") -> Any:
    """The value of the variable, flag or key `name`, with its secrets masked."""
    if isinstance(value, dict):
        return {key: seal(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [seal(item, name) for item in value]
    if value is None or isinstance(value, bool | Sealed):
        return value
    if is_secret(name):
        masked = _masked(str(value), [(0, len(str(value)))])
        return masked if isinstance(masked, Sealed) else value
    if not isinstance(value, str):
        return value
    spans = [match.span() for match in _BY_SHAPE.finditer(value)]
    for match in _PAIR.finditer(value):
        if is_secret(match["flag"] or match["name"]):
            quoted = match["value"][0] in "\"'"
            spans.append((match.start("value") + quoted, match.end("value") - quoted))
    return _masked(value, spans)


def seal_arguments(arguments: list[str]) -> list[str]:
    """A flag names all the values up to the next flag: vLLM's --api-key takes several."""
    sealed, flag = [], ""
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        if equals and re.fullmatch(r"[\w.-]+", name) and is_secret(name) and not is_secret(flag):
            sealed.append(_masked(argument, [(len(name) + 1, len(argument))]))
        elif argument.startswith("-"):
            flag = "" if equals else argument
            sealed.append(seal(argument))
        else:
            sealed.append(seal(argument, flag))
    return sealed


def _masked(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, parts, done = [], [], 0
    for start, end in sorted(spans):
        part = text[max(start, done) : end]
        if part and not is_mask(part) and not _NO_SECRET.fullmatch(part):
            pieces += [text[done:start], MASK]
            parts.append(part)
            done = end
    if not parts:
        return text
    sealed = Sealed("".join(pieces) + text[done:])
    sealed.written, sealed.parts = text, tuple(parts)
    return sealed


def hidden_differences(alternatives: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The settings in which some of these differ, while their masked forms are equal throughout."""
    firsts: dict[str, dict[str, Any]] = {}
    for values in alternatives:
        first = firsts.setdefault(repr(sorted(values.items())), values)
        yield from (name for name in values if reveal(values[name]) != reveal(first[name]))


def distinct(value: Any) -> Any:
    """The value with a digest of its secrets after its first mask."""
    if isinstance(value, dict):
        return {key: distinct(item) for key, item in value.items()}
    if isinstance(value, list):
        return [distinct(item) for item in value]
    if not isinstance(value, Sealed):
        return value
    sealed = Sealed(value.replace(MASK, MASK + _digest(value.parts), 1))
    sealed.written, sealed.parts = value.written, value.parts
    return sealed


@cache
def _digest(parts: tuple[str, ...]) -> str:
    # Slow and short, so that it is of little use for guessing a password.
    return hashlib.scrypt(repr(parts).encode(), salt=b"raybench", n=2**14, r=8, p=1, dklen=4).hex()


def reveal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: reveal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [reveal(item) for item in value]
    return value.written if isinstance(value, Sealed) else value


def found_in(value: Any) -> Iterator[str]:
    """The secrets of all that is sealed in a value."""
    if isinstance(value, Sealed):
        yield from value.parts
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from found_in(item)
