"""Rows for lm-eval's own tasks, made up from the names of the fields that their templates and functions read."""

import re
from functools import cache
from pathlib import Path

from jinja2 import meta
from lm_eval.utils import env

ROWS = 12
_TEMPLATES = ("doc_to_text", "doc_to_target", "doc_to_choice", "description", "gen_prefix")
_FUNCTIONS = (*_TEMPLATES, "process_docs", "process_results")
_READ = re.compile(r"""\b(?:doc|x|example|line|row|item|sample|entry)(?:\[|\.get\()["']([\w .-]+)["']""")
_LISTS = re.compile(r"choices|options|answers|targets|references|aliases|candidates|all_classes|tokens|endings")
_LABELS = re.compile(r"answer|label|target|gold|correct|key", re.IGNORECASE)
_WORDS = ["red fox", "blue whale", "old oak tree", "small green frog"]


def _text(name, n):
    return f"The {name} of item {n} is about the {_WORDS[n % 4]} today."


def _list(n):
    return [f"the {word} is number {n}" for word in _WORDS]


# Tasks disagree on what an answer is, so each of these is tried until lm-eval can run the task.
_ANSWERS = (
    lambda n: f"It is the {_WORDS[n % 4]} again, so \\boxed{{{n + 2}}}. #### {n + 2}",
    lambda n: "ABCD"[n % 4],
    lambda n: n % 2 + 1,
    lambda n: n % 2,
    lambda n: [_WORDS[n % 4], f"number {n}"],
    lambda n: {"text": [_WORDS[n % 4]], "answer_start": [0], "aliases": [_WORDS[n % 4]], "value": _WORDS[n % 4]},
)
SHAPES = len(_ANSWERS)
_DATE = {"day": "", "month": "", "year": ""}
_EMOTIONS = {f"emotion{i}": word for i, word in enumerate(["Joy", "Fear", "Pride", "Shame"], 1)}
_OF_A_FAMILY = {
    "drop": {
        "answer": lambda n: {"number": str(n), "date": _DATE, "spans": []},
        "validated_answers": lambda n: {"number": [str(n)], "date": [_DATE], "spans": [[]]},
    },
    "eq_bench": dict.fromkeys(
        ("reference_answer", "reference_answer_fullscale"),
        lambda n: str(_EMOTIONS | {f"{key}_score": n % 9 for key in _EMOTIONS}),
    ),
    "jsonschema_bench": {"json_schema": lambda n: '{"type": "integer"}'},
    "portuguese_bench": {"relatedness_score": lambda n: n % 4 + 1.5},
    "polemo2": {"target": lambda n: "__label__meta_" + ("zero", "minus_m", "plus_m", "amb")[n % 4]},
    "japanese_leaderboard": {"ctxs": lambda n: {"text": _list(n), "has_answer": [True, False, False, False]}},
    "noreval": {"language": lambda n: ("nob", "nno")[n % 2]},
    "mmlu_prox": {f"option_{i}": lambda n, i=i: f"choice {n + i}" for i in range(10)},
}


def fields_of(config):
    names = set()
    for section in (config, config.get("fewshot_config") or {}):
        for key in _FUNCTIONS:
            value = section.get(key)
            if not isinstance(value, str):
                continue
            if value.startswith("/") and "/lm_eval/tasks/" in value:
                names |= _read_in(Path(value.rpartition(".")[0] + ".py"))
            elif "{" in value:
                names |= _variables(value)
            elif key in _TEMPLATES[:3] and len(value) < 40:
                names.add(value)
    return names


@cache
def _read_in(module):
    return set(_READ.findall(module.read_text())) if module.is_file() else set()


@cache
def _variables(template):
    return meta.find_undeclared_variables(env.parse(template))


def rows(family, names, shape, split, subjects):
    """`subjects` are the values by which some tasks pick their rows out of a larger table."""
    first = 100 * (len(split) + ord(split[0]) % 7)

    special = _OF_A_FAMILY.get(family, {})

    def value(name, n):
        if name in special:
            return special[name](n)
        if name in ("category", "subject") and subjects:
            return subjects[(n - first) // ROWS]
        if name == "translation":
            return {code: _text(code, n) for code in ("en", "de", "fr", "ro", "ar")}
        if name == "choices" and shape == 1:
            return {"text": _list(n), "label": list("ABCD")}
        if _LISTS.search(name) and shape != 5:
            return _list(n)
        if name.endswith(("_index", "_idx")):
            return n % 4
        if name == "solution":
            return _ANSWERS[0](n)
        return _ANSWERS[shape](n) if _LABELS.search(name) and " " not in name else _text(name, n)

    count = ROWS * max(1, len(subjects) if {"category", "subject"} & set(names) else 1)
    return [{name: value(name, n) for name in sorted({*names, *special})} for n in range(first, first + count)]
