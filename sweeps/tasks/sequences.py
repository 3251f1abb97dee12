"""The documents of the task `sequences`."""

import datasets

SEQUENCES = (
    "january february march april may june july august september october november december",
    "one two three four five six seven eight nine ten eleven twelve",
    "first second third fourth fifth sixth seventh eighth ninth tenth",
    "a b c d e f g h i j k l m n",
    " ".join(map(str, range(1, 21))),
    " ".join(map(str, range(1990, 2008))),
)


def load(**_):
    rows = [
        {"start": ", ".join(items[first : first + 4]), "rest": ", ".join(items[first + 4 : first + 6])}
        for first in range(15)
        for items in map(str.split, SEQUENCES)
        if first + 6 <= len(items)
    ]
    return {"test": datasets.Dataset.from_list(rows)}
