"""Cases as the files that `lm_eval --output_path DIR --log_samples` writes, one such folder for each case."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from raybench.analysis.rows import CaseRow, Row
from raybench.errors import ConfigError
from raybench.report.output import writing
from raybench.report.rows import rows_of, strict_json
from raybench.store.results import Results

_COLUMNS = ("case_id", "doc_id", "repeat", "text", "metrics", "filtered")
log = logging.getLogger(__name__)


def export_lm_eval(results: Results, folder: Path) -> list[Path]:
    rows = results.cases().to_pylist()
    # The layout has no place to say that a score covers only some documents.
    cases = {row["case_id"]: CaseRow(row) for row in rows if row["status"] == "done"}
    if not cases:
        raise ConfigError(f"{results.files.label} has no finished case. Let the run finish, or use --format csv.")
    if len(cases) < len(rows):
        log.info(f"{len(rows) - len(cases):,} cases are not done, and are left out.")
    runs = results.runs()
    version = runs[-1]["versions"].get("lm-eval") if runs else None
    written, hashes = [], {}
    documents: dict[str, dict[tuple[int, int], Row]] = {}
    samples = rows_of(results.sample_pieces(case_ids=list(cases), columns=_COLUMNS))
    for case_id, of_case in itertools.groupby(samples, itemgetter("case_id")):
        case = cases[case_id]
        key = case["documents_key"]
        if key not in documents:
            documents[key] = {(row["doc_id"], row["repeat"]): row for row in results.documents(key).to_pylist()}
        sampling = case.settings.sampling()
        answers = (list(repeats) for _, repeats in itertools.groupby(of_case, itemgetter("doc_id")))
        scored = (repeats for repeats in answers if repeats[0]["metrics"] is not None)
        lines = (line for repeats in scored for line in _sample_lines(repeats, documents[key], sampling))
        written.append(_path(folder, case, cases, f"samples_{_safe(case['task'])}_{{}}.jsonl"))
        hashes[case_id] = _write_by_filter(lines, written[-1])
    # A case whose samples are all lost gets no results either.
    cases = {case_id: case for case_id, case in cases.items() if set(case["members"] or [case_id]) <= set(hashes)}
    for case in cases.values():
        written.append(_path(folder, case, cases, "results_{}.json"))
        with writing(written[-1]) as file:
            content = _results(case, cases, hashes) | {"lm_eval_version": version}
            json.dump(json.loads(strict_json(content)), file, indent=2, ensure_ascii=False)
    return written


def _write_by_filter(lines: Iterator[Row], path: Path) -> str:
    """lm-eval lists all documents for one filter, then for the next. Returns its hash of the task."""
    with writing(path) as file, contextlib.ExitStack() as stack:
        waiting: dict[str, tuple[IO[str], list[str]]] = {}
        for line in lines:
            if line["filter"] not in waiting:
                waiting[line["filter"]] = stack.enter_context(tempfile.TemporaryFile("w+")), []
            scratch, hashes = waiting[line["filter"]]
            scratch.write(strict_json(line) + "\n")
            hashes.append(line["doc_hash"] + line["prompt_hash"] + line["target_hash"])
        for scratch, _ in waiting.values():
            scratch.seek(0)
            shutil.copyfileobj(scratch, file)
    return _hash("".join(text for _, hashes in waiting.values() for text in hashes))


def _safe(name: str) -> str:
    """As lm-eval names a model's folder, and never one that leads out of ours."""
    name = re.sub(r"[\"<>:/|\\?*\[\]]+", "__", name)[-150:]
    return name if name.strip(".") else "model"


