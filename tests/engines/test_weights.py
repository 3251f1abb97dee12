import os
import subprocess
import sys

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
