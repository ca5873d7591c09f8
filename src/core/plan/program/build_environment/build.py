"""What the controller asks for, and the error that ends a build."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MISSING_FILE_FIX = (
    "Send it with --upload, or put it in the step's `files`. "
    "An upload leaves out what .gitignore and .gpujobignore name."
)


class Failure(Exception):
    """Ends the build. The message is the last thing on stderr, and is empty if uv has said it all."""


@dataclass(frozen=True)
class Build:
    """Every path is absolute."""

    declaration: dict[str, Any]
    site_index: str | None
    probe: str
    environment_placeholder: str
    directory_placeholder: str
    description_file: str
    directory: Path
    environment: Path
    versions: Path
    earlier_versions: Path | None
    scratch: Path

    @staticmethod
    def from_variables() -> Build:
        given = json.loads(os.environ["GPUJOB_PYTHON_BUILD"])
        directory = Path.cwd()
        earlier = given["earlierVersions"]
        return Build(
            declaration=given["declaration"],
            site_index=given["index"],
            probe=given["probe"],
            environment_placeholder=given["environmentPlaceholder"],
            directory_placeholder=given["directoryPlaceholder"],
            description_file=given["descriptionFile"],
            directory=directory,
            environment=directory / given["environment"],
            versions=directory / given["versions"],
            earlier_versions=directory / earlier if earlier else None,
            scratch=directory / os.environ["GPUJOB_SCRATCH"] / "python-build",
        )

    @property
    def environment_python(self) -> Path:
        return self.environment / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return next(self.environment.glob("lib/*/site-packages"))


def read_text(path: Path) -> str:
    """Reads a file of the user's, which Windows may have saved as UTF-16. A missing file is empty."""
    if not path.is_file():
        return ""
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