def _path(folder: Path, case: CaseRow, cases: dict[str, CaseRow], pattern: str) -> Path:
    """Named by the time of the last sample, so that exporting again replaces the files."""
    finished = max(cases[case_id]["last_sample_at"] for case_id in case["members"] or [case["case_id"]])
    name = f"{finished:%Y-%m-%dT%H-%M-%S.%f}".join(pattern.rsplit("{}", 1))
    return folder / str(case["case_id"]) / _safe(case["model_path"]) / name


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _sample_lines(samples: list[Row], documents: dict[tuple[int, int], Row], sampling: Row) -> Iterator[Row]:
    """One line for each of the task's filters."""
    first = samples[0]
    prompts = [documents[sample["doc_id"], sample["repeat"]] for sample in samples]
    doc, target = json.loads(prompts[0]["doc"]), prompts[0]["target"]
    filtered = json.loads(first["filtered"] or "null") or {"none": [first["text"]]}
    repeats = len(samples) // len(next(iter(filtered.values())))
    generation = {"temperature": sampling["temperature"], "max_gen_toks": sampling["max_tokens"]}
    scored = {tuple(key.rsplit(",", 1)): value for key, value in json.loads(first["metrics"] or "{}").items()}
    for name, responses in filtered.items():
        metrics = {metric: value for (metric, of_filter), value in scored.items() if of_filter == name}
        yield {
            "doc_id": first["doc_id"],
            "doc": doc,
            "target": target,
            "arguments": {
                f"gen_args_{index}": {"arg_0": prompt["prompt"], "arg_1": {"until": prompt["until"], **generation}}
                for index, prompt in enumerate(prompts[::repeats])
            },
            "resps": [
                [s["text"] for s in samples[start : start + repeats]] for start in range(0, len(samples), repeats)
            ],
            "filtered_resps": responses,
            "filter": name,
            "metrics": list(metrics),
            "doc_hash": _hash(json.dumps(doc, indent=2, ensure_ascii=False)),
            "prompt_hash": _hash(prompts[0]["prompt"]),
            "target_hash": _hash(target),
            **metrics,
        }


def _metrics(case: CaseRow) -> dict[str, Any]:
    values = {name: value for name, value in case.items() if "," in name and value is not None}
    errors = ("_stderr,".join(name.rsplit(",", 1)) for name in values if "_stderr," not in name)
    missing = {name: "N/A" for name in errors if name not in values}
    return {"name": case["task"], "alias": case["task"], "sample_len": case["n_docs"], **values, **missing}


def _results(case: CaseRow, cases: dict[str, CaseRow], hashes: dict[str, str]) -> dict[str, Any]:
    settings = case.settings
    members = [cases[case_id] for case_id in case["members"] or ()]
    tasks = {row["task"]: row for row in members or [case]}
    everything = {case["task"]: case, **tasks}
    return {
        "results": {name: _metrics(row) for name, row in everything.items()},
        **({"groups": {case["task"]: _metrics(case)}} if members else {}),
        "group_subtasks": {case["task"]: list(tasks)} if members else {},
        "configs": {name: {"task": name, "output_type": "generate_until"} for name in tasks},
        "versions": dict.fromkeys(tasks, "N/A"),
        "n-shot": {} if settings["num_fewshot"] is None else dict.fromkeys(tasks, settings["num_fewshot"]),
        "higher_is_better": {
            name: {row["metric"].rpartition(",")[0]: row["higher_is_better"]}
            for name, row in everything.items()
            if row["metric"]
        },
        "n-samples": {
            name: {"original": None if settings["dataset_limit"] else row["n_docs"], "effective": row["n_docs"]}
            for name, row in tasks.items()
        },
        "config": {
            "model": case["backend"],
            "model_args": settings.nested()["engine"],
            "limit": settings["dataset_limit"],
            "gen_kwargs": settings.sampling(),
            "fewshot_seed": settings["fewshot_seed"],
        },
        "date": max(row["last_sample_at"] for row in tasks.values()).timestamp(),
        "task_hashes": {name: hashes.get(row["case_id"]) for name, row in tasks.items()},
        "model_source": case["backend"],
        "model_name": case["model_path"],
        "model_name_sanitized": _safe(case["model_path"]),
        "system_instruction": settings["system_instruction"],
        "fewshot_as_multiturn": settings["fewshot_as_multiturn"],
        "raybench": {name: case[name] for name in ("case_id", "tpf", "tpf_mean", "nfe", "output_tokens", "simulated")},
    }
