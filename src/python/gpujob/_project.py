"""Finds the caller's project, and where its modules are within it."""

from __future__ import annotations

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

MARKS = ("pyproject.toml", "requirements.txt", ".git")


def _is_installed(path: Path) -> bool:
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    return any(path.is_relative_to(Path(sysconfig.get_path(name)).resolve()) for name in ("scripts", "stdlib"))


def script() -> Path | None:
    """The user's own script. There is none in a notebook, at a prompt, or under a tool such as pytest."""
    name = getattr(sys.modules.get("__main__"), "__file__", None)
    if not name or not os.path.isfile(name):
        return None
    path = Path(name).resolve()
    return None if _is_installed(path) else path


def find_folder(start: Path | None = None) -> Path | None:
    """The nearest folder with a mark, and else `start`, which defaults to the script's folder or the working directory.

    A folder that holds much besides a project, such as the home folder, is never chosen.
    """
    if start is None:
        own_script = script()
        start = own_script.parent if own_script else Path.cwd()
    home = Path(os.path.expanduser("~")).resolve()
    crowded = {home, *home.parents, Path(tempfile.gettempdir()).resolve(), Path("/tmp").resolve()}
    crowded |= {home / name for name in ("Desktop", "Documents", "Downloads")}
    for folder in (start, *start.parents):
        if folder in crowded:
            break
        if any((folder / mark).exists() for mark in MARKS):
            return folder
    return None if start in crowded else start


def relative(path: str, folder: Path) -> str | None:
    """The path within the upload of `folder`, or None if it is not uploaded."""
    real = Path(path).resolve()
    if not real.is_relative_to(folder) or _is_installed(real):
        return None
    return str(real.relative_to(folder))


def import_path(folder: Path) -> list[str]:
    """The folders of the project that this process imports from, in order."""
    entries = [entry for entry in sys.path if isinstance(entry, str)] + list(_roots_of_modules(folder))
    within = (relative(entry, folder) for entry in dict.fromkeys(entries))
    return list(dict.fromkeys(entry for entry in within if entry is not None))


def _roots_of_modules(folder: Path) -> Iterator[str]:
    """An editable install can find the project's modules through a hook, with no entry in `sys.path`."""
    for name, module in list(sys.modules.items()):
        if "." in name or name == "__main__":
            continue
        try:
            # Plain attribute access would load a lazy module.
            file = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(file, str) and file.startswith(str(folder)):
            path = Path(file)
            top = path.parent if path.stem == "__init__" else path.with_suffix("")
            if top.name == name:
                yield str(top.parent)
