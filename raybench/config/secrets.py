"""Keeping secrets out of everything that is printed or stored.

A setting is sealed as it is read: its text is the masked form, and only `reveal` gives what was written. So code
that knows nothing of secrets cannot leak one. Ids and keys are made of the masked form too. A sure credential
becomes `***`, so that a new one changes none of them. Whatever only looks like one gets a digest after that.
"""

import base64
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from raybench.config.nested import map_leaves
from raybench.config.secret_names import is_credential, is_secret, shapes_answers
from raybench.errors import ConfigError

MASK = "***"

_BY_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[^\s\"']+"
    r"|(?<![\w/-])(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|A[KS]IA[A-Z0-9]{16})"
)
_PAIR = re.compile(
    r"""(?:(?<![\w.-])(?P<flag>--[\w.-]+)\s+(?!-)|(?<![\w.-])(?P<name>[\w.-]+)(?:=|["']\s*:\s*))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s&,}]+))"""
)
_HEADER = re.compile(r"""(?<![\w./-])(?P<name>[\w-]+):(?!//) *(?:Basic |Bearer |Token )?(?=(?P<value>[^\s"',}]+))""")
_WITH_DIGEST = re.compile(r"\*\*\*[0-9a-f]{8}")
_MASKED = re.compile(r"\*\*\*([0-9a-f]{8})?")
# A variable, or a value too plain to be a credential, such as the 1 of FUSE_PASS=1.
_NO_SECRET = re.compile(r"\$\w+|\$\{\w+\}|-?\d{1,2}(\.\d{1,2})?|true|false|on|off|yes|no", re.IGNORECASE)
_MARKUP = re.compile(r"\s*(<.*>|\[\S*\])\s*|\W*", re.DOTALL)
_COLUMN_OR_ID = re.compile(r"[a-z]{1,12}(_[a-z]{1,12}){0,2}|\d{1,6}")
_SHORTEST_SCRUBBED = 4


class Sealed(str):
    written: Any
    parts: tuple[str, ...]
    """The secrets in `written`."""
    blank: str
    """The masked form with no digest, except one that keeps the cases of a sweep apart."""


class _Span(NamedTuple):
    start: int
    end: int
    is_sure: bool
    """Whether it is a credential beyond doubt."""


def is_mask(value: Any) -> bool:
    """Whether this is all that a stored sweep has left of a secret."""
    return type(value) is str and bool(_MASKED.fullmatch(value))


def refuse_lost(name: str, value: Any) -> None:
    """Raise if a setting has, from a stored sweep, the mask of something that can change an answer."""
    if any(type(leaf) is str and _WITH_DIGEST.search(leaf) for leaf in _leaves(value)):
        raise ConfigError(f"{name} is masked, as in any stored sweep, and can change answers. Give it with --set.")


def seal(value: Any, name: str = "", *, spares_words: bool = False, is_keyed: bool = False) -> Any:
    """The value of the variable, flag or key `name`, with its secrets masked.

    `spares_words` leaves a column's name or a token as it is, under a name such as `answer_key` or `end_token`.
    With `is_keyed`, even a credential gets a digest.
    """
    is_keyed = is_keyed or shapes_answers(name)
    if isinstance(value, dict):
        return {key: seal(item, str(key), spares_words=spares_words, is_keyed=is_keyed) for key, item in value.items()}
    if isinstance(value, list):
        return [seal(item, name, spares_words=spares_words, is_keyed=is_keyed) for item in value]
    if value is None or isinstance(value, bool | Sealed):
        return value
    text = str(value)
    spans = [_named(name, text, 0, len(text))] if is_secret(name) else _spans_in(text)
    if spares_words:
        spans = [span for span in spans if span.is_sure or not _is_word(text[span.start : span.end])]
    return _masked(value, [span._replace(is_sure=False) for span in spans] if is_keyed else spans)


def _is_word(text: str) -> bool:
    return bool(_MARKUP.fullmatch(text) or _COLUMN_OR_ID.fullmatch(text))


def _named(name: str, text: str, start: int, end: int) -> _Span:
    part = text[start:end]
    is_sure = (is_credential(name) and not _MARKUP.fullmatch(part)) or bool(_BY_SHAPE.fullmatch(part))
    return _Span(start, end, is_sure and not shapes_answers(name))


def _spans_in(text: str) -> list[_Span]:
    # In a sentence, a short word after "Bearer" is no token.
    spans = [_Span(*match.span(), "://" in text or len(match[0]) >= 8) for match in _BY_SHAPE.finditer(text)]
    for match in _PAIR.finditer(text):
        if is_secret(name := match["flag"] or match["name"]):
            quoted = match["value"][0] in "\"'"
            span = _named(name, text, match.start("value") + quoted, match.end("value") - quoted)
            is_in_query = "://" in text and text.endswith(("?", "&"), 0, match.start())
            spans.append(span._replace(is_sure=span.is_sure or is_in_query))
    for match in _HEADER.finditer(text):
        if is_credential(match["name"]) or (is_secret(match["name"]) and "-" in match["name"]):
            spans.append(_named(match["name"], text, *match.span("value")))
    return spans


