"""Runs one task's calls on the agent. It also defines the files through which calls and their outcomes travel.

The upload has these in `CALLS_FOLDER`:

    gpujob/, cloudpickle/   the caller's own copies, since the environment may have neither
    settings.json           the caller's version of Python, import path, working directory, names and source lines
    function                a pickle
    shared/N                a pickle of a large argument that several calls have
    indexes/FIRST-LAST      a block for each of these indexes, with a pickle of that index's calls

Each of those pickles is a pair: the value, and by name the functions and classes in it that the caller's script defines.

`OUTCOME_FILE` has a block with a header in JSON. Each call then has a block of JSON, which is null unless the call has
raised, and a block with a pickle. The results of earlier releases stay in the store, so this file only gains fields.

This module imports nothing of the package, and has to load in any Python that an agent may have.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import linecache
import os
import pickle
import shutil
import struct
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

CALLS_FOLDER = ".gpujob-calls"
OUTCOME_FILE = "gpujob-outcome"
# Set while a call runs on an agent.
IN_CALL_VARIABLE = "GPUJOB_IN_CALL"
LENGTH = struct.Struct(">Q")


def python_version() -> str:
    return f"{sys.version_info[0]}.{sys.version_info[1]}"


@contextlib.contextmanager
def writing_block(file: IO[bytes]) -> Iterator[None]:
    """A block is its length, and then what is written meanwhile."""
    start = file.tell()
    file.write(LENGTH.pack(0))
    yield
    end = file.tell()
    file.seek(start)
    file.write(LENGTH.pack(end - start - LENGTH.size))
    file.seek(end)


@contextlib.contextmanager
def reading_block(file: IO[bytes]) -> Iterator[int]:
    """Gives the block's length, and leaves the file at the block's end."""
    (length,) = LENGTH.unpack(file.read(LENGTH.size))
    end = file.tell() + length
    try:
        yield length
    finally:
        file.seek(end)


def _write_bytes(file: IO[bytes], data: bytes) -> None:
    file.write(LENGTH.pack(len(data)))
    file.write(data)


def _text_of(value: object, convert: Callable[[object], str]) -> str:
    try:
        return convert(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _pickle_error(error: BaseException) -> bytes:
    """Pickles the exception if it survives that, and else its class, arguments and attributes as far as they do."""
    cloudpickle = sys.modules.get("cloudpickle", pickle)

    def or_text(value: object) -> object:
        try:
            pickle.loads(cloudpickle.dumps(value))
        except Exception:
            return _text_of(value, repr)
        return value

    with contextlib.suppress(Exception):
        data: bytes = cloudpickle.dumps(error)
        copy = pickle.loads(data)
        if type(copy) is type(error) and str(copy) == str(error):
            return data
    with contextlib.suppress(Exception):
        attributes = {name: or_text(value) for name, value in vars(error).items()}
        parts: bytes = cloudpickle.dumps((type(error), tuple(or_text(value) for value in error.args), attributes))
        return parts
    return b""


def _write_error(file: IO[bytes], error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    print(text, end="", file=sys.__stderr__, flush=True)
    builtin = next(base for base in type(error).__mro__ if getattr(builtins, base.__name__, None) is base)
    record = {
        "type": type(error).__name__,
        "builtin": builtin.__name__,
        "message": _text_of(error, str),
        "traceback": text,
    }
    _write_bytes(file, json.dumps(record).encode())
    _write_bytes(file, _pickle_error(error))


def _write_result(file: IO[bytes], result: object) -> None:
    start = file.tell()
    try:
        _write_bytes(file, b"null")
        with writing_block(file):
            sys.modules["cloudpickle"].dump(result, file)
    except Exception as error:
        file.seek(start)
        file.truncate()
        raise pickle.PicklingError(f"the call has returned something that cannot be pickled: {error}") from error


class _Task:
    def __init__(self) -> None:
        self.folder = Path(__file__).resolve().parent.parent
        self.settings = json.loads((self.folder / "settings.json").read_text())
        self.index = int(os.environ.get("GPUJOB_INDEX", "0"))
        self.shared: dict[int, object] = {}
        self.definitions: dict[str, object] = {}

    def switch_python(self) -> None:
        """Without an environment, the agent may have the caller's version beside its default one."""
        if self.settings["python"] == python_version() or sys.prefix != sys.base_prefix:
            return
        program = shutil.which("python" + self.settings["python"])
        if program and "--switched" not in sys.argv:
            os.execv(program, [program, sys.argv[0], "--switched"])

    def enter(self) -> None:
        wanted = self.settings["python"]
        if wanted != python_version():
            raise RuntimeError(
                f"the call was made with Python {wanted}, but {sys.executable} on the agent is Python "
                f"{python_version()}, and a pickled function runs only in its own minor version; call from Python "
                f"{python_version()}, or pass an image that has Python {wanted}"
            )
        top = self.folder.parent
        inherited = [entry for entry in sys.path if entry != str(self.folder / "gpujob")]
        sys.path[:] = [str(self.folder), *inherited]
        __import__("cloudpickle")
        # The copy of gpujob comes last. It lets a module with `import gpujob` load in an environment without the wheel.
        sys.path[:] = [*(str(top / entry) for entry in self.settings["path"]), *inherited, str(self.folder)]
        directory = top / self.settings["directory"]
        directory.mkdir(parents=True, exist_ok=True)
        os.chdir(directory)
        os.environ["PWD"] = str(directory)
        os.environ[IN_CALL_VARIABLE] = "1"
        del sys.argv[1:]
        for name, known in self.settings["sources"].items():
            lines = [known.get(str(number), "\n") for number in range(1, max(map(int, known), default=0) + 1)]
            linecache.cache[name] = (0, None, lines, name)

    def load(self, file: IO[bytes]) -> Any:
        try:
            value, definitions = pickle.load(file)
        except ModuleNotFoundError as error:
            project = self.settings["project"]
            if project:
                where = f"is neither in the upload of {project} nor in the job's environment"
                fix = "move it into that folder, where .gitignore must not name it"
            else:
                where = "is not in the job's environment, and no folder was uploaded"
                fix = "pass the folder that has it as folder="
            raise ModuleNotFoundError(
                f"the call needs the module {error.name!r}, which {where}; list its package in the project's "
                f"pyproject.toml or requirements.txt, or {fix}",
                name=error.name,
            ) from error
        self.definitions = {**definitions, **self.definitions}
        return value

    def find(self, name: str) -> object:
        """Looks up a name of `__main__`. Plain pickle, as in `torch.save` and `multiprocessing`, needs the script's."""
        if name not in self.definitions:
            raise AttributeError(f"{name!r} of the caller's script was not sent with the call")
        return self.definitions[name]

    def find_in_child(self, name: str) -> object:
        """As `find`, in a process that `multiprocessing` has spawned, which loads the calls only if it needs a name."""
        if name in self.settings["names"] and not self.definitions:
            self.load_file("function")
            for number in {number for _, _, shared in self.load_calls() for number in shared.values()}:
                self.load_file(f"shared/{number}")
        return self.find(name)

    def load_file(self, name: str) -> Any:
        with open(self.folder / name, "rb") as file:
            return self.load(file)

    def load_calls(self) -> Any:
        for path in (self.folder / "indexes").iterdir():
            first, last = map(int, path.name.split("-"))
            if first <= self.index <= last:
                with open(path, "rb") as file:
                    for _ in range(first, self.index):
                        with reading_block(file):
                            pass
                    with reading_block(file):
                        return self.load(file)
        raise RuntimeError(
            f"the upload has no calls for index {self.index}; submit them again, and do not edit the job"
        )

    def call(self, function: Any, arguments: list[object], keywords: dict[str, object], shared: dict[int, int]) -> Any:
        for position, number in shared.items():
            if number not in self.shared:
                self.shared[number] = self.load_file(f"shared/{number}")
            arguments[position] = self.shared[number]
        return function(*arguments, **keywords)

    def run(self, file: IO[bytes]) -> bool:
        """Returns whether every call has returned."""
        count, chunksize = self.settings["calls"], self.settings["chunksize"]
        header = {"python": python_version(), "calls": count, "chunksize": chunksize}
        _write_bytes(file, json.dumps(header).encode())
        try:
            self.enter()
            function, calls = self.load_file("function"), self.load_calls()
        except BaseException as error:
            # One outcome stands for all of the task's calls.
            _write_error(file, error)
            return False
        have_all_returned = True
        own_process = os.getpid()
        for call in calls:
            # A child of `fork` would write the buffer again when it exits.
            file.flush()
            try:
                result = self.call(function, *call)
                if os.getpid() != own_process:
                    os._exit(0)
                _write_result(file, result)
            except BaseException as error:
                # A child of `fork` that leaves the function must not write the outcome.
                if os.getpid() != own_process:
                    raise
                _write_error(file, error)
                have_all_returned = False
        return have_all_returned


def main() -> int:
    task = _Task()
    task.switch_python()
    globals()["__getattr__"] = task.find
    outcome = task.folder.parent / OUTCOME_FILE
    unfinished = task.folder / OUTCOME_FILE
    with contextlib.suppress(FileNotFoundError):
        outcome.unlink()
    with open(unfinished, "wb") as file:
        have_all_returned = task.run(file)
    unfinished.replace(outcome)
    return 0 if have_all_returned else 1


if __name__ == "__main__":
    sys.exit(main())
elif __name__ == "__mp_main__":
    globals()["__getattr__"] = _Task().find_in_child
