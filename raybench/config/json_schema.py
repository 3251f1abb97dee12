"""The sweep file's JSON Schema, for editors. It is made from the same table that checks a sweep."""

from typing import Any

from pydantic import TypeAdapter

from raybench.config import fields
from raybench.config.schema import Resources

_QUOTED_NUMBER = {"type": "string", "pattern": r"^[-+]?[0-9.]+([eE][-+]?[0-9]+)?$"}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{name}"}


def _mapping(properties: dict[str, Any], patterns: dict[str, Any] | None = None) -> dict[str, Any]:
    return {
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": patterns or {},
        "additionalProperties": False,
    }


def _field(name: str) -> dict[str, Any]:
    schema = TypeAdapter(fields.TYPES[name]).json_schema()
    if name not in fields.DEFAULTS:
        return schema
    # Many YAML readers take `1e-3` for text, which raybench reads as a number.
    quoted = [_QUOTED_NUMBER] if schema.get("type") in ("number", "integer") else []
    return {"anyOf": [schema, *quoted, {"type": "null"}], "default": fields.DEFAULTS[name]}


def sweep_schema() -> dict[str, Any]:
    every = {name: _ref(name) for name in fields.TYPES} | {alias: _ref(name) for alias, name in fields.ALIASES.items()}
    every["decoding_thresholds"] = _mapping({name: _ref(name) for name in fields.THRESHOLDS})
    every["extra_engine_kwargs"] = {"type": "object"}
    dotted: dict[str, Any] = {r"\.": {}}
    sections = {
        "engine": _mapping({k: v for k, v in every.items() if not fields.is_eval(fields.ALIASES.get(k, k))}, dotted),
        "eval": _mapping({k: v for k, v in every.items() if fields.is_eval(fields.ALIASES.get(k, k))}, dotted),
    }
    axes = {
        name: {"anyOf": [{"type": "array", "items": value, "minItems": 1}, _ref("range"), value]}
        for name, value in every.items()
    }
    parts = {
        "base": {"type": "string", "description": "A config that `engine` and `eval` override."},
        "grid": _mapping(axes, {"[.,]": {}}),
        "include": {"anyOf": [{"type": "array", "items": _ref("point")}, _ref("point")]},
        "exclude": {"type": ["array", "object", "null"]},
        "reference": _ref("point"),
        "per_task": {"type": ["object", "null"], "additionalProperties": _ref("point")},
        "resources": TypeAdapter(Resources).json_schema() | {"additionalProperties": False},
        "search": {"type": ["object", "null"], "description": "See docs/search.md."},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "raybench sweep",
        **_mapping(parts | sections | every, dotted | {r"^(_|x-|\$)": {}}),
        "$defs": {
            **{name: _field(name) for name in fields.TYPES},
            "point": _mapping(sections | every, dotted),
            "range": _mapping({key: {"type": ["number", "string"]} for key in ("start", "stop", "step")})
            | {"type": "object", "required": ["start", "stop"]},
        },
    }
