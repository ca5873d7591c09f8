"""Makes the project's own modules come from each task's upload.

An edit to the code does not cause a new build, so any copy of the code in the environment would go stale.
"""

from __future__ import annotations

import ast
import os
import re
from pathlib import Path

import distributions
from build import Build, Failure, read_text
from distributions import Distribution
from uv_program import Uv

COMPILED = re.compile(r"\.so(\.\d+)*$")
VERSION_MODULE = re.compile(r"_*version_*\.py")
VERSION_FINDER = '''\
"""Provides the modules with a version that the build wrote into the project, and that the upload lacks."""
import os, sys
from importlib.machinery import ModuleSpec

SOURCES = {sources!r}


class Finder:
    def find_spec(self, name, path=None, target=None):
        for folder in sys.path if path is None else path:
            origin = os.path.abspath(os.path.join(folder, name.rpartition(".")[2] + ".py"))
            if origin in SOURCES:
                return ModuleSpec(name, self, origin=origin)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec(SOURCES[module.__spec__.origin], module.__dict__)


sys.meta_path.append(Finder())
'''


def importable_files(build: Build) -> set[Path]:
    """The modules and libraries in the working directory, outside hidden folders and volumes."""
    found: set[Path] = set()
    for parent, folders, names in os.walk(build.directory):
        folders[:] = [name for name in folders if name[0] != "." and not os.path.ismount(Path(parent, name))]
        found.update(Path(parent, name) for name in names if name.endswith(".py") or COMPILED.search(name))
    return found


def use_upload(build: Build, uv: Uv, uploaded: set[Path]) -> None:
    """`uploaded` is what `importable_files` returned before anything was installed."""
    copies = [f"--editable={own.folder}" for own in own_distributions(build) if not own.is_editable]
    if copies:
        uv.run("pip", "install", "--python", build.environment_python, "--no-deps", "--reinstall", *copies)
    own = own_distributions(build)
    if not own:
        return
    generated = sorted(importable_files(build) - uploaded)
    refuse_compiled(build, [*generated, *(path for distribution in own for path in distribution.files())])
    # setuptools leaves copies of the modules in `build`, and nothing imports those.
    modules = [path for path in generated if "build" not in path.relative_to(build.directory).parts]
    provide_version_modules(build, modules)
    add_package_parents(build)


def own_distributions(build: Build) -> list[Distribution]:
    return [
        distribution
        for distribution in distributions.installed(build)
        if distribution.folder and build.directory in (distribution.folder, *distribution.folder.parents)
    ]


def refuse_compiled(build: Build, built: list[Path]) -> None:
    for path in built:
        if COMPILED.search(path.name):
            raise Failure(
                f"Installing the project compiled {os.path.relpath(path, build.directory)}. Tasks take the project's "
                "code from the upload, so they would lack that file or have a stale one. Build a wheel of that package "
                "with `uv build --wheel`, upload it, and list the wheel in place of the folder."
            )


def provide_version_modules(build: Build, generated: list[Path]) -> None:
    """Keeps modules like setuptools-scm's `_version.py`. Any other generated module could go stale, so it fails."""
    for path in generated:
        if not VERSION_MODULE.fullmatch(path.name):
            name = path.relative_to(build.directory)
            raise Failure(
                f"Installing the project generated {name}. Tasks take the project's code from the upload, which lacks "
                f"that file. Generate it first, and upload it with the line `!{name}` in .gpujobignore. "
                "Or build a wheel with `uv build --wheel`, and list the wheel in place of the folder."
            )
    if generated:
        finder = VERSION_FINDER.format(sources={str(path): read_text(path) for path in generated})
        (build.site_packages / "_gpujob_versions.py").write_text(finder, encoding="utf-8")
        (build.site_packages / "_gpujob_versions.pth").write_text("import _gpujob_versions\n")


def add_package_parents(build: Build) -> None:
    """Lets tasks import top-level packages that are added later. setuptools maps only those that exist now."""
    parents = set()
    for finder in build.site_packages.glob("__editable__*_finder.py"):
        mapping = re.search(r"^MAPPING\b[^=]*= *(\{.*\})$", read_text(finder), re.MULTILINE)
        for name, path in ast.literal_eval(mapping[1] if mapping else "{}").items():
            if Path(path).name == name and build.directory in Path(path).parents:
                parents.add(f"{Path(path).parent}\n")
    if parents:
        (build.site_packages / "_gpujob_project.pth").write_text("".join(sorted(parents)), encoding="utf-8")
