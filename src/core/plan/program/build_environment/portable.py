"""Turns the virtual environment into a tree that works from any folder, and describes the tree."""

from __future__ import annotations

import json
import os
import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import distributions
from build import Build, Failure, read_text
from distributions import Distribution
from interpreter import Interpreter
from package_index import without_login

MAX_TEMPLATE_BYTES = 1 << 20
# The executor makes the first three for each task. No task needs the others.
UNWANTED = ("pyvenv.cfg", "lib64", "bin/python", ".gitignore", ".lock", "CACHEDIR.TAG", "bin/*.bat", "bin/activate.ps1")
# The two ways in which uv starts a console script. It uses the second if the path is long or has a space.
SCRIPT_STARTS = (
    re.compile(r"#!(?P<python>/\S+)(?P<options>.*)\n"),
    re.compile(r"""#!/bin/sh\n'''exec' '?(?P<python>.+?)'?(?P<options>) "\$0" "\$@"\n' '''\n"""),
)
# A `#!` line is too short for the path of a task's environment, so sh starts Python. Python skips the form feed and
# reads a comment, while sh reads a command that does not exist. A string in place of the comment would displace the
# script's docstring, and make `from __future__` an error.
SCRIPT_START = """#!/bin/sh\n\f# 2>/dev/null || exec "{environment}/bin/python"{options} "$0" "$@"\n"""


def finish(build: Build, python: Interpreter) -> str:
    """Returns the versions of the packages, without the project's own."""
    installed = distributions.installed(build)
    remove_unwanted(build)
    for distribution in installed:
        clean_origin(distribution)
    files = all_files(build)
    templates = {path for path in candidates(build, files, installed) if make_template(build, path)}
    compile_bytecode(build, python, [path for path in files if path.suffix == ".py" and path not in templates])
    templates |= own_bytecode_folders(templates)
    description = {
        "platform": python.platform,
        "templates": sorted(str(path.relative_to(build.environment)) for path in templates),
        "site_packages": str(build.site_packages.relative_to(build.environment)),
    }
    (build.environment / build.description_file).write_text(json.dumps(description))
    packages = sorted(installed, key=lambda distribution: distribution.name)
    return "".join(f"{package.name}=={package.version}\n" for package in packages if not package.is_editable)


def remove_unwanted(build: Build) -> None:
    links = [path for path in build.environment.glob("bin/*") if path.is_symlink()]
    interpreter = build.environment_python.resolve()
    unwanted = {link for link in links if link.resolve() == interpreter}
    for pattern in UNWANTED:
        unwanted.update(build.environment.glob(pattern))
    for path in unwanted:
        path.unlink()


def clean_origin(distribution: Distribution) -> None:
    """Removes any login from the URL that a package came from, and decodes a file's URL so that its path is found."""
    path = distribution.dist_info / "direct_url.json"
    if path.is_file():
        origin = json.loads(read_text(path))
        url = origin["url"]
        origin["url"] = unquote(url) if url.startswith("file:") else without_login(url)
        path.write_text(json.dumps(origin, ensure_ascii=False), encoding="utf-8")


def all_files(build: Build) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(build.environment):
        for path in (Path(parent, name) for name in folders + names):
            if path.is_symlink():
                if os.path.isabs(os.readlink(path)) or build.environment not in path.resolve().parents:
                    name = path.relative_to(build.environment)
                    raise Failure(f"A package made {name} a link out of the environment. Use a wheel of that package.")
            elif path.is_file():
                files.append(path)
    return files


def candidates(build: Build, files: list[Path], installed: list[Distribution]) -> set[Path]:
    """The files that may hold a path of this build. The rest came from wheels as they are, and may be gigabytes."""
    folders = {build.environment / "bin", build.site_packages}
    found = {path for path in files if path.parent in folders or path.name == "direct_url.json"}
    for distribution in installed:
        if distribution.is_editable:
            found.update(set(files).intersection(distribution.files()))
    return found


def make_template(build: Build, path: Path) -> bool:
    """Puts the placeholders into a text file. Returns whether the file needed any."""
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        return False
    original = os.fsdecode(path.read_bytes())
    if "\0" in original:
        return False
    text = original
    for pattern in SCRIPT_STARTS:
        start = pattern.match(original)
        if start and Path(start["python"]).parent == build.environment / "bin":
            new_start = SCRIPT_START.format(environment=build.environment_placeholder, options=start["options"])
            text = new_start + original[start.end() :]
    # The environment goes first, since it is inside the working directory.
    text = replace_path(text, build.environment, build.environment_placeholder)
    text = replace_path(text, build.directory, build.directory_placeholder)
    if text == original:
        return False
    # The file may be a hard link that another file with the same content shares.
    mode = path.stat().st_mode
    path.unlink()
    path.write_bytes(os.fsencode(text))
    path.chmod(mode)
    return True


def replace_path(text: str, path: Path, placeholder: str) -> str:
    """Leaves longer paths alone that only begin or end with the same characters."""
    return re.sub(rf"(?<![\w.@-]){re.escape(str(path))}(?![\w.-])", placeholder, text)


def compile_bytecode(build: Build, python: Interpreter, modules: list[Path]) -> None:
    """Bytecode is not checked against its source, since each agent's copy has new times and cannot be written to.

    Each process gets a list of files. compileall's own pool needs /dev/shm, which an image may lack.
    """
    workers = max(1, min(int(float(os.environ.get("GPUJOB_CPUS", "1"))), len(modules) // 100))
    names = sorted(os.fsencode(path.relative_to(build.environment)) for path in modules)
    command = [python.path, "-I", "-S", "-B", "-Wignore", "-m", "compileall", "-qq", "-f"]
    command += ["--invalidation-mode=unchecked-hash", "-i"]
    processes = []
    for worker in range(min(workers, len(names))):
        listing = build.scratch / f"modules-{worker}"
        listing.write_bytes(b"\n".join(names[worker::workers]))
        processes.append(subprocess.Popen([*command, str(listing)], cwd=build.environment))
    # The exit codes do not matter: packages ship files that do not compile, and Python needs no bytecode.
    for process in processes:
        process.wait()


def own_bytecode_folders(templates: set[Path]) -> set[Path]:
    """Adds an empty template to the `__pycache__` of each template that is a module, and returns the new templates.

    That gives each task a folder of its own. In a shared folder, one task could leave bytecode with its paths for all.
    """
    markers = set()
    for module in templates:
        if module.suffix == ".py" and module.parent.name != "bin":
            folder = module.parent / "__pycache__"
            folder.mkdir(exist_ok=True)
            for bytecode in folder.glob(f"{module.stem}.*.pyc"):
                bytecode.unlink()
            (folder / "per-task").touch()
            markers.add(folder / "per-task")
    return markers
