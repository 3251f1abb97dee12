"""A script for a server's own Python, which says what it has of some packages, without importing them.

It prints JSON: the version of each package and of its plugins, such as vllm-ascend, and a hash of its source.
"""

import hashlib
import json
import sys
from importlib import metadata, util
from pathlib import Path


def _source_hash(package: str) -> "str | None":
    """A checkout keeps its version from one commit to the next."""
    spec = util.find_spec(package)
    if spec is None:
        return None
    digest = hashlib.sha256()
    folders = spec.submodule_search_locations
    for file in sorted(file for folder in folders for file in Path(folder).rglob("*.py")) if folders else [spec.origin]:
        if file and Path(file).is_file():
            digest.update(Path(file).read_bytes())
    return digest.hexdigest()


def _describe(packages: "list[str]") -> "dict[str, str]":
    found = {f"source of {package}": source for package in packages if (source := _source_hash(package))}
    prefixes = tuple(f"{package.lower().replace('_', '-')}-" for package in packages)
    for distribution in metadata.distributions():
        name = (distribution.metadata["Name"] or "").lower().replace("_", "-")
        if f"{name}-".startswith(prefixes):
            found.setdefault(name, distribution.version)
    return found


if __name__ == "__main__":
    print(json.dumps(_describe(sys.argv[1:])))
