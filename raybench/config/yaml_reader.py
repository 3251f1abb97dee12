"""YAML and JSON into mappings and lists that remember the line of every item.

Values are built from the parser's events, because PyYAML's own constructor loses the lines, keeps the last of two
equal keys, reads `1e-3` as text and `010` as 8, and puts no bound on nesting or aliases.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from raybench.config.text import read_text
from raybench.errors import ConfigError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_CHARACTERS = 32_000_000

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_TOO_MANY = f"more than the limit of {MAX_VALUES:,} values, with aliases expanded. Use ranges, or fewer aliases."
_TOO_LONG = f"more than the limit of {MAX_CHARACTERS:,} characters, with aliases expanded. Use fewer aliases."
_CAUSES = {
    "\t": "YAML does not allow a tab here. Indent with spaces.",
    "\xa0": "this line has a no-break space, as text from a web page does. Type a plain space.",
    r"^\s*```": "this is a Markdown code fence. Remove it.",
    r"^\s*(//|/\*)": "a comment starts with `#`, and only in YAML. Remove this one.",
}
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|map|seq)")
_INT = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".inf", "-.inf", ".nan")},
}


class Spelt(str):
    """The place of a number, a boolean or a null, which also knows how that was typed: `1.10`, `007` or `off`."""

    typed: str


def spelt(place: str, typed: str) -> Spelt:
    result = Spelt(place)
    result.typed = typed
    return result


def as_typed(value: Any, place: str) -> str:
    """A plain value as the text that the user typed for it."""
    if isinstance(value, str):
        return value
    return place.typed if isinstance(place, Spelt) else json.dumps(value, default=str)


class Section(dict[str, Any]):
    """A mapping with the place ("file:line") of itself and of each key."""

    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, str] = {}

    def put(self, key: str, value: Any, place: str) -> None:
        self[key] = value
        self.places[key] = place

    def at(self, key: str) -> str:
        return self.places.get(key, self.place)


class Listing(list[Any]):
    """A list with the place of each item."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        self.glued: set[int] = set()
        """Items that follow a comma with no space, like the 9 of `[0,9]`."""

    def is_glued_among_spaced(self, index: int) -> bool:
        """Whether this item is a number that follows a comma with no space, while other commas have one."""
        return index in self.glued and type(self[index]) in (int, float) and len(self.glued) < len(self) - 1


def read_mapping(path: Path) -> Section:
    text = read_text(path, max_bytes=MAX_BYTES)
    is_json = path.suffix.lower() == ".json"
    # JSON allows tabs between values and YAML does not. Inside JSON strings they are always escaped.
    value = _parse(text.replace("\t", " ") if is_json else text, str(path), is_json=is_json)
    if value is None:
        raise ConfigError(f"{path}:1: the file is empty. It needs at least `engine: {{model_path: ...}}`.")
    if not isinstance(value, Section):
        raise ConfigError(f"{path}:1: expected `key: value` lines at the top level, such as `engine:` and `grid:`.")
    return value


def parse_scalar(text: str) -> Any:
    """What YAML makes of text with no quotes: a number, a boolean, None, or the text itself."""
    if _INT.fullmatch(text):
        return int(text) if len(text) < 100 else text
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def parse_value(text: str, place: str) -> Any:
    """The YAML value of a flag."""
    return _parse(text, place, numbered=False)


def check_limits(path: Path) -> None:
    """Refuse a file that would take another YAML reader too long. Its other mistakes are that reader's to find."""
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB. Keep data in a file of its own.")
    builder = _Builder(yaml.parse(path.read_bytes(), Loader=_Parser), str(path), numbered=True, is_foreign=True)
    try:
        builder.document()
    except (ConfigError, yaml.YAMLError):
        if builder.excess:
            raise


def located(value: Any, place: str) -> Any:
    """A Python value in the form that the reader returns, with one place for all of it."""
    _count_values(value, place, 0, 0)
    return _located(value, place)


def _count_values(value: Any, place: str, depth: int, count: int) -> int:
    if not isinstance(value, Mapping | list | tuple | range) or isinstance(value, Section | Listing):
        return count
    if depth > MAX_DEPTH:
        raise ConfigError(f"{place}: {_TOO_DEEP}")
    first: Sized = value[: MAX_VALUES + 1] if isinstance(value, range) else value
    count += len(first)
    if count > MAX_VALUES:
        raise ConfigError(f"{place}: {_TOO_MANY}")
    for item in value.values() if isinstance(value, Mapping) else value:
        count = _count_values(item, place, depth + 1, count)
    return count


def _located(value: Any, place: str) -> Any:
    if isinstance(value, Section | Listing):
        return value
    if isinstance(value, Mapping):
        section = Section(place)
        for key, item in value.items():
            name = ", ".join(key) if isinstance(key, tuple) else str(key)
            section.put(name, _located(item, place), place)
        return section
    if isinstance(value, list | tuple | range):
        listing = Listing()
        listing.extend(_located(item, place) for item in value)
        listing.places = [place] * len(listing)
        return listing
    if hasattr(value, "tolist"):
        return located(value.tolist(), place)
    return str(value) if isinstance(value, Path) else value


