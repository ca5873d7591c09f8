"""Reads other tools' lock files, and makes uv's fit the index that takes the place of uv's default.

A lock names the index that it was made with, and the URL of every file. With another default index, uv would call the
lock out of date, and the agents may not reach those URLs. So the build's copy of the lock gets the URLs of the same
files in the other index. The versions and hashes stay, and uv checks them.
"""

from __future__ import annotations

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build import Failure, read_text
from package_index import Index, file_name, without_login

PARALLEL_REQUESTS = 8
PACKAGE_HEADER = "[[package]]"


def pins_of_other_tool(folder: Path) -> list[str]:
    """The versions in a lock of Poetry's or PDM's, which uv would ignore."""
    for name in ("poetry.lock", "pdm.lock"):
        versions: dict[str, str] = {}
        for entry in read_text(folder / name).split(PACKAGE_HEADER)[1:]:
            package, version = (re.search(rf'^{key} = "([^"]+)"', entry, re.MULTILINE) for key in ("name", "version"))
            if package and version and versions.setdefault(package[1], version[1]) != version[1]:
                raise Failure(
                    f"{name} has several versions of {package[1]}, and uv cannot choose among those. "
                    "Export the lock to a requirements file, and name that file in python.requirements."
                )
        if versions:
            return [f"{package}=={version}" for package, version in versions.items()]
    return []


def move_to_index(lock: Path, settings: list[Path], index: Index) -> None:
    """Packages stay with an index that one of the `settings` files or a variable names."""
    text = read_text(lock)
    own_urls = [index.url, *re.findall(r'\bindex = "([^"]+)"', text)]
    for variable in ("UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"):
        own_urls += re.findall(r"https?://[^\s,]+", os.environ.get(variable, ""))
    for path in settings:
        own_urls += re.findall(r"""["'](https?://[^"']+)""", read_text(path))
    own_indexes = {without_login(url).rstrip("/") for url in own_urls}
    registries = set(re.findall(r'\bregistry = "(https?://[^"]+)"', text))
    replaced = [f'registry = "{url}"' for url in registries if url.rstrip("/") not in own_indexes]
    if not replaced:
        return

    def move_files(package: str) -> str:
        name = re.search(r'^name = "([^"]+)"', package, re.MULTILINE)
        source = re.search(r"^source = \{ (.*) \}", package, re.MULTILINE)
        if not name or not source or source[1] not in replaced:
            return package
        urls = index.files(name[1])
        for old_url in re.findall(r'\burl = "([^"]+)"', package):
            new_url = urls.get(file_name(old_url), old_url)
            package = package.replace(f'"{old_url}"', json.dumps(new_url))
        return package

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        text = PACKAGE_HEADER.join(pool.map(move_files, text.split(PACKAGE_HEADER)))
    for registry in replaced:
        text = text.replace(registry, f"registry = {json.dumps(index.url)}")
    # A link or a read-only file is replaced, not written through.
    lock.unlink()
    lock.write_bytes(text.encode())
