"""Diffulex's own HTTP server, as a target of the server backend."""

import shutil
import sys

import pytest

import raybench
from tests.kit.make_tiny_models import MASK_ID

pytestmark = pytest.mark.diffulex

COLUMNS = ["doc_id", "output_ids", "nfe", "finish_reason", "raw_text", "text"]
SHAPE = {
    "model_name": "dream",
    "decoding_strategy": "multi_bd",
    "block_size": 8,
    "buffer_size": 2,
    "max_model_len": 256,
}


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "chat"), [(1, False), (2, True)])
def test_two_servers_on_a_node_give_the_answers_of_the_diffulex_backend(on_gpus, bench, sweep_of, models, ranks, chat):
    thresholds, model = [0.2, 0.9], shutil.copytree(models / "dream", bench.folder / "dream")
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:")
    flags = {"--" + name.replace("_", "-"): value for name, value in SHAPE.items()}
    common = {"model_path": str(model), "apply_chat_template": chat, "max_nfe": 20, "tensor_parallel_size": ranks}
    command = [sys.executable, "-m", "diffulex.server", "--model", "{model}", "--host", "127.0.0.1"]
    served = common | {
        "backend": "server",
        "serve_cmd": [*command, "--disable-prefix-caching", "--tensor-parallel-size", ranks],
        "serve_args": flags,
        "backend_args": {"log_dir": str(bench.folder / "logs")},
        "grid": {"serve_args.--accept-threshold": thresholds},
        "dataset_name": "sums",
        "include_path": str(bench.tasks),
        "max_tokens": 48,
        "resources": {"engines": 2, "max_retries": 0},
    }

    theirs = raybench.run(served, bench.folder / "served")
    ours = raybench.run(
        sweep_of(grid={"accept_threshold": thresholds}, resources={"engines": 1}, **common), bench.store
    )

    assert theirs.cases()["status"].to_pylist() == ["done", "done"], theirs.cases()["error"]
    expected = ours.samples(columns=COLUMNS).to_pylist()
    for sample in expected:
        sample["output_ids"] = [token for token in sample["output_ids"] if token != MASK_ID]
    assert theirs.samples(columns=COLUMNS).to_pylist() == expected
    assert theirs.cases()["tpf"] == ours.cases()["tpf"] and len(set(ours.cases()["nfe"].to_pylist())) == 2
    assert theirs.runs()[-1]["engine_starts"] == 2