def plain(value: Any) -> Any:
    """The reverse of `located`."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def _parse(text: str, source: str, *, numbered: bool = True, is_json: bool = False) -> Any:
    if is_json:
        # YAML has no surrogate pairs, which is how JSON escapes characters beyond U+FFFF.
        text = re.sub(r"(?<!\\)\\ud[89ab]\w\w\\ud[c-f]\w\w", lambda m: json.loads(f'"{m[0]}"'), text, flags=re.I)
    builder = _Builder(yaml.parse(text, Loader=_Parser), source, numbered=numbered, is_json=is_json)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        # The parser often stumbles a line after the cause.
        for number, suspect in reversed(list(enumerate(text.split("\n")))[max(0, line - 1) : line + 1]):
            for pattern, cause in _CAUSES.items():
                if re.search(pattern, suspect):
                    raise ConfigError(f"{builder.place(number)}: {cause}") from None
        if "nesting depth" in str(error.problem):  # newer parsers have a limit too, and look ahead
            raise ConfigError(f"{builder.place(line)}: {_TOO_DEEP}") from None
        opened = f" (from line {error.context_mark.line + 1})" if error.context_mark and numbered else ""
        raise ConfigError(
            f"{builder.place(line)}: {error.problem}{opened}. Check the indentation, brackets and quotes."
        ) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{source}: {str(error).splitlines()[0]}. Remove that character.") from None


class _Anchored(NamedTuple):
    value: Any
    event: Any
    values: int
    characters: int
    height: int


class _Builder:
    def __init__(
        self, events: Iterator[Any], source: str, *, numbered: bool, is_json: bool = False, is_foreign: bool = False
    ) -> None:
        """A foreign file may have any tag, and may repeat a key."""
        self.excess: str | None = None
        """The limit that the text went past."""
        self._is_foreign = is_foreign
        self._events = events
        self._source = source
        self._numbered = numbered
        self._is_json = is_json
        self._anchors: dict[str | None, _Anchored] = {}
        self._count = self._characters = 0
        self._deepest = 0

    def place(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if found is not None and value is not None:
                    raise ConfigError(f"{self._at(event)}: a second YAML document starts here. Keep one in a file.")
                found = found if value is None else value
        return found

    def _at(self, event: Any) -> str:
        return self.place(event.start_mark.line)

    def _place_of(self, value: Any, event: Any, place: str) -> str:
        if isinstance(value, str | list | dict):
            return place
        return spelt(place, (self._anchors[event.anchor].event if isinstance(event, yaml.AliasEvent) else event).value)

    def _charge(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._count += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self.excess = _TOO_DEEP
        elif self._count > MAX_VALUES:
            self.excess = _TOO_MANY
        elif self._characters > MAX_CHARACTERS:
            self.excess = _TOO_LONG
        if self.excess:
            raise ConfigError(f"{self._at(event)}: {self.excess}")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ConfigError(f"{self._at(event)}: unknown alias *{event.anchor}. Define its anchor before it.")
            anchored = self._anchors[event.anchor]
            self._charge(event, anchored.values, anchored.characters, depth + anchored.height)
            return anchored.value
        if event.tag and not self._is_foreign and not _PLAIN_TAG.fullmatch(event.tag):
            raise ConfigError(f"{self._at(event)}: the tag {event.tag} is not supported. Write a plain value.")
        count, characters, deepest, self._deepest = self._count, self._characters, self._deepest, depth
        self._charge(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._listing(depth + 1)
        else:
            value = self._section(event, depth + 1)
        if event.anchor:
            size = (self._count - count, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = _Anchored(value, event, *size)
        self._deepest = max(self._deepest, deepest)
        return value

    def _listing(self, depth: int) -> Listing:
        listing, end = Listing(), -2
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            if event.start_mark.index == end + 1 and not self._is_json:
                listing.glued.add(len(listing))
            end = event.end_mark.index
            listing.append(self._value(event, depth))
            listing.places.append(self._place_of(listing[-1], event, self._at(event)))
        return listing

    def _section(self, start: Any, depth: int) -> Section:
        section = Section(self._at(start))
        merged: list[Any] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            place = self._at(event)
            parsed = self._value(event, depth)
            key = event.value if isinstance(event, yaml.ScalarEvent) else parsed
            key = ", ".join(map(str, key)) if isinstance(key, list) else str(key)
            first = next(self._events)
            value = self._value(first, depth)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            elif key in section and not self._is_foreign:
                raise ConfigError(f"{place}: duplicate key {key!r}, first given at {section.at(key)}. Keep one.")
            else:
                section.put(key, value, self._place_of(value, first, place))
        if not merged:
            return section
        if not all(isinstance(other, Section) for other in merged):
            raise ConfigError(f"{section.place}: `<<` merges mappings only. Point it at a mapping's anchor.")
        whole = Section(section.place)
        for other in (*reversed(merged), section):
            whole.update(other)
            whole.places.update(other.places)
        return whole


def _scalar(event: Any) -> Any:
    is_text = event.style or (event.tag or "").endswith(("str", "!"))
    return event.value if is_text else parse_scalar(event.value)


def with_places(items: list[Any], place: str) -> list[tuple[Any, str]]:
    return list(zip(items, items.places if isinstance(items, Listing) else [place] * len(items), strict=True))
