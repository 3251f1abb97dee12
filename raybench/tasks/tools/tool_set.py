"""A file of tools and of instructions that need them, and the candidates offered for each instruction."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raybench.config.text import read_text
from raybench.errors import ConfigError
from raybench.keys import int_key


@dataclass(frozen=True)
class ToolSet:
    """Tools are named by their position in the file."""

    path: Path
    descriptions: list[str]
    instructions: list[str]
    correct: list[tuple[int, ...]]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}:{error.lineno}: not JSON ({error.msg}). Correct that line.") from None
        except RecursionError:
            raise ConfigError(f"{path}: nested too deeply for a tool file. Check the path.") from None
        tools, samples = (_entries(content, key, path) for key in ("tools", "samples"))
        position: dict[str, int] = {}
        for number, tool in enumerate(tools):
            tool_id = _tool_id(tool.get("id"), f"{path}: tool {number}")
            if position.setdefault(tool_id, number) != number:
                raise ConfigError(
                    f"{path}: tools {position[tool_id]} and {number} have the same id, {tool_id}. Give each its own."
                )
        return cls(
            path,
            [_text(tool, "description", f"{path}: tool {number}") for number, tool in enumerate(tools)],
            [_text(sample, "instruction", f"{path}: sample {number}") for number, sample in enumerate(samples)],
            [_correct(sample, position, f"{path}: sample {number}") for number, sample in enumerate(samples)],
        )

    def check_capacity(self, capacity: int) -> None:
        widest = max(range(len(self.correct)), key=lambda number: len(self.correct[number]))
        least, most = len(self.correct[widest]), len(self.descriptions)
        if not least <= capacity <= most:
            raise ConfigError(
                f"tool_capacity is {capacity}, but in {self.path} sample {widest} has {least} correct "
                f"tool{'s' if least > 1 else ''} and there are {most} tools in all. Choose from {least} to {most}."
            )

    def candidates(self, index: int, capacity: int, seed: int) -> list[int]:
        """A sample's correct tools among wrong ones, shuffled. They depend on the arguments alone."""
        luck = random.Random(int_key("candidates", seed, index))
        correct = self.correct[index]
        # Among any `capacity` distinct tools, enough are wrong. Sampling a range touches only what it draws.
        wrong = [tool for tool in luck.sample(range(len(self.descriptions)), capacity) if tool not in correct]
        offered = [*correct, *wrong[: capacity - len(correct)]]
        luck.shuffle(offered)
        return offered


def _entries(content: Any, key: str, path: Path) -> list[dict[str, Any]]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise ConfigError(
            f'{path}: "{key}" must be a list of objects. The file is {{"tools": [...], "samples": [...]}}.'
        )
    return entries


def _tool_id(value: Any, place: str) -> str:
    """7, 7.0 and "7" are one id: a spreadsheet turns one into another."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ConfigError(f"{place} has the tool id {value!r}. Use a whole number or a string.")
    return str(value).strip()


def _text(entry: dict[str, Any], key: str, place: str) -> str:
    text = entry.get(key)
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f'{place} has no "{key}" text. Add it, or remove the entry.')
    return text


def _correct(sample: dict[str, Any], position: dict[str, int], place: str) -> tuple[int, ...]:
    ids = sample.get("tools")
    if not isinstance(ids, list) or not ids:
        raise ConfigError(f'{place} has no tools. List the id of at least one under "tools", or remove it.')
    for tool_id in ids:
        if _tool_id(tool_id, place) not in position:
            raise ConfigError(f"{place} names the tool id {tool_id!r}, which no tool has. Correct it, or add the tool.")
    return tuple(dict.fromkeys(position[_tool_id(tool_id, place)] for tool_id in ids))
