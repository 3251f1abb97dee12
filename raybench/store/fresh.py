"""Bringing back the samples that `--fresh` set aside.

A fresh run stores its samples under keys that are salted with its id. So the keys that have samples, in the order of
the runs, are each case's history, and no further record is needed.
"""

from collections.abc import Collection

from raybench.errors import ConfigError
from raybench.store import holdings
from raybench.store.marker import run_records, with_salt
from raybench.store.writer import StoreWriter


def undo(store: StoreWriter, keys: Collection[str], sweep_name: str) -> int:
    """For the cases with these unsalted keys, undo the last `--fresh` that set answers aside.

    One of a sweep with this name goes before any other. Returns the number of keys that went back.
    """
    marker = store.marker
    with_samples, with_answers = _stored_keys(store)
    order: list[str | None] = list(dict.fromkeys([None, *marker.runs, *marker.salts.values()]))
    histories = {}
    for key in keys:
        marker.salted(key)  # finds a salt that was lost
        current = marker.salts.get(key)
        earlier = (salt for salt in order[: order.index(current)] if salt not in marker.undone.get(key, ()))
        histories[key] = [*(salt for salt in earlier if with_salt(key, salt) in with_samples), current]

    # For each run, the keys whose answers it set aside, each with the salt of those answers.
    replaced: dict[str | None, dict[str, str | None]] = {}
    for key, history in histories.items():
        answered: list[str | None] = []
        for salt in history:
            if answered:
                replaced.setdefault(salt, {})[key] = answered[-1]
            if with_salt(key, salt) in with_answers:
                answered.append(salt)

    run = _last_fresh(store, [salt for salt in order if salt in replaced], sweep_name)
    for key, salt in replaced[run].items():
        given_up = histories[key][histories[key].index(run) :]
        marker.undone.setdefault(key, []).extend(filter(None, given_up))
        if salt is None:
            del marker.salts[key]
        else:
            marker.salts[key] = salt
    return len(replaced[run])


def _stored_keys(store: StoreWriter) -> tuple[set[str], set[str]]:
    """Those that have samples, and those that have answers."""
    with_samples, with_answers = set(), set()
    for batch in store.samples.scan(["generation_key", "finish_reason", "error"]):
        keys = batch["generation_key"]
        with_samples.update(keys.unique().to_pylist())
        with_answers.update(keys.filter(holdings.is_answer(batch)).unique().to_pylist())
    return with_samples, with_answers


def _last_fresh(store: StoreWriter, run_ids: list[str | None], sweep_name: str) -> str:
    """A run also salts a key when a timed case starts over. Records of earlier releases do not say which it did."""
    records = {record["run_id"]: record for record in run_records(store.files)[0]}
    sweep_ids = {entry["id"] for entry in store.marker.sweeps if entry["name"] == sweep_name}
    fresh = [run for run in run_ids if run and records.get(run, {}).get("fresh", True)]
    if not fresh:
        raise ConfigError(
            f"--undo-fresh: {store.files.label} has no answers of these cases that --fresh set aside, so nothing is "
            "changed. Check --out and --set, or run without the flag."
        )
    of_sweep = [run for run in fresh if records.get(run, {}).get("sweep") in sweep_ids]
    return (of_sweep or fresh)[-1]
