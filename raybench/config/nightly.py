"""vllm-ascend's nightly test files, read as sweeps of included cases. docs/gates.md has the mapping."""

import os
import re
from pathlib import Path
from typing import Any

from raybench.config import fields, serving, targets
from raybench.config.experiments import check_keys, include_all
from raybench.config.points import Point, Reader, section_at
from raybench.config.sweep import Sweep
from raybench.config.yaml_reader import Section, located, plain, read_mapping
from raybench.errors import ConfigError

_TASKS = {
    "gsm8k": "gsm8k",
    "aime2024": "aime24",
    "aime2025": "aime25",
    "gpqa": "gpqa_diamond_cot_zeroshot",
    "math": "minerva_math500",
    "math500": "minerva_math500",
}
"""By the first word of a data set's name, or the folder of its `dataset_conf`."""
_CASE_KEYS = ("envs", "server_cmd_extra", "benchmarks", "service_mode")
_IGNORED_OF_A_CASE = (
    *("test_content", "prompts", "api_keyword_args", "expected_response", "mm_request", "special_dependencies"),
    *("kv_pool", "benchmark_comparisons_args"),
)
_DATA_KEYS = ("dataset_path", "dataset_path_local", "dataset_conf", "request_conf")
_BODY_KEYS = ("top_k", "top_p", "min_p", "presence_penalty", "repetition_penalty")
_KEPT = ("case_type", *targets.LOAD, *targets.TARGET, "temperature", "seed")
_IGNORED_OF_A_BENCHMARK = ("model_path", "trust_remote_code", "no_pred", "ignore_eos", "do_sample", "eos_token_id")
_ACCURACY_TEMPERATURE = 0.6


def is_nightly(document: Section) -> bool:
    return "test_cases" in document or {"deployment", "model"} <= document.keys()


def read_into(sweep: Sweep, document: Section, reader: Reader, overrides: Section) -> None:
    overridden = {key.rpartition(".")[2] for key in overrides}
    if "test_cases" in document:
        tests = [(test, _one_node(test, sweep, "base_url" in overridden)) for test in _listed(document, "test_cases")]
    else:
        tests = [(document, _several_nodes(document))]
    data_sets = _DataSets(sweep, document, reader, is_overridden="dataset_name" in overridden)
    points = []
    for test, server in tests:
        benchmarks = section_at(test, "benchmarks")
        if not any(benchmarks.values()):
            sweep.notices.append(f"{test.place}: {server['job_name']} has no benchmarks, so it is left out.")
        for key in filter(benchmarks.get, benchmarks):
            benchmark = section_at(benchmarks, key)
            _note_ignored(sweep, benchmark, _IGNORED_OF_A_BENCHMARK)
            point = Point(benchmark.place)
            point.update(reader.point(located({"backend": "server", **server}, test.place)))
            point.update(read_benchmark(key, benchmark, reader))
            point.update(data_sets.point(benchmark))
            points.append(point)
    if not points:
        raise ConfigError(f"{document.place}: no test has `benchmarks`, so there is nothing to run. Add one.")
    envs = [{name: value for name, value in p.values.items() if name.startswith("envs.")} for p in points]
    include_all(sweep, points)
    if any(list(each.items()) != list(envs[0].items()) for each in envs):
        # The results list a test's variables in its own order, which sharing some of them would lose.
        sweep.common.values = {k: v for k, v in sweep.common.values.items() if not k.startswith("envs.")}
        for point, variables in zip(points, envs, strict=True):
            point.values = {k: v for k, v in point.values.items() if k not in variables} | variables


def _listed(parent: Section, key: str) -> list[Section]:
    entries = parent[key]
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, Section) for entry in entries):
        raise ConfigError(f"{parent.at(key)}: `{key}` must list at least one mapping.")
    return list(entries)


def _note_ignored(sweep: Sweep, section: Section, keys: tuple[str, ...]) -> None:
    sweep.notices += [f"{section.at(key)}: {key} is ignored." for key in keys if key in section]


def _one_node(test: Section, sweep: Sweep, is_running: bool) -> dict[str, Any]:
    if test.get("service_mode") not in (None, "openai"):
        raise ConfigError(
            f"{test.at('service_mode')}: raybench starts one server for a test, so it cannot run service_mode "
            f"{test['service_mode']!r}. Start the servers yourself, and give their base_url in a sweep."
        )
    check_keys(test, required=("name", "model", "server_cmd"), optional=_CASE_KEYS + _IGNORED_OF_A_CASE)
    if not str(test["name"]).strip():
        raise ConfigError(f"{test.at('name')}: the name is blank. It names the results file, so give one.")
    _note_ignored(sweep, test, _IGNORED_OF_A_CASE)
    model = fields.checked(str, test["model"], "model", test.at("model"))
    command = ["vllm", "serve", model]
    for key in filter(test.get, ("server_cmd", "server_cmd_extra")):
        command += serving.command(test[key], key, test.at(key))
    server = {"deployment": {"mix": " ".join(command)}} if is_running else {"serve_cmd": command}
    return {"job_name": str(test["name"]), "model_path": model, "envs": section_at(test, "envs"), **server}


