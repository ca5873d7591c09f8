"""Gets uv for an agent that has none."""

from __future__ import annotations

import hashlib
import importlib.util
import io
import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

from build import Build, Failure
from package_index import Index, default_indexes, without_login

VERSION = "0.14.0"
# The SHA-256 of each wheel, by its platform tags. The wheels for musl are static, so they run with any C library.
GLIBC_X86_64 = "manylinux2014_x86_64.manylinux_2_17_x86_64"
MUSL_X86_64 = "musllinux_1_1_x86_64"
MUSL_AARCH64 = "manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64"
HASHES = {
    GLIBC_X86_64: "db600d1278ae358b79cad74f956e1e147a9d234303dbf67c2749bb9f0446bb66",
    MUSL_X86_64: "f8931a38a233d76dcd5ce36056d53d5e9cd3d68b0eecbd8a4efdf059abdd731c",
    MUSL_AARCH64: "8e0f49f43a6b8dffa1101e53543e751f8ef2b89e2554b820dfd556bc4a4ae3c3",
}
FIXES = "Install uv on the agent or in the image, or give the controller a --python-index that has it."


def download(build: Build) -> Path:
    """Returns the path of the program."""
    tags = platform_tags()
    indexes = default_indexes(build)
    print(f"Downloading uv {VERSION}", file=sys.stderr, flush=True)
    wheel = from_indexes(indexes, tags) if indexes else from_pip(build, tags)
    if hashlib.sha256(wheel).hexdigest() != HASHES[tags]:
        raise Failure(f"The index's wheel of uv {VERSION} does not have the SHA-256 of the published one. {FIXES}")
    program = build.scratch / "uv"
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        program.write_bytes(archive.read(f"uv-{VERSION}.data/scripts/uv"))
    program.chmod(0o755)
    return program


def platform_tags() -> str:
    machine = os.uname().machine
    if machine == "x86_64":
        return GLIBC_X86_64 if platform.libc_ver()[0] == "glibc" else MUSL_X86_64
    if machine == "aarch64":
        return MUSL_AARCH64
    raise Failure(f"There is no download of uv for {machine}. Install uv on the agent or in the image.")


def from_indexes(indexes: list[Index], tags: str) -> bytes:
    for index in indexes:
        for name, url in index.files("uv").items():
            # An index may list a wheel's tags in any order.
            has_tags = set(name.rpartition("-")[2].split(".")) == {*tags.split("."), "whl"}
            if name.startswith(f"uv-{VERSION}-") and has_tags:
                wheel = index.get(url)
                if wheel:
                    return wheel.body
    urls = " or ".join(index.url for index in indexes)
    raise Failure(f"There is no wheel of uv {VERSION} for this machine at {urls}. {FIXES}")


def from_pip(build: Build, tags: str) -> bytes:
    """Lets pip download the wheel, since pip knows the machine's index."""
    folder = build.scratch / "download"
    command = [*pip_command(), "download", "--quiet", "--disable-pip-version-check", "--no-input", "--no-cache-dir"]
    command += ["--no-deps", "--only-binary=:all:", f"--platform={tags.split('.')[-1]}", f"--dest={folder}"]
    ran = subprocess.run([*command, f"uv=={VERSION}"], capture_output=True, text=True, errors="replace", check=False)
    wheels = list(folder.glob("*.whl"))
    if not wheels:
        raise Failure(f"{without_login(ran.stderr)}pip could not download uv {VERSION}. {FIXES}")
    return wheels[0].read_bytes()


def pip_command() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-I", "-m", "pip"]
    # pip can run from its wheel, which the module ensurepip has. Debian keeps that wheel in a folder of its own.
    for folder in (Path(os.__file__).parent / "ensurepip" / "_bundled", Path("/usr/share/python-wheels")):
        for wheel in folder.glob("pip-*.whl"):
            return [sys.executable, "-I", str(wheel / "pip")]
    raise Failure(f"There is no recent uv on PATH, and no index or pip to download it with. {FIXES}")
