"""Installs the packages of each form of declaration."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

import lock
from build import MISSING_FILE_FIX, Build, Failure, read_text
from interpreter import NO_PYTHON_FIX, Interpreter, Search
from uv_program import Uv


class Form(ABC):
    def __init__(self, build: Build) -> None:
        self.build = build
        # The versions that the build is held to, each as NAME==VERSION.
        self.pins = read_text(build.earlier_versions).split() if build.earlier_versions else []

    def has_own_index(self) -> bool:
        """Whether a requirements file names the default index. uv would let its settings override that."""
        return False

    def python_search(self) -> Search:
        return Search(["--no-project"], ["--no-project"])

    @abstractmethod
    def install(self, uv: Uv, python: Interpreter) -> None:
        """Fills the build's virtual environment, which exists and is empty."""

    def pip_install(self, uv: Uv, *arguments: str | Path) -> None:
        constraints = []
        if self.pins:
            # The path is relative, since uv splits this option's value at spaces.
            path = self.build.versions.with_name("constraints.txt").relative_to(self.build.directory)
            path.write_text("\n".join(self.pins), encoding="utf-8")
            constraints.append(f"--constraints={path}")
        python = self.build.environment_python
        uv.run("pip", "install", "--python", python, *constraints, *arguments, fix=self.unlocked_fix())

    def sync_arguments(self, uv: Uv, python: Interpreter, lock_file: Path, settings: list[Path]) -> list[str]:
        """The arguments of `uv sync` that decide the versions. Also moves a lock to the default index."""
        if lock_file.is_file():
            if uv.default_index:
                lock.move_to_index(lock_file, settings, uv.default_index)
            return ["--locked"]
        # `uv sync` takes no file of constraints, but it takes these as constraints. It resolves for all platforms at
        # once, so the marker keeps a version from having to fit the others.
        minor_version = re.sub(r"[a-z]+$", "", python.version)
        marker = f"python_version == '{minor_version}' and sys_platform == 'linux'"
        marker += f" and platform_machine == '{os.uname().machine}'"
        return [f"--upgrade-package={pin} ; {marker}" for pin in self.pins]

    def unlocked_fix(self) -> str:
        if self.build.earlier_versions is None:
            return ""
        return (
            "This build is held to the versions of an earlier build for another platform. "
            "Keep the step to one platform with an image or constraints, or pin versions that all platforms have."
        )


class Project(Form):
    def __init__(self, build: Build, folder: Path) -> None:
        super().__init__(build)
        self.folder = folder
        if not (folder / "setup.py").is_file():
            require(folder / "pyproject.toml")
        tables = set(re.findall(r"^\s*\[\s*([\w.-]+)", read_text(folder / "pyproject.toml"), re.MULTILINE))
        has_backend = bool(tables & {"build-system", "tool.poetry"}) or (folder / "setup.py").is_file()
        self.is_for_uv = bool(tables & {"project", "tool.uv.workspace"}) or (
            "dependency-groups" in tables and not has_backend
        )
        if not self.is_for_uv and not has_backend:
            raise Failure(
                f"{folder / 'pyproject.toml'} has no [project] table, so it lists no packages. "
                "Add one, or use `requirements` or `packages`."
            )

    def python_search(self) -> Search:
        arguments = [f"--project={self.folder}"]
        return Search(arguments, arguments)

    def install(self, uv: Uv, python: Interpreter) -> None:
        if not (self.folder / "uv.lock").is_file():
            self.pins = self.pins or lock.pins_of_other_tool(self.folder)
        if not self.is_for_uv:
            self.pip_install(uv, "--editable", self.folder.absolute())
            return
        project = f"--project={self.folder}"
        root = Path(uv.run("workspace", "dir", project).stdout)
        settings = [root / "pyproject.toml", root / "uv.toml", self.folder / "pyproject.toml"]
        versions = self.sync_arguments(uv, python, root / "uv.lock", settings)
        fix = "" if "--locked" in versions else self.unlocked_fix()
        uv.run("sync", project, "--python", python.path, *versions, fix=fix)


class Script(Form):
    def __init__(self, build: Build, path: Path) -> None:
        super().__init__(build)
        self.path = require(path)
        if not re.search(r"^# /// script\r?$", read_text(path), re.MULTILINE):
            raise Failure(f"{path} has no `# /// script` comment. Add one with `uv add --script {path} PACKAGE`.")

    def python_search(self) -> Search:
        return Search([f"--script={self.path}"], ["--no-project"])

    def install(self, uv: Uv, python: Interpreter) -> None:
        settings = [self.path, self.path.parent / "uv.toml", self.path.parent / "pyproject.toml"]
        versions = self.sync_arguments(uv, python, Path(f"{self.path}.lock"), settings)
        fix = "" if "--locked" in versions else self.unlocked_fix()
        arguments = [f"--script={self.path}", "--active", "--python", python.path, *versions]
        ran = uv.run("sync", *arguments, fix=fix, variables={"VIRTUAL_ENV": str(self.build.environment)})
        # uv refuses such a Python for a project, but only warns for a script.
        refusal = re.search(r"^warning: (.*incompatible with the script's Python.*)", ran.stderr, re.MULTILINE)
        if refusal:
            raise Failure(f"{refusal[1]}\n{NO_PYTHON_FIX}")


class Requirements(Form):
    def __init__(self, build: Build, path: Path) -> None:
        super().__init__(build)
        self.path = require(path)

    def has_own_index(self) -> bool:
        return names_index(self.path, set())

    def install(self, uv: Uv, python: Interpreter) -> None:
        self.pip_install(uv, f"--requirements={self.path}")


class Packages(Form):
    def __init__(self, build: Build, packages: list[str]) -> None:
        super().__init__(build)
        self.packages = packages

    def install(self, uv: Uv, python: Interpreter) -> None:
        if self.packages:
            self.pip_install(uv, "--", *self.packages)


def form_of(build: Build) -> Form:
    declared = build.declaration
    if "project" in declared:
        return Project(build, Path(declared["project"]))
    if "script" in declared:
        return Script(build, Path(declared["script"]))
    if "requirements" in declared:
        return Requirements(build, Path(declared["requirements"]))
    return Packages(build, declared["packages"])


def require(path: Path) -> Path:
    if not path.is_file():
        raise Failure(f"The working directory has no file {path}. {MISSING_FILE_FIX}")
    return path


def names_index(path: Path, seen: set[str]) -> bool:
    """Whether a requirements file, or one that it includes, has `--index-url`."""
    real_path = os.path.realpath(path)
    if real_path in seen:
        return False
    seen.add(real_path)
    text = read_text(path).replace("\0", "")
    if re.search(r"^\s*(-i|--index-url)", text, re.MULTILINE):
        return True
    included = re.findall(r"^\s*(?:-r|-c|--requirement|--constraint)[ \t=]*(\S+)", text, re.MULTILINE)
    return any(names_index(path.parent / name, seen) for name in included)