def _several_nodes(document: Section) -> dict[str, Any]:
    nodes = _listed(document, "deployment")
    roles = section_at(document, "disaggregated_prefill")
    is_split = bool(roles.get("enabled"))
    prefillers = fields.checked(list[int], roles.get("prefiller_host_index") or [], "prefiller_host_index", roles.place)
    lines: dict[str, str] = {}
    for index, node in enumerate(nodes):
        if not isinstance(node.get("server_cmd"), str):
            raise ConfigError(f"{node.at('server_cmd')}: a node needs a `server_cmd`. Write it as one line of text.")
        role = "node" if not is_split else "prefill-" if index in prefillers else "decode-"
        lines[f"{role}{sum(name.startswith(role) for name in lines)}"] = node["server_cmd"].strip()
    return {
        "job_name": str(document.get("test_name") or "untitled_test"),
        "model_path": fields.checked(str, document["model"], "model", document.at("model")),
        # No server gets these. They go into the export, which spells them as Python does.
        "envs": {name: str(value) for name, value in section_at(nodes[0], "envs").items()},
        "deployment": {"pd" if is_split else "dp": lines},
    }


def read_benchmark(key: str, benchmark: Section, reader: Reader) -> Point:
    """Its settings, apart from the server and the data."""
    known = (*_KEPT, *_DATA_KEYS, *_BODY_KEYS, "thinking", *_IGNORED_OF_A_BENCHMARK)
    check_keys(benchmark, required=("case_type",), optional=known)
    path, conf = (serving.as_text(benchmark.get(name) or "") for name in ("dataset_path", "dataset_conf"))
    implied = {
        "label": key,
        "benchmark_name": path.split("/", 1)[-1] or conf.partition("/")[0] or key,
        "apply_chat_template": "chat" in str(benchmark.get("request_conf") or "chat"),
        "temperature": _ACCURACY_TEMPERATURE if benchmark["case_type"] == "accuracy" else 0,
    }
    body = {name: plain(benchmark[name]) for name in _BODY_KEYS if benchmark.get(name) is not None}
    if benchmark.get("thinking"):
        body["chat_template_kwargs"] = {"thinking": True}
    point = reader.point(located(implied | ({"backend_args.extra_body": body} if body else {}), benchmark.place))
    for name in _KEPT:
        if name in benchmark and (benchmark[name] is not None or name in targets.LOAD):
            point.put(name, reader.value(name, benchmark[name], benchmark.at(name)), benchmark.at(name))
    if complaint := targets.half_a_target(point.values):
        raise ConfigError(f"{benchmark.place}: {complaint}")
    return point


class _DataSets:
    """From a benchmark's ModelScope id to an lm-eval task and its data."""

    def __init__(self, sweep: Sweep, document: Section, reader: Reader, *, is_overridden: bool) -> None:
        self._sweep, self._reader, self._is_overridden = sweep, reader, is_overridden
        beside = sweep.folder / "_datasets.yml"
        self._mappings = [section_at(document, "_datasets"), *([read_mapping(beside)] if beside.is_file() else [])]

    def point(self, benchmark: Section) -> Point:
        name, place = str(benchmark.get("dataset_path") or ""), benchmark.at("dataset_path")
        for mapping in self._mappings:
            if name in mapping:
                point = self._reader.point(section_at(mapping, name), "eval")
                if "dataset_name" not in point.values:
                    raise ConfigError(f"{mapping.at(name)}: dataset_name is missing. Add the lm-eval task to run.")
                return point
        if self._is_overridden:
            return Point(place)
        words = (re.split(r"[-_]", name.rpartition("/")[2])[0], str(benchmark.get("dataset_conf")).partition("/")[0])
        task = next((_TASKS[word.lower()] for word in words if word.lower() in _TASKS), None)
        if task is None:
            raise ConfigError(
                f"{place}: no lm-eval task is known for the data set {name!r}. Map it in _datasets.yml beside this "
                f"file: `{name}: {{dataset_name: TASK, dataset_data_files: FILE}}`."
            )
        local = str(benchmark.get("dataset_path_local") or (name if name.startswith(("/", ".", "~")) else ""))
        self._sweep.notices.append(
            f"{local or name} runs as lm-eval's {task}, with that task's prompts{'' if local else ' and data'}. A "
            "baseline measured with AISBench may not carry over. _datasets.yml can name another task or file."
        )
        return self._reader.point(located({"dataset_name": task, **(self._files(local) if local else {})}, place))

    def _files(self, written: str) -> dict[str, Any]:
        if not Path(self._reader.path(written)).is_dir():
            return {"dataset_data_files": written, "num_fewshot": 0}
        files = {split: os.path.join(written, f"{split}.jsonl") for split in ("test", "train")}
        train = Path(self._reader.path(files["train"]))
        return {"dataset_data_files": files} if train.is_file() and train.stat().st_size else self._files(files["test"])
