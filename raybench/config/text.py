"""Reading a text file in whichever Unicode encoding an editor saved it."""

import json
from pathlib import Path

from raybench.errors import ConfigError, Missing

MAX_DATA_BYTES = 512 * 2**20


def read_text(path: Path, *, max_bytes: int = MAX_DATA_BYTES) -> str:
    """The file's text with plain newlines and no byte-order mark."""
    too_large = ConfigError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB. Split it, or check the path.")
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with path.open("rb") as file:
            # A pipe or a device has no size. Reading in pieces also reserves no more memory than the file needs.
            data = bytearray()
            while piece := file.read(2**20):
                data += piece
                if len(data) > max_bytes:
                    raise too_large
    except FileNotFoundError:
        raise Missing(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Give the path of a readable file.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: not a text file. Check the path, or save the file as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
