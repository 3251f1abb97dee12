"""A store's files, on a disk or anywhere else that `pyarrow.fs` reaches. Each appears whole or not at all."""

import contextlib
import json
import os
import re
import time
import uuid
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from raybench.errors import ConfigError
from raybench.store.schema import FOLDERS

Location = str | os.PathLike[str]
_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")
"""No Parquet reader picks up a name like this."""


class Files:
    def __init__(self, location: Location) -> None:
        text = os.fspath(location)
        if not text:
            raise ConfigError("the store's name is empty, as an unset shell variable is. Give a folder or a bucket.")
        self.label = re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if "://" in text else text
        """The location without credentials, for messages."""
        try:
            self._fs, self.root = pyarrow.fs.FileSystem.from_uri(text if "://" in text else _absolute(text))
        except (OSError, ValueError) as error:
            reason = str(error).replace(text, self.label)
            raise ConfigError(f"{self.label}: cannot be opened ({reason}). Check the address.") from None
        self.root = self.root.rstrip("/")
        self.is_local = self._fs.type_name == "local"
        self._is_bucket = self._fs.type_name in ("s3", "gcs", "abfs")
        self._free_at: dict[str, float] = {}
        """When each name may be written again. Google's storage takes one write a second to a name."""

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root or "/"

    def create(self) -> None:
        if not self._is_bucket:
            self._fs.create_dir(self._path(""))

    def is_at(self, root: str) -> bool:
        """Whether another's `root` is this very store, under whatever name."""
        return os.path.exists(root) and os.path.samefile(root, self._path("")) if self.is_local else root == self.root

    def contains(self, other: "Files") -> bool:
        """Whether the other is this store or lies inside it, under whatever name."""
        if self.is_local and other.is_local:
            path = Path(other.root).resolve()
            return os.path.exists(self._path("")) and any(self.is_at(str(each)) for each in (path, *path.parents))
        return self._fs.equals(other._fs) and f"{other.root}/".startswith(f"{self.root}/")

    def names(self) -> list[str]:
        """The files and folders at the top, without the remains of unfinished writes."""
        found = self._fs.get_file_info(pyarrow.fs.FileSelector(self._path(""), allow_not_found=True))
        return [info.base_name for info in found if not _TEMPORARY.fullmatch(info.base_name)]

    def read(self, name: str) -> bytes:
        with self._fs.open_input_stream(self._path(name), compression=None) as stream:
            data: bytes = stream.readall()
        return data

    def exists(self, name: str) -> bool:
        return bool(self._fs.get_file_info(self._path(name)).type == pyarrow.fs.FileType.File)

    def modified(self, folder: str) -> dict[str, float]:
        """The files of a folder, each with its time by the storage's own clock."""
        try:
            found = self._fs.get_file_info(pyarrow.fs.FileSelector(self._path(folder), allow_not_found=True))
        except FileNotFoundError:  # PyArrow raises this after all if the folder is made while it looks
            return {}
        return {info.base_name: (info.mtime_ns or 0) / 1e9 for info in found if info.is_file}

    def write(self, name: str, data: bytes) -> None:
        path = self._path(name)
        if self._is_bucket:
            time.sleep(max(0.0, self._free_at.get(name, 0.0) - time.monotonic()))
            with self._fs.open_output_stream(path, compression=None) as stream:
                stream.write(data)
            if self._fs.type_name == "gcs":
                self._free_at[name] = time.monotonic() + 1
            return
        folder = path.rpartition("/")[0]
        # Only `create` makes the store's own folder, so one that was moved away does not grow back.
        if folder != self.root:
            self._fs.create_dir(folder, recursive=not self.is_local)
        temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
        try:
            with self._fs.open_output_stream(temporary, compression=None) as stream:
                stream.write(data)
            self._sync(temporary)
            self._fs.move(temporary, path)
            self._sync(folder)
        except BaseException:
            with contextlib.suppress(OSError):
                self._fs.delete_file(temporary)
            raise

    def _sync(self, path: str) -> None:
        if self.is_local:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.delete_file(self._path(name))

    def delete_temporaries(self) -> None:
        """Those that a killed writer left. Only the holder of the lock may call this."""
        for folder in ("", *FOLDERS):
            for name in filter(_TEMPORARY.fullmatch, self.modified(folder)):
                self.delete(f"{folder}/{name}".lstrip("/"))

    def set_aside(self, name: str) -> None:
        """Move a damaged file to where no reader looks."""
        self.write(f"damaged/{name.replace('/', '-')}.bad", self.read(name))
        self.delete(name)

    def read_mapping(self, name: str) -> dict[str, Any] | None:
        """A JSON object, or None if the file is missing or damaged."""
        try:
            value = json.loads(self.read(name))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return value if isinstance(value, dict) else None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, ensure_ascii=False, default=str).encode())

    def read_table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        return pq.ParquetFile(pa.BufferReader(self.read(name))).read(columns, use_threads=False)


def _absolute(text: str) -> str:
    return os.path.abspath(Path(os.path.expanduser(text)))


def to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    # The long lists of numbers compress best with each byte of a number beside its like.
    leaves = {
        f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name: field.type
        for field in table.schema
    }
    numbers = [leaf for leaf, kind in leaves.items() if kind in (pa.list_(pa.float32()), pa.list_(pa.int32()))]
    others = [leaf for leaf in leaves if leaf not in numbers]
    pq.write_table(
        table,
        sink,
        compression="zstd",
        compression_level=dict.fromkeys(numbers, 6) or None,
        use_dictionary=others,
        use_byte_stream_split=numbers,
    )
    data: bytes = sink.getvalue().to_pybytes()
    return data
