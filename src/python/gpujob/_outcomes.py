"""Loads the file of outcomes that `_runner` has written."""

from __future__ import annotations

import builtins
import contextlib
import json
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ._calls import Layout
from ._errors import GpuJobError, RemoteError, RemoteTraceback
from ._runner import python_version, reading_block


@dataclass(frozen=True)
class Outcome:
    """What one call has returned, unless `error` is set."""

    value: Any = None
    error: Exception | None = None


class _Unpickler(pickle.Unpickler):
    """Loads data from any version of Python, but code only from this one, since other bytecode can crash the process."""

    def __init__(self, file: IO[bytes], version: str) -> None:
        super().__init__(file)
        self._version = version

    def find_class(self, module: str, name: str) -> Any:
        if self._version != python_version() and module.startswith("cloudpickle"):
            raise GpuJobError(
                f"the result has a function or a class of Python {self._version}, and this is Python "
                f"{python_version()}; load it with Python {self._version}"
            )
        return super().find_class(module, name)


def _read_json(file: IO[bytes]) -> Any:
    with reading_block(file) as length:
        return json.loads(file.read(length))


def layout_of(path: Path) -> Layout:
    with open(path, "rb") as file:
        header = _read_json(file)
    return Layout(header["calls"], header["chunksize"])


def load(path: Path, count: int, origin: str, has_failed: bool) -> list[Outcome] | None:
    """Returns `count` outcomes, or None if the task has failed although no call has raised."""
    outcomes = []
    has_raised = False
    size = path.stat().st_size
    with open(path, "rb") as file:
        version = _read_json(file)["python"]
        while file.tell() < size:
            record = _read_json(file)
            with reading_block(file):
                if record is None:
                    outcomes.append(_load_result(file, version))
                else:
                    outcomes.append(Outcome(error=_load_error(file, version, record, origin)))
                    has_raised = True
    if has_failed and not has_raised:
        return None
    if len(outcomes) == 1 and has_raised:
        return outcomes * count
    if len(outcomes) != count:
        raise GpuJobError(f"{origin} has left {len(outcomes)} results for {count} calls")
    return outcomes


def _load_result(file: IO[bytes], version: str) -> Outcome:
    try:
        return Outcome(_Unpickler(file, version).load())
    except GpuJobError as error:
        return Outcome(error=error)
    except Exception as cause:
        failure = GpuJobError(f"the call has succeeded, but its result cannot be loaded here: {cause!r}")
        failure.__cause__ = cause
        return Outcome(error=failure)


def _load_error(file: IO[bytes], version: str, record: dict[str, str], origin: str) -> Exception:
    loaded = None
    with contextlib.suppress(Exception):
        loaded = _Unpickler(file, version).load()
        if isinstance(loaded, tuple):
            # The constructor is left out, since it may take other arguments than `args` has.
            kind, arguments, attributes = loaded
            loaded = kind.__new__(kind)
            loaded.args = arguments
            vars(loaded).update(attributes)
    error = loaded if isinstance(loaded, Exception) else _stand_in(record)
    error.__cause__ = RemoteTraceback(f"in {origin}:\n{record['traceback'].rstrip()}{_hint(error)}")
    return error


def _hint(error: Exception) -> str:
    path = error.filename if isinstance(error, FileNotFoundError) else None
    if not isinstance(path, (str, os.PathLike)) or not os.path.exists(path):
        return ""
    if os.path.isabs(path):
        advice = "a call finds the project's files by relative paths, and a script's __file__ is not one"
    else:
        advice = "the upload has only the project's folder, without what .gitignore or .gpujobignore names"
    return f"\ngpujob: {path} exists here, but not on the agent; {advice}"


def _stand_in(record: dict[str, str]) -> Exception:
    base = getattr(builtins, record["builtin"], None)
    if isinstance(base, type) and issubclass(base, Exception):
        # Some built-in exceptions cannot be made from a message alone.
        with contextlib.suppress(TypeError):
            error: Exception = type(record["type"], (RemoteError, base), {"__module__": "gpujob"})(record["message"])
            str(error)
            return error
    return RemoteError(f"{record['type']}: {record['message']}")
