"""Checking a machine or each node of a cluster, without starting an engine."""

import contextlib
import platform
import socket
from importlib import metadata
from typing import Any, cast

from raybench.cluster import connection
from raybench.config.settings import Settings
from raybench.config.sweep import Sweep
from raybench.engines import weights
from raybench.engines.diffulex import source
from raybench.engines.protocol import Device
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing
from raybench.planner.planner import Planner, one_per_model
from raybench.runner.cluster import RESOURCE, Node, live_nodes, on_node
from raybench.tasks.pool import TaskPool

_PACKAGES = ("raybench", "ray", "torch", "transformers", "lm-eval", "torch-npu")
_ANSWER_S = 120.0


def examine(sweep: Sweep | None, address: str | None) -> list[dict[str, Any]]:
    """One row for each node. `problems` lists what would keep the sweep's engines from starting there."""
    models: list[Settings] = []
    if sweep is not None:
        with TaskPool(1) as pool:
            models = [case.settings for case in one_per_model(Planner(sweep, pool, lenient=True).add_grid())]
    address = connection.cluster_address(address)
    if address is None:
        nodes = [_this_machine()]
        device = _device(sweep, nodes)
        return _rows(nodes, [_inspect(models, device)], device)
    with connection.joined(address):
        import ray

        nodes = live_nodes()
        device = _device(sweep, nodes)
        inspect = ray.remote(num_cpus=0, max_retries=0)(_inspect)
        calls = [inspect.options(**on_node(node.id)).remote(models, device) for node in nodes]
        ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_S)
        findings = []
        for call in calls:
            try:
                findings.append(ray.get(call, timeout=1))
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                findings.append({"problems": [f"it did not answer ({reason}). Is raybench installed there?"]})
        return _rows(nodes, findings, device)


def _device(sweep: Sweep | None, nodes: list[Node]) -> Device:
    if sweep is not None and sweep.resources.device != "auto":
        return sweep.resources.device
    present = (kind for kind in ("gpu", "npu") if any(node.resources.get(RESOURCE[kind]) for node in nodes))
    return cast(Device, next(present, "cpu"))


def _rows(nodes: list[Node], findings: list[dict[str, Any]], device: Device) -> list[dict[str, Any]]:
    rows = []
    for node, found in zip(nodes, findings, strict=True):
        runs_engines = bool(node.resources.get(RESOURCE[device]))
        blank = dict.fromkeys(("python", *_PACKAGES, "diffulex", "models"))
        row = {"node": node.name, "devices": node.shape(), "runs_engines": runs_engines, **blank, **found}
        rows.append(row if runs_engines else row | {"problems": []})
    if not any(row["runs_engines"] for row in rows):
        rows[0]["problems"] = [f"no node has a {RESOURCE[device]} now. Add one, or change resources.device."]
    return rows


def _this_machine() -> Node:
    import psutil
    from ray._private import accelerators

    resources = {"CPU": float(psutil.cpu_count() or 1)}
    kind = None
    for name, manager in (
        ("GPU", accelerators.NvidiaGPUAcceleratorManager),
        ("NPU", accelerators.NPUAcceleratorManager),
    ):
        if count := manager.get_current_node_num_accelerators():
            resources[name], kind = count, manager.get_current_node_accelerator_type()
    return Node("", socket.gethostname(), resources, kind)


def _inspect(models: list[Settings], device: Device) -> dict[str, Any]:
    found: dict[str, Any] = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    version = source.installed_version()
    found["diffulex"] = source.CHECKED_COMMIT if version == source.CHECKED_VERSION else version
    present: dict[str, str] = {}
    problems: dict[str, None] = {}
    for settings in models:
        try:
            backend = backend_type(settings["backend"])()
            problems.update(dict.fromkeys(filter(None, [backend.lacks()])))
            backend.check_device(device)
        except ConfigError as error:
            problems[str(error)] = None
            continue
        names = [settings["model_path"], *[settings["lora_path"]] * settings["use_lora"]]
        for name in names if backend.loads_weights else ():
            try:
                weights.locate(name, download=False)
                present[name] = "present"
            except Missing as error:
                present[name] = "missing" if weights.is_folder(name) else "to download"
                if weights.is_folder(name):
                    problems[str(error)] = None
    return found | {"models": present, "problems": list(problems)}
