"""Finding a model's files, in a folder or on the Hugging Face hub, and fingerprinting them."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raybench.config.checkpoint import model_config
from raybench.config.settings import Settings
from raybench.engines import model_files
from raybench.engines.protocol import Backend, Identity
from raybench.errors import ConfigError, Missing
from raybench.keys import text_key

_SMALL = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
_WEIGHTS = ("*.safetensors", "*.bin", "*.gguf")
_OTHER_WEIGHTS = ("*.pth", "*.pt", "*.ckpt")
"""Servers load these too."""
_SHIPPED = {f"raybench/{name}": Path(__file__).parents[1] / "models" / name for name in ("sums", "sums-full")}
_REMEMBER_FROM_BYTES = 64 * 2**20


def is_folder(name: str) -> bool:
    """Loading a sweep makes every path absolute, so what is left is a hub id."""
    return os.path.isabs(name)


def locate(name: str, *, download: bool = True, weights: bool = True) -> Path:
    """The folder of a model, adapter or tokenizer.

    A hub id, which may end in `@revision`, is downloaded once, into the node's hub cache.
    """
    if name in _SHIPPED:
        return _SHIPPED[name]
    if is_folder(name):
        if not os.path.isdir(name):
            raise Missing(f"the folder {name} does not exist on this machine. Check the path.")
        return Path(name)
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = name.partition("@")
    fetch = functools.partial(snapshot_download, repository, revision=revision or None)
    with contextlib.suppress(OSError, ValueError):
        folder = _cached_snapshot(name)
        if _is_whole(folder, weights):
            return folder
    if not download:
        raise Missing(f"{name} is neither a folder nor in the hub cache. `run` will try to download it.")
    try:
        # The hub client locks each file, so actors that start together fetch it once.
        folder = Path(fetch(allow_patterns=[*_SMALL, "*.safetensors"] if weights else [*_SMALL]))
        if weights and not _is_whole(folder, weights):
            fetch(allow_patterns=["pytorch_model*.bin", "adapter_model.bin"])
    except errors.GatedRepoError:
        raise Missing(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, and set HF_TOKEN on "
            "the machines that run engines."
        ) from None
    except errors.RevisionNotFoundError:
        raise Missing(f"{repository} has no revision {revision!r}. Give a branch, a tag or a commit.") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise Missing(f"{name} is not a folder, and the hub did not give it ({reason}). Check the name.") from None
    return folder


@functools.cache
def config_at_hand(name: str) -> dict[str, Any]:
    """A model's config, if it is on this machine, with or without its weights. Else empty."""
    with contextlib.suppress(ConfigError, OSError, ValueError):
        return model_config(locate(name) if is_folder(name) or name in _SHIPPED else _cached_snapshot(name))
    return {}


def _cached_snapshot(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    return Path(snapshot_download(repository, revision=revision or None, local_files_only=True, allow_patterns=[]))


def fingerprint(settings: Settings, *, download: bool) -> str:
    """A key that changes whenever the weights, the adapter or the tokenizer do."""
    return _key_of(_contents(settings, download), model_files.that_count)


def identify(backend: Backend, settings: Settings, *, download: bool) -> Identity:
    """The backend's identity, with the fingerprint of the releases that also counted a folder's notes and results."""
    identity = backend.identify(settings, download=download)
    with contextlib.suppress(Missing):
        contents = [] if identity.is_blind else _contents(settings, download=False)
        if any(isinstance(files, list) and files != model_files.that_count(files) for files in contents):
            former = identity.weights.replace(_key_of(contents, model_files.that_count), _key_of(contents, list))
            return dataclasses.replace(identity, former_weights=former)
    return identity


def _contents(settings: Settings, download: bool) -> list[str | list[Path]]:
    contents = [_content(settings["model_path"], download, weights=True)]
    if settings["use_lora"]:
        contents.append(_content(settings["lora_path"], download, weights=True))
    if settings["tokenizer_path"] not in (None, settings["model_path"]):
        contents.append(_content(settings["tokenizer_path"], download, weights=False))
    return contents


def _key_of(contents: list[str | list[Path]], choose: Callable[[list[Path]], list[Path]]) -> str:
    def of_folder(files: list[Path]) -> str:
        return text_key({path.name: file_hash(path) for path in choose(files)})

    return text_key(*(each if isinstance(each, str) else of_folder(each) for each in contents))


def _is_whole(folder: Path, weights: bool) -> bool:
    """Other tools leave partial snapshots in the cache, such as a tokenizer alone."""
    if not any(folder.glob("adapter_config.json")) and not any(folder.glob("tokenizer*")):
        return False
    if not weights:
        return True
    for index in folder.glob("*.safetensors.index.json"):
        if all((folder / shard).exists() for shard in json.loads(index.read_bytes())["weight_map"].values()):
            return True
    whole = (path for pattern in _WEIGHTS for path in folder.glob(pattern) if "-of-" not in path.name)
    return any(folder.glob("*config.json")) and any(whole)


def _content(name: str, download: bool, *, weights: bool) -> str | list[Path]:
    """A snapshot's commit, or a folder's files."""
    folder = locate(name, download=download, weights=weights)
    if not is_folder(name) and name not in _SHIPPED:
        return folder.name
    patterns: tuple[str, ...] = _SMALL + _WEIGHTS if weights else _SMALL
    if weights and not any(path for pattern in _WEIGHTS for path in folder.glob(pattern)):
        # Beside the usual weights, such files are a trainer's state, which changes no answer.
        patterns += _OTHER_WEIGHTS
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def file_hash(path: Path) -> str:
    """Large files are read once: no write leaves both the inode and its change time as they were."""
    stat = path.stat()
    stamp = text_key(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raybench", "hashes", stamp)
    # A second write within one tick of a coarse file-system clock would keep the stamp.
    worth_keeping = stat.st_size >= _REMEMBER_FROM_BYTES and time.time() - stat.st_ctime > 2
    with contextlib.suppress(OSError):
        if len(remembered := memo.read_text()) == 64:
            return remembered
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if worth_keeping:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest
