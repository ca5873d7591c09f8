"""Writes a function and its calls into a folder, in the form that `_runner` reads."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import io
import json
import marshal
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import IO, Any

import cloudpickle

from . import _project
from ._runner import python_version, writing_block

# An agent fetches only the file with its own index. A file takes further indexes until it has this size.
FILE_BYTES = 256 << 10
# An argument of several calls is sent once if its pickle has this size.
SHARED_BYTES = 1 << 10
CACHED_FUNCTION = type(functools.cache(abs))


@dataclass(frozen=True)
class Layout:
    """How a job's calls are spread over its indexes. `chunksize` is None for the one call of `submit`."""

    calls: int
    chunksize: int | None

    @property
    def indexes(self) -> int:
        return -(-self.calls // (self.chunksize or 1))

    def calls_of(self, index: int) -> range:
        size = self.chunksize or 1
        return range(index * size, min((index + 1) * size, self.calls))

    def parameters(self) -> dict[str, str]:
        """The job's `spec.parameters`, from which another process learns the layout."""
        of_map = {"python.chunksize": str(self.chunksize)} if self.chunksize else {}
        return {"python.calls": str(self.calls), **of_map}

    @classmethod
    def of_parameters(cls, parameters: Mapping[str, str]) -> Layout | None:
        if "python.calls" not in parameters:
            return None
        chunksize = parameters.get("python.chunksize")
        return cls(int(parameters["python.calls"]), int(chunksize) if chunksize else None)


@dataclass
class _Sent:
    """What the pickles of one job have of a script or a notebook."""

    code: set[CodeType] = field(default_factory=set)
    names: set[str] = field(default_factory=set)


def _is_defined_by_script(value: Any) -> bool:
    if getattr(value, "__module__", None) != "__main__":
        return False
    return vars(sys.modules["__main__"]).get(value.__qualname__) is value


def _reduce_cached(cached: Any) -> Any:
    """cloudpickle would send only the name of a function with `functools.cache`. This sends it with an empty cache."""

    # A nested function is sent by value, so loading it imports nothing of this package.
    def rebuild(function: Callable[..., object], parameters: dict[str, Any]) -> object:
        return functools.lru_cache(**parameters)(function)

    return rebuild, (cached.__wrapped__, cached.cache_parameters())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the names and the file names of a script's or a notebook's functions."""

    def __init__(self, file: IO[bytes], sent: _Sent) -> None:
        super().__init__(file)
        self._sent = sent
        self._definitions: dict[str, object] = {}

    def send(self, value: object) -> None:
        # Pickling the value fills `_definitions`, which therefore comes second.
        self.dump((value, self._definitions))
        self._sent.names.update(self._definitions)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (FunctionType, type, CACHED_FUNCTION)) and _is_defined_by_script(value):
            self._definitions[value.__qualname__] = value
        if isinstance(value, CodeType):
            self._sent.code.add(value)
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is CACHED_FUNCTION and value.__module__ == "__main__":
            return _reduce_cached(value)
        return super().reducer_override(value)


def _sources(sent_code: set[CodeType]) -> dict[str, dict[int, str]]:
    """The lines for tracebacks, by file and number. The rest of a script or a cell is not sent, and may be secret."""
    sources: dict[str, dict[int, str]] = {}
    for code in sent_code:
        # Finding the source can fail in many ways, and a traceback can do without it.
        with contextlib.suppress(Exception):
            lines, first = inspect.getsourcelines(code)
            sources.setdefault(code.co_filename, {}).update(enumerate(lines, first))
    return sources


def write(
    folder: Path,
    project: Path | None,
    layout: Layout,
    function: Callable[..., object],
    arguments: Sequence[Sequence[object]],
    keywords: Mapping[str, object],
) -> None:
    """`arguments` has those of each call, and every call gets `keywords`."""
    for package in (Path(__file__).parent, Path(cloudpickle.__file__).parent):
        (folder / package.name).mkdir()
        for module in package.glob("*.py"):
            shutil.copyfile(module, folder / package.name / module.name)
    settings = {
        "python": python_version(),
        "project": str(project) if project else None,
        "path": _project.import_path(project) if project else [],
        "directory": (_project.relative(".", project) if project else None) or ".",
        "calls": layout.calls,
        "chunksize": layout.chunksize,
    }
    sent = _Sent()
    with open(folder / "function", "wb") as file:
        _Pickler(file, sent).send(function)
    shared = _write_shared(folder / "shared", arguments, sent) if layout.indexes > 1 else {}

    def call(values: Sequence[object]) -> object:
        numbers = {position: shared[id(value)] for position, value in enumerate(values) if id(value) in shared}
        return [None if id(value) in shared else value for value in values], dict(keywords), numbers

    (folder / "indexes").mkdir()
    unnamed = folder / "indexes" / "next"
    index = 0
    while index < layout.indexes:
        first = index
        with open(unnamed, "wb") as file:
            while index < layout.indexes and file.tell() < FILE_BYTES:
                with writing_block(file):
                    _Pickler(file, sent).send([call(arguments[position]) for position in layout.calls_of(index)])
                index += 1
        unnamed.rename(unnamed.with_name(f"{first}-{index - 1}"))
    (folder / "settings.json").write_text(
        json.dumps({**settings, "names": sorted(sent.names), "sources": _sources(sent.code)})
    )


def _write_shared(folder: Path, arguments: Sequence[Sequence[object]], sent: _Sent) -> dict[int, int]:
    """Returns the number of each shared argument's file, by the argument's `id`."""
    folder.mkdir()
    uses = collections.Counter(id(value) for values in arguments for value in values)
    repeated = {id(value): value for values in arguments for value in values if uses[id(value)] > 1}
    shared: dict[int, int] = {}
    for key, value in repeated.items():
        data = io.BytesIO()
        _Pickler(data, sent).send(value)
        if data.tell() >= SHARED_BYTES:
            (folder / str(len(shared))).write_bytes(data.getbuffer())
            shared[key] = len(shared)
    return shared
