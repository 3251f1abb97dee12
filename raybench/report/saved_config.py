"""The config file of a picked case."""

import json
import logging
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from raybench.analysis.rows import CaseRow
from raybench.analysis.source import Source
from raybench.config import fields
from raybench.config.classes import dump_yaml
from raybench.config.nested import map_leaves
from raybench.errors import ConfigError

log = logging.getLogger(__name__)


def as_config(source: Source, row: CaseRow, path: Path) -> str:
    """A case as the text of a diffulex_bench config that will be saved at `path`."""
    if source.documents is None:
        raise ConfigError(f"{source.label} is a table, and only a store knows a case's whole config. Leave --save out.")
    members = source.documents.members(row)
    settings = row.as_it_ran()
    given = {member["task"]: member.as_it_ran() for member in reversed(members)}
    differing = {name for each in given.values() for name in each | settings if each.get(name) != settings.get(name)}
    if differing - {"dataset_name"}:
        log.warning(f"the tasks differ in their settings, and the config has those of {members[0]['task']}.")
    settings["dataset_name"] = ",".join(dict.fromkeys(member["task"] for member in members))
    for name, value in list(settings.items()):
        # diffulex_bench knows none of raybench's own fields.
        if name in fields.OWN and value == fields.DEFAULTS.get(name):
            del settings[name]
    sections = map_leaves(partial(_seen_from, path.absolute().parent, source.relative_paths), settings.nested())
    known = {*fields.TYPES, "decoding_thresholds"}
    if unknown := {name: value for name, value in sections["engine"].items() if name not in known}:
        log.info(f"{', '.join(unknown)} will load only where the installed Diffulex has such a field.")
    if ignored := [name for name in settings if name.partition(".")[0] in fields.OWN and name != "label"]:
        log.info(f"diffulex_bench ignores {', '.join(ignored)}, which only raybench has.")
    return json.dumps(sections, indent=2) + "\n" if path.suffix.lower() == ".json" else dump_yaml(sections)


def _seen_from(folder: Path, relative_paths: Collection[str], value: Any) -> Any:
    """Paths that the sweep wrote as relative ones are so again, and the config can move with its project."""
    if value not in relative_paths:
        return value
    relative = os.path.relpath(value, folder)
    # Without the dot, a model's folder would look like the id of one on the hub.
    return relative if relative.startswith(os.pardir + os.sep) else os.path.join(os.curdir, relative)
