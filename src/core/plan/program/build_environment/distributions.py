"""Reads what is installed in the environment."""

from __future__ import annotations

import csv
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from build import Build, read_text


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    dist_info: Path
    # The folder that it was built from, if any.
    folder: Path | None
    is_editable: bool

    def files(self) -> list[Path]:
        rows = csv.reader(read_text(self.dist_info / "RECORD").splitlines())
        return [Path(os.path.normpath(self.dist_info.parent / row[0])) for row in rows if row]


def installed(build: Build) -> list[Distribution]:
    return [read(dist_info) for dist_info in sorted(build.site_packages.glob("*.dist-info"))]


def read(dist_info: Path) -> Distribution:
    name, _, version = dist_info.stem.rpartition("-")
    # Old tools wrote a version's `+` and `!` as `_` in the folder's name.
    exact_version = re.search(r"^Version: *(\S+)", read_text(dist_info / "METADATA"), re.MULTILINE)
    origin = json.loads(read_text(dist_info / "direct_url.json") or "{}")
    folder = None
    if "dir_info" in origin:
        folder = Path(unquote(urlsplit(origin["url"]).path), origin.get("subdirectory", ""))
    return Distribution(
        name=re.sub(r"[-_.]+", "-", name).lower(),
        version=exact_version[1] if exact_version else version,
        dist_info=dist_info,
        folder=folder,
        is_editable=origin.get("dir_info", {}).get("editable", False),
    )
