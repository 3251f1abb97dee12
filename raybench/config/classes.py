"""diffulex_bench's config classes, with its names and defaults and raybench's checks."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from raybench.config import fields, schema
from raybench.config.diffulex_source import INSTALL_GUIDE
from raybench.config.points import flatten
from raybench.config.serving import ServerSettings
from raybench.config.settings import Settings
from raybench.config.yaml_reader import Section, located, read_mapping
from raybench.errors import ConfigError, Missing


def _read(data: Mapping[str, Any], section: str | None) -> Settings:
    """Checked values. Unlike in a sweep, paths stay as they were written."""
    entries = flatten(located(data, f"the {section or 'benchmark'} config"), section)
    return Settings({name: fields.field_value(name, value, place) for name, value, place in entries})


def _as_dict(config: Any) -> dict[str, Any]:
    """Leaves out what diffulex_bench does not know or leaves to the engine, until it is set."""
    values = dataclasses.asdict(config)
    unset = {name for name in fields.OWN & values.keys() if values[name] == fields.DEFAULTS.get(name, {})}
    unset |= {name for name in ("attn_impl", "enable_prefill_cudagraph") if values.get(name) is None}
    return {name: value for name, value in values.items() if name not in unset}


@dataclass
class EngineConfig(ServerSettings, schema.OwnEngine, schema.BenchEngine):
    """The model and the engine's arguments."""

    decoding_thresholds: dict[str, float] = field(default_factory=lambda: Settings().thresholds())
    extra_engine_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        if not config_dict.get("model_path"):
            place = config_dict.place if isinstance(config_dict, Section) else "the engine config"
            raise ConfigError(f"{place}: model_path is missing. Add it: a folder or a hub id.")
        config = cls(model_path="")
        config.apply_updates(config_dict)
        return config

    def to_dict(self) -> dict[str, Any]:
        values = _as_dict(self)
        extras = values.pop("extra_engine_kwargs")
        return values | extras

    def apply_updates(self, updates: Mapping[str, Any]) -> None:
        """Change fields by name. If one is unknown or invalid, none changes."""
        listed = {item.name for item in dataclasses.fields(self)}
        for name, value in _read(updates, "engine").items():
            family, _, item = name.partition(".")
            if name in fields.THRESHOLDS:
                self.decoding_thresholds = {**(self.decoding_thresholds or {}), name: value}
            elif item:
                getattr(self, family)[item] = value
            elif name in listed:
                setattr(self, name, value)
            else:
                self.extra_engine_kwargs[name] = value

    def get_diffulex_kwargs(self) -> dict[str, Any]:
        return _read(_as_dict(self), "engine").for_engines().engine_kwargs()


@dataclass
class EvalConfig(schema.OwnEval, schema.BenchEval):
    """The task, the sampling settings and where results go."""

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        return cls(**_read(config_dict, "eval").nested()["eval"])

    def to_dict(self) -> dict[str, Any]:
        return _as_dict(self)

    def get_sampling_params(self) -> Any:
        """Diffulex's `SamplingParams`."""
        try:
            from diffulex import SamplingParams
        except ImportError as error:
            raise Missing(f"SamplingParams needs Diffulex ({error}). Install it: {INSTALL_GUIDE}") from None
        return SamplingParams(**{name: getattr(self, name) for name in fields.SAMPLING})


def _shortcut(section: str, name: str) -> Any:
    return property(
        lambda config: getattr(getattr(config, section), name),
        lambda config, value: setattr(getattr(config, section), name, value),
    )


@dataclass
class BenchmarkConfig:
    """One engine config and one eval config, from a nested or a flat file."""

    engine: EngineConfig
    eval: EvalConfig = field(default_factory=EvalConfig)

    model_path = _shortcut("engine", "model_path")
    tokenizer_path = _shortcut("engine", "tokenizer_path")
    model_name = _shortcut("engine", "model_name")
    decoding_strategy = _shortcut("engine", "decoding_strategy")
    dataset_name = _shortcut("eval", "dataset_name")
    dataset_limit = _shortcut("eval", "dataset_limit")
    output_dir = _shortcut("eval", "output_dir")

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        document = located(config_dict, "the benchmark config")
        sections = _read(document, None).nested()
        extras = {name: sections["engine"].pop(name) for name in sections["engine"].keys() - _ENGINE_KEYS}
        engine = located({**sections["engine"], "extra_engine_kwargs": extras}, document.at("engine"))
        return cls(EngineConfig.from_dict(engine), EvalConfig(**sections["eval"]))

    @classmethod
    def from_yaml(cls, yaml_path: str | os.PathLike[str]) -> Self:
        return cls.from_dict(read_mapping(Path(os.path.expanduser(yaml_path))))

    @classmethod
    def from_json(cls, json_path: str | os.PathLike[str]) -> Self:
        return cls.from_yaml(json_path)

    def to_dict(self) -> dict[str, Any]:
        return {"engine": self.engine.to_dict(), "eval": self.eval.to_dict()}

    def save_yaml(self, yaml_path: str | os.PathLike[str]) -> None:
        _save(yaml_path, dump_yaml(self.to_dict()))

    def save_json(self, json_path: str | os.PathLike[str]) -> None:
        _save(json_path, json.dumps(self.to_dict(), indent=2, ensure_ascii=False) + "\n")

    def get_diffulex_kwargs(self) -> dict[str, Any]:
        return self.engine.get_diffulex_kwargs()

    def get_sampling_params(self) -> Any:
        return self.eval.get_sampling_params()


_ENGINE_KEYS = {item.name for item in dataclasses.fields(EngineConfig)}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # PyYAML would leave `1e3` bare, which our reader takes for a number.
        bare = fields.number(data) is data and data.lower() not in ("yes", "no", "on", "off", "true", "false", "null")
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _save(path: str | os.PathLike[str], text: str) -> None:
    Path(os.path.expanduser(path)).write_text(text, encoding="utf-8")
