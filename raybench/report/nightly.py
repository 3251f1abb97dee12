"""The results files of vllm-ascend's nightly tests, key for key. docs/gates.md describes them."""

import contextlib
import json
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from raybench.config import fields, secrets, targets
from raybench.config.secret_names import is_secret
from raybench.config.settings import Settings
from raybench.engines.server import commands
from raybench.keys import text_key
from raybench.report.output import writing
from raybench.store.results import Results

_METRICS = {
    "Benchmark_Duration(BD)": ("duration_s", 1000),
    "Prefill_Token_Throughput(PTT)": ("prefill_tokens_per_s", 1),
    "Input_Token_Throughput(ITT)": ("input_tokens_per_s", 1),
    "Output_Token_Throughput(OTT)": ("output_tokens_per_s", 1),
    "Total_Token_Throughput(TTT)": ("total_tokens_per_s", 1),
}
_PLUMBING = {
    *commands.PORT_VARIABLES,
    *("HCCL_IF_IP", "HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "LOCAL_IP", "NIC_NAME"),
    *("MASTER_IP", "DISAGGREGATED_PREFILL_PROXY_SCRIPT"),
}
_SWITCHES = ("topk_optimize", "mlapo", "fused_mc2")
_LONGEST_NAME_BYTES = 200
Row = Mapping[str, Any]


def export_nightly(results: Results, folder: Path) -> list[Path]:
    """One file for each job and server."""
    rows = results.cases().to_pylist()
    in_groups = {member for row in rows for member in row["members"] or ()}
    sweep_names = {sweep["id"]: sweep["name"] for sweep in results.sweeps()}
    versions = {name: version for run in results.runs() for name, version in run["versions"].items()}
    jobs: dict[tuple[str, str], list[tuple[Settings, Row]]] = defaultdict(list)
    for row in rows:
        settings = Settings(json.loads(row["config"]))
        # A group has a score of its own, and only its members have a throughput.
        is_covered = row["members"] if targets.is_performance(settings) else row["case_id"] in in_groups
        if not is_covered and row["status"] != "pruned":
            server = text_key(row["backend"], row["model_path"], settings["base_url"], _command(settings))
            job = settings["job_name"] or sweep_names.get(row["sweep"], "")
            jobs[job, text_key(server, settings.family("envs"))].append((settings, row))
    given = os.environ.get("BENCHMARK_JOB_NAME")
    names = [file_name(job if not given else given if len(jobs) == 1 else f"{given}-{job}") for job, _ in jobs]
    uses = Counter(names)
    written = []
    for name, (key, cases) in zip(names, jobs.items(), strict=True):
        written.append(folder / (f"{name}.json" if uses[name] == 1 else f"{name}-{text_key(key)[:8]}.json"))
        text = json.dumps(_results(cases, versions), indent=2, ensure_ascii=False, allow_nan=False)
        with writing(written[-1]) as file:
            file.write(text)
    return written


def file_name(job: str) -> str:
    safe = re.sub(r"[^\w.+-]", "_", job).lstrip(".-")
    return safe.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "results"


def _results(cases: list[tuple[Settings, Row]], versions: dict[str, str]) -> dict[str, Any]:
    settings = cases[0][0]
    command, envs, deployment = _command(settings), settings.family("envs"), settings["deployment"]
    tasks = [task_entry(*case) for case in cases]
    ascend = os.environ.get("VLLM_ASCEND_VERSION") or os.environ.get("VLLM_ASCEND_REF")
    return {
        "model_name": settings["model_path"],
        "hardware": hardware_label(os.environ.get("VLLM_CI_RUNNER", "")),
        "dtype": dtype(settings["model_path"], command),
        "feature": features(command, envs),
        "vllm_version": versions.get("vllm") or _installed("vllm"),
        "vllm_ascend_version": ascend or versions.get("vllm-ascend", ""),
        "tasks": tasks,
        "serve_cmd": {"mix": " ".join(command)} if command and "mix" in (deployment or ["mix"]) else deployment or {},
        "environment": environment(envs),
        "pass_fail": _word(all(task["pass_fail"] == "pass" for task in tasks)),
    }


def _command(settings: Settings) -> list[str]:
    """Of the server, or of its first node."""
    command, first = commands.arguments(settings), settings["deployment"]
    while first and isinstance(first, dict):
        first = next(iter(first.values()))
    if not command and isinstance(first, str):
        command = first.split(" ")
        if "mix" not in settings["deployment"]:
            with contextlib.suppress(ValueError):
                command = shlex.split(first)
    known = commands.variables(settings)
    return secrets.seal_arguments([commands.filled(part, known) for part in command])


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _word(passed: bool) -> str:
    return "pass" if passed else "fail"


def task_entry(settings: Settings, row: Row) -> dict[str, Any]:
    if targets.is_performance(settings):
        values = {name: row[key] * unit for name, (key, unit) in _METRICS.items() if fields.is_number(row.get(key))}
    else:
        points = targets.measured(settings, row)
        values = {} if points is None else {"accuracy": points}
    target = {name: settings[name] for name in targets.TARGET if settings[name] is not None}
    return {
        "name": settings["benchmark_name"] or settings["label"] or row["task"],
        "metrics": {} if row["status"] == "failed" else {name: round(float(v), 4) for name, v in values.items()},
        "test_input": {name: settings[name] for name in targets.LOAD if name in settings},
        **({"target": target} if target else {}),
        "pass_fail": _word(targets.judge(settings, row).passed),
    }


def hardware_label(runner: str) -> str:
    for label in ("A3", "A2"):
        if re.search(rf"(?<![a-z0-9]){label}(b\d*)?(?![a-z0-9])", runner, re.IGNORECASE):
            return label
    return runner


def environment(envs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: secrets.seal(v) for name, v in envs.items() if name not in _PLUMBING and not is_secret(name)}


def dtype(model: str, command: Sequence[str]) -> str:
    quantization = commands.flag_value(command, "--quantization", "-q")
    scheme = re.search(r"w\d+a\d+", model.lower())
    if quantization == "ascend" and scheme:
        return scheme[0]
    given = commands.flag_value(command, "--dtype") or ""
    floats = {"float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
    return quantization if quantization and quantization != "ascend" else floats.get(given, "bf16")


def features(command: Sequence[str], envs: Mapping[str, Any]) -> list[str]:
    additional = _json_flag(command, "--additional-config")
    speculative = _json_flag(command, "--speculative-config")

    def enabled(name: str) -> Any:
        return isinstance(additional.get(name), dict) and additional[name].get("enabled")

    found = {
        "weight_nz_layout": additional.get("enable_weight_nz_layout"),
        "torchair_graph": enabled("torchair_graph_config"),
        "ascend_scheduler": enabled("ascend_scheduler_config"),
        "aclgraph": _json_flag(command, "--compilation-config").get("cudagraph_mode"),
        str(speculative.get("method") or "speculative"): speculative,
        "expert_parallel": commands.flag_value(command, "--enable-expert-parallel") is not None,
    }
    for name in _SWITCHES:
        found[name] = str(envs.get(f"VLLM_ASCEND_ENABLE_{name.upper()}") or "") not in ("0", "", "false", "False")
    return [name for name, is_on in found.items() if is_on]


def _json_flag(command: Sequence[str], flag: str) -> dict[str, Any]:
    # A recorded command is joined by spaces, so its JSON may lie in several pieces.
    start = re.search(flag.replace("-", "[-_]") + r"[ =](?=\{)", " ".join(command))
    with contextlib.suppress(ValueError):
        return dict(json.JSONDecoder().raw_decode(start.string, start.end())[0]) if start else {}
    return {}
