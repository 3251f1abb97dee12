"""Checking a machine or each node of a cluster, without starting an engine."""

import contextlib
import os
import platform
import socket
from importlib import metadata
from typing import Any

from raybench.cluster import connection, ray_private
from raybench.cluster.nodes import RESOURCE, Node, choose_device
from raybench.cluster.ray_pool import live_nodes, on_node
from raybench.config.schema import Resources
from raybench.config.settings import Settings
from raybench.engines import weights
from raybench.engines.diffulex import source
from raybench.engines.protocol import Device
from raybench.engines.registry import backend_type
from raybench.errors import ConfigError, Missing

_PACKAGES = ("raybench", "ray", "torch", "transformers", "lm-eval", "torch-npu")
_ANSWER_S = 120.0


def examine(models: list[Settings], resources: Resources, address: str | None) -> list[dict[str, Any]]:
    """One row for each node. `problems` lists what would keep engines with these settings from starting there."""
    address = connection.cluster_address(address)
    if address is None:
        nodes = [_this_machine()]
        device = choose_device(resources, nodes)
        return _rows(nodes, [_inspect(models, device)], device)
    with connection.joined(address):
        import ray

        nodes = live_nodes()
        device = choose_device(resources, nodes)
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
    resources = {"CPU": float(os.cpu_count() or 1)}
    kind = None
    for name, found in ray_private.local_accelerators().items():
        resources[name], kind = found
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
        if not backend.loads_weights:
            continue
        names = [settings["model_path"], settings["lora_path"]] if settings["use_lora"] else [settings["model_path"]]
        for name in names:
            try:
                weights.locate(name, download=False)
                present[name] = "present"
            except Missing as error:
                present[name] = "missing" if weights.is_folder(name) else "to download"
                if weights.is_folder(name):
                    problems[str(error)] = None
    return found | {"models": present, "problems": list(problems)}
