"""Finds uv, and runs it with the build's settings."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import uv_download
from build import MISSING_FILE_FIX, Build, Failure, read_text
from package_index import Index, default_indexes, without_login

OLDEST_VERSION = (0, 11)
# Where Debian, Red Hat, SUSE and Alpine keep the certificate authorities that they trust.
SYSTEM_AUTHORITIES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
# An image may set these for its own use of uv. Each would undo a choice that the build makes.
DROPPED_VARIABLES = (
    "CONDA_PREFIX",
    "PYTHONHOME",
    "UV_COMPILE_BYTECODE",
    "UV_FROZEN",
    "UV_LOCKED",
    "UV_MANAGED_PYTHON",
    "UV_NO_CACHE",
    "UV_NO_EDITABLE",
    "UV_NO_MANAGED_PYTHON",
    "UV_PROJECT",
    "UV_PYTHON",
    "UV_SYSTEM_PYTHON",
    "UV_VENV_RELOCATABLE",
    "UV_WORKING_DIR",
    "VIRTUAL_ENV",
)


@dataclass(frozen=True)
class Ran:
    stdout: str
    stderr: str


class Uv:
    def __init__(self, build: Build, has_own_index: bool) -> None:
        self.build = build
        self.program = on_path() or uv_download.download(build)
        self.variables = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
        # uv brings its own authorities, and fails if told to use those of a system that has none.
        if any(os.path.isfile(path) and os.path.getsize(path) > 0 for path in SYSTEM_AUTHORITIES):
            self.variables.setdefault("UV_SYSTEM_CERTS", "1")
        self.variables.update(
            NO_COLOR="1",
            UV_CACHE_DIR=str(build.scratch / "cache"),
            UV_LINK_MODE="hardlink",
            UV_NO_PROGRESS="1",
            UV_NO_WRAP="1",
            UV_PROJECT_ENVIRONMENT=str(build.environment),
            UV_PYTHON_DOWNLOADS="never",
            UV_PYTHON_PREFERENCE="system",
        )
        indexes = default_indexes(build)
        self.default_index = indexes[0] if indexes else None
        self.share_logins(indexes)
        if self.default_index and not has_own_index:
            self.replace_default_index(self.default_index)

    def replace_default_index(self, index: Index) -> None:
        """Uses the system's level of uv's settings, since a flag or a variable would override the project's index."""
        folders = os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg"
        # uv reads only the first of these files, so the new file takes over the machine's other settings.
        machine_files = [Path(folder, "uv", "uv.toml") for folder in [*folders.split(":"), "/etc"]]
        machine_settings = next((read_text(path) for path in machine_files if path.is_file()), "")
        other_settings = re.sub(r"(?m)^\s*index-url\s*=.*", "", machine_settings)
        folder = self.build.scratch / "settings"
        (folder / "uv").mkdir(parents=True)
        (folder / "uv" / "uv.toml").write_bytes(f"index-url = {json.dumps(index.url)}\n{other_settings}".encode())
        self.variables["XDG_CONFIG_DIRS"] = f"{folder}:{folders}"

    def share_logins(self, indexes: list[Index]) -> None:
        """Gives uv the logins in a netrc file, which keeps them out of every URL that uv prints or records."""
        entries = [
            f"machine {index.host} login {netrc_word(index.login.username)} password {netrc_word(index.login.password)}"
            for index in reversed(indexes)
            if index.login
        ]
        if entries:
            # The last entry for a host counts, so the step's own entries follow.
            entries.append(read_text(Path(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))))
            netrc = self.build.scratch / "netrc"
            netrc.write_bytes(os.fsencode("\n".join(entries) + "\n"))
            self.variables["NETRC"] = str(netrc)

    def run(self, *arguments: str | Path, fix: str = "", variables: dict[str, str] | None = None) -> Ran:
        """Passes uv's stderr on as it comes. If uv fails, `fix` follows uv's explanation."""
        stdout_path = self.build.scratch / "stdout"
        lines = []
        with stdout_path.open("wb") as stdout, subprocess.Popen(
            [self.program, *arguments],
            env={**self.variables, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in process.stderr or []:
                lines.append(line)
                print(without_login(line), end="", file=sys.stderr, flush=True)
        stderr = "".join(lines)
        if process.returncode < 0:
            raise Failure(f"uv was ended by signal {-process.returncode}. It may have run out of memory.")
        if process.returncode != 0:
            if re.search(r"File not found|Distribution not found at|failed to read from file", stderr):
                fix = f"A file or folder is missing. {MISSING_FILE_FIX}"
            elif self.build.site_index and re.search(r"401 Unauthorized|403 Forbidden", stderr):
                fix = "The login for the site's index comes from the namespace's Secret gpujob-python-index."
            raise Failure(fix)
        return Ran(os.fsdecode(stdout_path.read_bytes()).strip(), stderr)


def on_path() -> Path | None:
    program = shutil.which("uv")
    if program is None:
        return None
    try:
        ran = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace", check=False)
    except OSError:
        return None
    version = re.match(r"uv (\d+)\.(\d+)", ran.stdout)
    if version and (int(version[1]), int(version[2])) >= OLDEST_VERSION:
        return Path(program).absolute()
    return None


def netrc_word(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
