"""The built-in task `sums`: made-up word problems, of the kind that the model `raybench/sums` was trained on.

Each step can be worded in several ways of different length and likelihood, and each number depends on the one
before. So a decoder that accepts too much at once garbles a sentence or gets a sum wrong, as real ones do.
"""

import random
from typing import Annotated, Any

from pydantic import Field

from raybench.config import fields, schema
from raybench.errors import ConfigError
from raybench.tasks.protocol import TaskError

_ARGUMENTS: dict[str, Any] = {"documents": Annotated[int, Field(ge=1, le=1_000_000)], "seed": schema.Natural}
_LARGEST = 40
_NAMES = ("Ada", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jade", "Kai", "Lena")
_THINGS = ("apples", "beads", "books", "cards", "coins", "eggs", "hats", "keys", "pens", "shells")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday")
_OPENINGS = (
    "",
    "Let us go day by day. ",
    "We follow the {things} in order. ",
    "We need the number of {things} at the end. ",
)
_STARTS = (
    "{name} starts with {count} {things}.",
    "At first {name} has {count} {things}.",
    "There are {count} {things} to begin with.",
)
_LINKS = ("On {day}", "Then on {day}", "When {day} comes,")
_RESULTS = (", so {name} has {sum} {things}.", ", which makes {sum}.", ". Now there are {sum} {things}.", ": {sum}.")
_ENDINGS = (
    "So {name} has {count} {things}.",
    "{name} ends with {count} {things}.",
    "The answer is {count}.",
    "In the end there are {count} {things}.",
)


def load(data_files: Any = None, documents: Any = 1319, seed: Any = 1, **_: Any) -> dict[str, Any]:
    """For lm-eval. There are as many documents as GSM8K has, and more of them begin with the same."""
    import datasets

    if data_files:
        raise TaskError("sums makes up its own documents. Remove dataset_data_files.", "dataset_data_files")
    luck = random.Random(_checked("seed", seed))
    return {"test": datasets.Dataset.from_list([problem(luck) for _ in range(_checked("documents", documents))])}


def problem(luck: random.Random) -> dict[str, str]:
    """A question, and a worked answer that ends in `#### NUMBER`."""

    def usual(forms: tuple[str, ...], likeliest: int = 0) -> str:
        return luck.choices(forms, [0.4 ** ((index - likeliest) % len(forms)) for index in range(len(forms))])[0]

    name, things, count = luck.choice(_NAMES), luck.choice(_THINGS), luck.randint(5, _LARGEST - 5)
    words = {"name": name, "things": things}
    question = [f"{name} has {count} {things}."]
    answer = [(usual(_OPENINGS, len(name)) + usual(_STARTS, len(things))).format(**words, count=count)]
    for step, day in enumerate(_DAYS[: luck.randint(3, 4)]):
        change = luck.randint(2, 9)
        gains = count - change < 2 or (count + change <= _LARGEST and luck.random() < 0.5)
        verb = luck.choice(["buys", "finds"] if gains else ["sells", "loses"])
        before, count = count, count + change if gains else count - change
        question.append(f"On {day} {name} {verb} {change}.")
        event = usual((f"{verb} {change}", f"has {change} {'more' if gains else 'fewer'}"))
        equation = f"{before} {'+' if gains else '-'} {change} = {count}"
        result = usual(_RESULTS, len(things) + gains).format(**words, sum=equation)
        answer.append(f"{usual(_LINKS, step).format(day=day)} {name} {event}{result}")
    question.append(f"How many {things} does {name} have now?")
    answer.append(usual(_ENDINGS, len(name)).format(**words, count=count) + f"\n#### {count}")
    return {"question": " ".join(question), "answer": " ".join(answer)}


def _checked(name: str, value: Any) -> int:
    try:
        return int(fields.checked(_ARGUMENTS[name], value, f"task_args.{name}", "sums"))
    except ConfigError as error:
        raise TaskError(str(error), f"task_args.{name}") from None
