"""`ray start` nodes and the Jobs API, in a network and process namespace of their own."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

import raybench

pytestmark = [pytest.mark.slow, pytest.mark.alone]

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
SCENARIO = """
set -e
ip link set lo up
start() { python -m tests.cluster.ray_start start --object-store-memory 80000000 --disable-usage-stats "$@"; }
start --head --port 6379 --num-cpus 1 --temp-dir "$HOME/ray" --dashboard-host 127.0.0.1
start --address 127.0.0.1:6379 --num-cpus 1 --num-gpus 2 --dashboard-agent-listen-port 52366
cd "$LAPTOP"
if RAY_AUTH_TOKEN=wrong raybench submit sweep.yaml --out "$STORE"; then exit 3; fi
job=$(raybench submit sweep.yaml --out "$STORE" --no-wait)
mv "$LAPTOP" "$LAPTOP.closed"
cd "$HOME"
ray job logs --follow --address http://127.0.0.1:8265 "$job"
mv "$LAPTOP.closed" "$LAPTOP"
if raybench submit "$LAPTOP/sweep.yaml" --out "$STORE" --log nothing; then exit 4; fi
if raybench submit "$LAPTOP/sweep.yaml" --out "$STORE" --set dataset_limit=9 --budget samples=6; then exit 5; fi
"""


@pytest.mark.full
def test_a_submitted_sweep_runs_with_its_files_after_the_laptop_closes(tmp_path):
    if not shutil.which("ip") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs `ip`, and the right to make namespaces")
    from tests.kit.workbench import Workbench

    (tmp_path / "laptop").mkdir()
    laptop = Workbench(tmp_path / "laptop")
    (laptop.folder / ".gitignore").write_text("*.jsonl\n")
    (laptop.folder / "base.yml").write_text("backend: simulated\nnum_fewshot: 2\ndataset_limit: 5\n")
    (laptop.folder / "sweep.yaml").write_text(
        "base: base.yml\neval: {dataset_name: sums, include_path: tasks}\ngrid: {tensor_parallel_size: [1, 2]}\n"
    )
    with tempfile.TemporaryDirectory(prefix="rb", dir="/tmp") as home:
        # With this file Ray asks no cloud for metadata.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = os.environ | {
            "HOME": home,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "LAPTOP": str(laptop.folder),
            "STORE": str(tmp_path / "store"),
        }
        command = [*UNSHARE, "bash", "-c", SCENARIO]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)

    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "the job was not accepted" in done.stderr and "6 samples generated" in done.stderr
    assert "there is no tracker 'nothing'" in done.stderr and "Stopped by the budget samples=6" in done.stderr
    results = raybench.open_results(tmp_path / "store")
    assert results.cases()["n_docs"].to_pylist() == [8, 8]
    assert results.cases()["case_id"].to_pylist() == [
        row["case_id"] for row in raybench.plan(laptop.folder / "sweep.yaml")
    ]
    assert [run["device"] for run in results.runs()] == ["gpu"]
