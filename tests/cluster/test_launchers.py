import shutil
from importlib import metadata

import pytest
import yaml

import raybench
from raybench.cluster.ray_pool import TYPE_LABEL
from raybench.cluster.submit import stage
from tests.kit.workbench import ROOT


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/ascend.yaml"])
def test_a_launcher_file_passes_rays_schema_and_is_closed_to_the_world(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))

    validate_config(config)
    setup = " ".join(config["head_setup_commands"] + config["worker_setup_commands"])
    assert f'"ray[default]=={metadata.version("ray")}"' in setup and "http" not in setup
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1] and config["auth_mode"] == "token"


def test_gpu_workers_scale_from_zero_under_a_head_with_no_gpu():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    head = config["available_node_types"].pop(config["head_node_type"])
    assert "GPU" not in head["resources"]
    assert [(kind["min_workers"], kind["resources"]["GPU"]) for kind in config["available_node_types"].values()] == [
        (0, 8)
    ]
    assert all(TYPE_LABEL in kind["labels"] for kind in config["available_node_types"].values())


def test_no_node_boots_rays_default_image():
    from ray.autoscaler._private.aws.config import DEFAULT_AMI, _check_ami

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())

    _check_ami(config)

    images = {kind["node_config"]["ImageId"] for kind in config["available_node_types"].values()}
    assert len(images) == 1 and images.isdisjoint(DEFAULT_AMI.values())


def test_a_staged_sweep_has_the_same_cases_and_secrets_far_from_its_sources(bench, tmp_path_factory):
    engine = {"backend": "server", "backend_args": {}, "base_url": "http://me:hunter2@127.0.0.1:9/v1"}
    path = bench.sweep(engine, grid={"max_tokens": [8, 16]})
    expected = [(row["case_id"], row["n_docs"]) for row in raybench.plan(path)]
    job = tmp_path_factory.mktemp("job")

    staged = job / stage(raybench.load_sweep(path), job)

    shutil.rmtree(bench.tasks)
    assert [(row["case_id"], row["n_docs"]) for row in raybench.plan(staged)] == expected
    assert "hunter2" in staged.read_text()
