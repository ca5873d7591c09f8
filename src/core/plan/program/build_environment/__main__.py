"""The program of the task that builds a Python environment. `src/contract/python.rs` describes what the task leaves.

It runs as `python3 -I FOLDER` in the step's working directory, on Python 3.8 or later, with the standard library alone.
"""

from __future__ import annotations

import shutil
import sys

if sys.hexversion < 0x030800F0:
    sys.exit("Building an environment needs Python 3.8 or later as python3. Use a newer image or agent.")

import editable
import install
import interpreter
import portable
from build import Build, Failure
from uv_program import Uv


def build_environment(build: Build) -> None:
    form = install.form_of(build)
    uv = Uv(build, form.has_own_index())
    python = interpreter.choose(build, uv, form.python_search())
    print(f"Building the environment for {python.platform}", file=sys.stderr, flush=True)

    uploaded = editable.importable_files(build)
    uv.run("venv", "--quiet", "--no-project", "--python", python.path, build.environment)
    form.install(uv, python)
    editable.use_upload(build, uv, uploaded)

    versions = portable.finish(build, python)
    build.versions.write_text(versions, encoding="utf-8")
    # The output of `gpujob run -- COMMAND` includes the build's, and its stdout must be the command's alone.
    print(versions, end="", file=sys.stderr)


def main() -> None:
    build = Build.from_variables()
    try:
        build.scratch.mkdir(mode=0o700, parents=True)
        build.versions.parent.mkdir(parents=True, exist_ok=True)
        build_environment(build)
    except (Failure, OSError) as error:
        sys.exit(str(error) or 1)
    finally:
        shutil.rmtree(build.scratch, ignore_errors=True)


main()
