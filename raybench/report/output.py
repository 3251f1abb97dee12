"""Writing a file that the user named: whole, or not at all."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from raybench.errors import ConfigError


def one_line(text: str) -> str:
    """Without the characters that XML forbids, or that steer a terminal."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", text).split())


def local_path(text: str) -> Path:
    if "://" in text:
        raise ConfigError("only a local path can be written to. Give one, and upload the result afterwards.")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    # A device or a link is written through, since a rename would put a plain file in its place.
    is_direct = path.is_symlink() or (path.exists() and not path.is_file())
    target = path if is_direct else path.with_name(f".{os.getpid()}.{path.name[:100]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with target.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
        if not is_direct:
            target.replace(path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written ({error.strerror}). Give another path.") from None
    finally:
        if not is_direct:
            with contextlib.suppress(OSError):
                target.unlink()
