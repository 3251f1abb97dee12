import http.server
import os
import subprocess
import sys
import threading

import pytest

from raybench.config.settings import Settings
from raybench.engines import weights


def test_a_fingerprint_follows_the_content_and_not_the_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("a", "b", "adapter"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(b"1111")

    def of(name, **more):
        return weights.fingerprint(Settings(model_path=str(tmp_path / name), **more), download=False)

    before, stat = of("a"), (tmp_path / "a/model.safetensors").stat()
    assert before == of("b") != of("b", use_lora=True, lora_path=str(tmp_path / "adapter"))
    (tmp_path / "a/model.safetensors").write_bytes(b"2222")
    os.utime(tmp_path / "a/model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert of("a") != before


@pytest.mark.slow
def test_actors_that_start_together_share_one_download_and_later_ones_need_no_hub(tmp_path):
    code = "from raybench.engines.weights import locate; print(locate('sentence-transformers/all-MiniLM-L6-v2'))"
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", code]

    together = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    folders = {process.communicate()[0] for process in together}

    assert folders == {subprocess.check_output(command, env=environment | {"HF_HUB_OFFLINE": "1"}, text=True)}
    assert sum(path.stat().st_size > 2**25 for path in tmp_path.rglob("*") if not path.is_symlink()) == 1


def test_pth_weights_count_unless_they_are_a_trainers_state_beside_the_real_ones(tmp_path):
    def with_content(content):
        (tmp_path / "model.pth").write_bytes(content)
        return weights.fingerprint(Settings(model_path=str(tmp_path)), download=False)

    assert with_content(b"1") != with_content(b"2")
    (tmp_path / "model.safetensors").write_bytes(b"1111")
    assert with_content(b"1") == with_content(b"2")


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *(
            (name, False)
            for name in ("notes.txt", "train.py", "trainer_state.json", "eval_results.json", "optimizer.bin")
        ),
        *((name, True) for name in ("merges.txt", "generation_config.json", "net.py", "helpers.py", "words.txt")),
    ],
)
def test_only_a_file_that_a_loader_could_read_counts(tmp_path, name, counts):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "net.Net"}}')
    (tmp_path / "net.py").write_text("from .helpers import read; read('words.txt')")
    before = weights.fingerprint(Settings(model_path=str(tmp_path)), download=False)
    (tmp_path / name).write_text("new")
    assert (weights.fingerprint(Settings(model_path=str(tmp_path)), download=False) != before) == counts


def test_a_pinned_revision_is_the_one_that_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--name"
    (repository / "refs").mkdir(parents=True)
    for reference, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        (repository / "refs" / reference).write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            (repository / "snapshots" / commit / name).touch()

    found = [weights.locate(f"org/name{pin}", download=False).name[0] for pin in ("", "@v1", "@" + "b" * 40)]

    assert found == ["a", "b", "b"]


def test_a_gated_model_is_told_how_to_get_access(tmp_path):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        code = "from raybench.engines.weights import locate; locate('org/gated')"
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        hub.shutdown()

    assert "org/gated is gated. Accept its terms" in done.stderr and "HF_TOKEN" in done.stderr
