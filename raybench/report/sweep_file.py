"""Exporting a stored sweep as a file that runs it again, with its rules as they were when it ran."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

from raybench.config.classes import dump_yaml
from raybench.config.loading import SWEEP_KEYS
from raybench.config.nested import map_leaves
from raybench.config.schema import Resources
from raybench.config.secrets import MASK
from raybench.errors import ConfigError
from raybench.report.output import writing
from raybench.store.results import Results

log = logging.getLogger(__name__)


def export_sweeps(results: Results, folder: Path) -> list[Path]:
    """Several sweeps each get a folder, since they may share a name, or have different editions of a rule."""
    records = results.records()
    texts: dict[Path, str] = {}
    for record in records:
        place = folder if len(records) == 1 else folder / record["id"]
        texts |= {place / name: text for name, text in _files(record).items()}
    for path, text in texts.items():
        if path.is_file() and path.read_bytes() != text.encode():
            raise ConfigError(f"{path} exists with other content, so nothing is written. Give --out a new folder.")
    for path, text in texts.items():
        with writing(path) as file:
            file.write(text)
    return list(texts)


def _files(record: dict[str, Any]) -> dict[str, str]:
    """The text of the sweep file and of each rule's file, by their relative paths."""
    sources, portable = record.get("rule_sources", {}), record["portable"]
    moved = {file: _place_of_rule(portable.get(file), file, number) for number, file in enumerate(sources, 1)}
    # Case ids go by paths as they were first written. `$paths` has those spellings, so the ids stay the same.
    spellings = {}
    outside = []

    def convert(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        file, _, function = value.rpartition(":")
        written = f"{moved[file]}:{function}" if file in moved else value
        if (first := portable.get(value, value)) != written:
            spellings[written] = first
        if os.path.isabs(written) and (value in portable or os.path.exists(value)):
            outside.append(value)
        return written

    definition = map_leaves(convert, _without_defaults(record["definition"]))
    text = dump_yaml(definition | {"$paths": spellings} if spellings else definition)
    _tell_what_it_needs(record, text, outside)
    return {f"{Path(record['name']).name}.yaml": text, **{moved[file]: source for file, source in sources.items()}}


def _place_of_rule(written: str | None, file: str, number: int) -> str:
    """Where it lay beside the sweep file, if that is within the sweep's folder."""
    if written and not os.path.isabs(written) and os.pardir not in Path(written).parts:
        return written
    return f"rules/{number}/{Path(file).name}"


def _without_defaults(definition: dict[str, Any]) -> dict[str, Any]:
    """Also without `output_dir`, which would send the new run to the old store."""
    defaults = dataclasses.asdict(Resources())
    resources = {name: value for name, value in definition["resources"].items() if value != defaults.get(name)}
    definition = definition | {"resources": resources}
    empty = [name for name in SWEEP_KEYS if not definition.get(name)]
    return {name: value for name, value in definition.items() if name not in ("output_dir", *empty)}


def _tell_what_it_needs(record: dict[str, Any], text: str, outside: list[str]) -> None:
    name = record["name"]
    if outside:
        log.info(f"the sweep {name} also reads these, which are not copied: {', '.join(dict.fromkeys(outside))}")
    if MASK in text:
        log.warning(f"the store keeps no secrets, so the sweep {name} has {MASK} in their place. Fill them in.")
    if not record["shortcuts"]:
        log.info(f"the sweep {name} was run with --no-shortcuts. Give that flag again.")
