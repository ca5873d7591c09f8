"""Chooses the Python that the environment is for."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass

from build import Build, Failure
from uv_program import Uv

NO_PYTHON_FIX = (
    "gpujob never downloads a Python. Use an image or agent with that Python on PATH, "
    "or ask for another in requires-python, .python-version or $UV_PYTHON."
)


@dataclass(frozen=True)
class Interpreter:
    # Such as cpython-3.12-x86_64-glibc2.36.
    platform: str
    # The real path, outside any virtual environment.
    path: str

    @property
    def version(self) -> str:
        """Such as 3.12, or 3.13t."""
        return self.platform.split("-")[1]


@dataclass(frozen=True)
class Search:
    """The arguments with which `uv python find` obeys a declaration."""

    arguments: list[str]
    # The arguments that go with a version from $UV_PYTHON.
    arguments_with_request: list[str]


def choose(build: Build, uv: Uv, search: Search) -> Interpreter:
    """Returns the interpreter that the executor will find for the platform that uv picks."""
    request = os.environ.get("UV_PYTHON")
    arguments = [*search.arguments_with_request, "--", request] if request else search.arguments
    path = uv.run("python", "find", *arguments, fix=NO_PYTHON_FIX).stdout
    wanted = probe(build, path)
    if wanted is None:
        raise Failure(f"The Python at {path} does not run. {NO_PYTHON_FIX}")
    # These are the names of `Platform::program_names`.
    names = [f"python{wanted.version}", "python3", "python"]
    for name in names:
        program = shutil.which(name)
        found = probe(build, program) if program else None
        if found and found.platform == wanted.platform:
            return found
    raise Failure(
        f"uv chose the Python at {path}, which the step's tasks would not find. "
        f"Put it on the step's PATH as one of {', '.join(names)}."
    )


def probe(build: Build, program: str) -> Interpreter | None:
    try:
        ran = subprocess.run([program, "-I", "-S", "-c", build.probe], capture_output=True, check=True)
        platform, path = os.fsdecode(ran.stdout).splitlines()
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
    return Interpreter(platform, path)