def seal_arguments(arguments: list[str]) -> list[str]:
    """A flag names all the values up to the next flag: vLLM's --api-key takes several."""
    sealed, flag = [], ""
    for before, argument in itertools.pairwise(["", *arguments]):
        name, equals, _ = argument.partition("=")
        if equals and re.fullmatch(r"[\w.-]+", name) and is_secret(name) and not is_secret(flag):
            sealed.append(_masked(argument, [_named(name, argument, len(name) + 1, len(argument))]))
        elif argument.startswith("-"):
            flag = "" if equals else argument
            sealed.append(seal(argument, is_keyed=shapes_answers(name)))
        else:
            # After the one value of another flag may come an argument that is no secret at all.
            sealed.append(seal(argument, flag, is_keyed=before != flag and not re.search("api.key", flag)))
    return sealed


def _masked(value: Any, spans: list[_Span]) -> Any:
    text = str(value)
    pieces, parts, doubtful, done = [], [], [], 0
    for start, end, is_sure in sorted(spans, key=lambda span: (span.start, span.end, not span.is_sure)):
        part = text[max(start, done) : end]
        if part and not is_mask(part) and not _NO_SECRET.fullmatch(part):
            pieces += [text[done:start], MASK]
            parts.append(part)
            if not is_sure:
                doubtful.append(part)
            done = end
    if not parts:
        return value
    blank = "".join(pieces) + text[done:]
    return _sealed(_with_digest(blank, tuple(doubtful)) if doubtful else blank, value, tuple(parts), blank)


def _sealed(text: str, written: Any, parts: tuple[str, ...], blank: str) -> Sealed:
    sealed = Sealed(text)
    sealed.written, sealed.parts, sealed.blank = written, parts, blank
    return sealed


@cache
def _with_digest(blank: str, parts: tuple[str, ...]) -> str:
    # Slow and short, so that it is of little use for guessing a password.
    digest = hashlib.scrypt(repr(parts).encode(), salt=b"raybench", n=2**14, r=8, p=1, dklen=4).hex()
    return blank.replace(MASK, MASK + digest, 1)


def hidden_differences(alternatives: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The settings in which some of these differ, while they are equal apart from their secrets."""
    firsts: dict[str, dict[str, Any]] = {}
    for values in alternatives:
        first = firsts.setdefault(repr(sorted(_each(values, lambda sealed: sealed.blank).items())), values)
        yield from (name for name in values if reveal(values[name]) != reveal(first[name]))


def distinct(value: Any) -> Any:
    """The value with a digest of all its secrets, credentials too."""

    def told(sealed: Sealed) -> Sealed:
        text = _with_digest(sealed.blank, sealed.parts)
        return _sealed(text, sealed.written, sealed.parts, text)

    return _each(value, told)


def may_be(stored: Any, value: Any, *, surely: bool = False) -> bool:
    """Whether a stored value, sealed again, can stand for this one. A bare mask can for any, but not `surely`."""
    if isinstance(value, dict) and isinstance(stored, dict):
        return stored.keys() == value.keys() and all(may_be(stored[k], value[k], surely=surely) for k in value)
    if isinstance(value, list) and isinstance(stored, list):
        return len(stored) == len(value) and all(
            may_be(*pair, surely=surely) for pair in zip(stored, value, strict=True)
        )
    is_blank = isinstance(value, Sealed) and stored == value.blank
    return bool(stored == value or reveal(stored) == reveal(value) or (is_blank and not surely))


def reveal(value: Any) -> Any:
    return _each(value, lambda sealed: sealed.written)


def _each(value: Any, change: Callable[[Sealed], Any]) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Sealed) else leaf, value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def found_in(value: Any) -> list[str]:
    """The secrets of all that is sealed in a value."""
    return [part for leaf in _leaves(value) if isinstance(leaf, Sealed) for part in leaf.parts]


def spellings(found: Iterable[str]) -> list[str]:
    """The forms in which a log or an error may repeat these secrets, the longest first."""
    forms = set()
    for secret in found:
        plain = unquote(secret)
        # An address's user and password are sent in base64.
        basic = base64.b64encode((plain if ":" in plain else f"{plain}:").encode(errors="replace")).decode()
        for form in (secret, plain, basic, plain.partition(":")[2], secret.partition(" ")[2]):
            forms |= {form, json.dumps(form)[1:-1], repr(form)[1:-1]}
    return sorted((form for form in forms if len(form) >= _SHORTEST_SCRUBBED), key=len, reverse=True)


def scrub(text: str, found: Iterable[str]) -> str:
    """A message of another program, without these secrets."""
    for form in spellings(found):
        text = text.replace(form, MASK)
    return text
