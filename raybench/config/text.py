"""Reading a text file in whichever Unicode encoding an editor saved it."""

import codecs
from pathlib import Path

from raybench.errors import ConfigError, Missing

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
MAX_DATA_BYTES = 512 * 2**20


def read_text(path: Path, *, max_bytes: int = MAX_DATA_BYTES) -> str:
    """The file's text with plain newlines and no byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise Missing(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read ({error.strerror}). Give the path of a readable file.") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB. Split it, or check the path.")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: not a text file. Check the path, or save the file as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: every other byte of mostly Latin text is zero.
    head = data[:256]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8"
