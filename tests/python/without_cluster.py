"""Tests of the Python package that need no cluster. tests/e2e/python_package.rs runs them."""

from __future__ import annotations

import functools
import importlib
import io
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import types
import unittest
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import gpujob
from gpujob import _calls, _outcomes, _progress, _project, _runner
from gpujob._calls import Layout
from gpujob._outcomes import Outcome
from gpujob._program import Cluster


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        temporary = tempfile.TemporaryDirectory()
        self.addCleanup(temporary.cleanup)
        self.top = Path(temporary.name).resolve()

    def write(self, name: str, text: str = "") -> Path:
        path = self.top / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


class Picky(Exception):
    """Unpickling calls the constructor with `args`, which has one value too few."""

    def __init__(self, code: int, detail: object) -> None:
        super().__init__(f"code {code}")
        self.code = code
        self.detail = detail


@dataclass
class Point:
    x: int


def mirror(point: Point) -> Point:
    return Point(-point.x)


@functools.cache
def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


class Runner(InFolder):
    """Runs the runner as an agent does: in a Python that has neither gpujob nor cloudpickle."""

    def pack(self, function: Callable[..., object], arguments: Sequence[Sequence[object]], chunksize: int) -> None:
        self.layout = Layout(len(arguments), chunksize)
        self.calls = self.top / _runner.CALLS_FOLDER
        self.calls.mkdir()
        _calls.write(self.calls, self.top, self.layout, function, arguments, {})

    def run_index(self, index: int = 0) -> list[Outcome]:
        command = [sys.executable, "-S", "-E", str(self.calls / "gpujob/_runner.py")]
        env = {"GPUJOB_INDEX": str(index), "PATH": ""}
        ran = subprocess.run(command, cwd=self.top, env=env, capture_output=True, check=False, timeout=120)
        count = len(self.layout.calls_of(index))
        outcomes = _outcomes.load(self.top / _runner.OUTCOME_FILE, count, "a job", ran.returncode != 0)
        assert outcomes is not None
        self.assertEqual(ran.returncode != 0, any(outcome.error for outcome in outcomes), ran.stderr)
        return outcomes

    def module(self, name: str, text: str) -> Any:
        path = self.write(name, text)
        sys.path.insert(0, str(path.parent))
        self.addCleanup(sys.path.remove, str(path.parent))
        self.addCleanup(sys.modules.pop, path.stem)
        return importlib.import_module(path.stem)

    def test_an_exception_arrives_with_its_class_even_if_it_cannot_be_pickled(self) -> None:
        def call(kind: str) -> object:
            if kind == "picky":
                raise Picky(7, threading.Lock())
            if kind == "missing":
                Path("no-such-file").read_text()
            if kind == "foreign":
                Path("only_there.py").write_text("class Far(KeyError): pass")
                sys.path.append(".")
                raise importlib.import_module("only_there").Far("key")
            if kind == "exit":
                sys.exit(0)
            return threading.Lock() if kind == "lock" else kind

        self.pack(call, [[kind] for kind in ("picky", "missing", "foreign", "exit", "lock", "fine")], 6)
        picky, missing, foreign, exited, lock, fine = self.run_index()
        assert isinstance(picky.error, Picky) and isinstance(missing.error, FileNotFoundError)
        self.assertEqual((str(picky.error), picky.error.code), ("code 7", 7))
        self.assertIsInstance(picky.error.__cause__, gpujob.RemoteTraceback)
        self.assertIn(", in call\n    raise Picky(7, threading.Lock())\n", str(picky.error.__cause__))
        self.assertNotIn("_runner.py", str(picky.error.__cause__))
        self.assertEqual(missing.error.filename, "no-such-file")
        self.assertEqual(type(foreign.error).__name__, "Far")
        self.assertIsInstance(foreign.error, KeyError)
        self.assertEqual(repr(exited.error), "RemoteError('SystemExit: 0')")
        self.assertIsInstance(lock.error, pickle.PicklingError)
        self.assertEqual(fine, Outcome("fine"))

    def test_an_index_needs_only_its_own_file_and_a_repeated_argument_is_sent_once(self) -> None:
        table = os.urandom(1 << 20)
        self.pack(lambda own, shared: (own[0], len(shared)), [[bytes([n]) * 50_000, table] for n in range(15)], 2)
        self.assertEqual(sorted(os.listdir(self.calls / "indexes")), ["0-2", "3-5", "6-7"])
        self.assertEqual(os.listdir(self.calls / "shared"), ["0"])
        for name in ("0-2", "3-5"):
            (self.calls / "indexes" / name).unlink()
        self.assertEqual(self.run_index(7), [Outcome((14, 1 << 20))])

    def test_another_minor_version_is_refused_before_anything_is_unpickled(self) -> None:
        self.pack(abs, [[1], [2]], 2)
        settings = self.calls / "settings.json"
        settings.write_text(json.dumps({**json.loads(settings.read_text()), "python": "3.99"}))
        (self.calls / "function").write_text("no pickle")
        for outcome in self.run_index():
            self.assertRegex(str(outcome.error), f"made with Python 3.99, but .* is Python {_runner.python_version()}")

    def test_a_module_that_was_not_uploaded_is_named(self) -> None:
        function = self.module("src/ignored.py", "def f(): pass").f
        self.pack(function, [[]], 1)
        (self.top / "src/ignored.py").unlink()
        (outcome,) = self.run_index()
        self.assertIsInstance(outcome.error, ModuleNotFoundError)
        self.assertIn(f"'ignored', which is neither in the upload of {self.top} nor", str(outcome.error))

    def test_plain_pickle_finds_the_functions_and_classes_of_the_script(self) -> None:
        def call(method: str, point: Point) -> object:
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply(mirror, [pickle.loads(pickle.dumps(point))])

        self.pack(call, [[method, Point(1)] for method in ("fork", "spawn", "forkserver")], 3)
        self.assertEqual(self.run_index(), [Outcome(Point(-1))] * 3)

    def test_a_cached_function_of_the_script_is_sent_and_still_caches(self) -> None:
        self.pack(lambda: (fibonacci(20), fibonacci.cache_info().misses), [[]], 1)
        self.assertEqual(self.run_index(), [Outcome((6765, 21))])

    def test_a_file_that_only_the_caller_has_is_explained(self) -> None:
        path = self.top / "data.csv"
        self.pack(Path.read_text, [[path]], 1)
        self.run_index()
        path.touch()
        outcomes = _outcomes.load(self.top / _runner.OUTCOME_FILE, 1, "a job", True)
        assert outcomes and outcomes[0].error
        self.assertIn(f"{path} exists here, but not on the agent", str(outcomes[0].error.__cause__))

    def test_a_module_without_a_guard_does_not_submit_again(self) -> None:
        self.write("src/unguarded.py", "import gpujob\ngpujob.Executor().submit(print)")
        function = self.module("src/outer.py", "import gpujob\ndef f(): import unguarded").f
        self.pack(function, [[]], 1)
        self.assertIn("the module unguarded submits a job when it is imported", str(self.run_index()[0].error))


class Project(InFolder):
    def test_the_nearest_marked_folder_is_found_but_never_the_home_folder(self) -> None:
        for name in ("home/.git/HEAD", "home/repo/.git/HEAD", "home/repo/a/requirements.txt"):
            self.write(name)
        home = self.top / "home"
        expected = {"repo/a/b": "repo/a", "repo/c": "repo", "plain/d": "plain/d", "Downloads": None, ".": None}
        with mock.patch.dict(os.environ, HOME=str(home)):
            for start, found in expected.items():
                self.assertEqual(_project.find_folder(home / start), found and home / found, start)

    def test_the_import_path_has_the_projects_entries_and_its_editable_packages(self) -> None:
        entries = ["scripts", ".venv/lib/python3/site-packages", "../elsewhere", "."]
        package = types.ModuleType("hooked")
        package.__file__ = str(self.top / "src/hooked/__init__.py")
        path = mock.patch.object(sys, "path", [str(self.top / entry) for entry in entries] + sys.path)
        with path, mock.patch.dict(sys.modules, hooked=package):
            self.assertEqual(_project.import_path(self.top), ["scripts", ".", "src"])


@dataclass
class Shown:
    name: str
    message: str | None
    is_running: bool = False
    has_ended: bool = False
    is_cancelled: bool = False
    named_namespace: str | None = None
    since: float = 0.0

    def is_awaited(self) -> bool:
        return True


class Progress(unittest.TestCase):
    def drawn(self, job: Shown, width: int | None, seconds: Sequence[float]) -> str:
        """What is on stderr after a redraw at each of these times."""
        stderr = mock.patch.object(sys, "stderr", io.StringIO())
        terminal = mock.patch.object(_progress, "_terminal_width", lambda: width)
        with stderr as text, terminal, mock.patch("time.monotonic", side_effect=[0, *seconds]):
            display = _progress._Display()
            display.jobs[0] = job
            for _ in seconds:
                display.draw()
        return text.getvalue()

    def test_a_pipe_hears_only_of_a_long_wait_and_a_terminal_has_one_line(self) -> None:
        waiting = Shown("a", "no agent has 8 GPUs")
        self.assertEqual(self.drawn(waiting, None, [1, 29]), "")
        self.assertEqual(self.drawn(waiting, None, [1, 31, 32, 100]), "gpujob: a: no agent has 8 GPUs\n")
        self.assertEqual(self.drawn(Shown("a", "running", is_running=True), None, [1, 100]), "")
        self.assertEqual(self.drawn(waiting, 12, [1]), "\ra: no agent\x1b[K\r")

    def test_of_several_jobs_one_that_waits_is_explained(self) -> None:
        jobs = [Shown("a", "done", has_ended=True), Shown("b", "running", is_running=True), Shown("c", "over quota")]
        self.assertEqual(_progress.summary(jobs, 0), "1 of 3 jobs have ended, 1 running; c: over quota")


class WithoutKubernetes(unittest.TestCase):
    def test_the_programs_own_error_is_raised(self) -> None:
        with mock.patch.dict(os.environ, KUBECONFIG="/no/such/file"):
            for _ in range(2):
                with self.assertRaisesRegex(gpujob.GpuJobError, "^KUBECONFIG is /no/such/file, and no such file"):
                    gpujob.get("a")

    def test_a_future_ends_if_its_job_cannot_be_watched(self) -> None:
        created = mock.patch.object(Cluster, "call", return_value=[{"name": "a", "namespace": "b"}])
        ended = mock.patch.object(Cluster, "start", side_effect=gpujob.GpuJobError("the program has ended"))
        with created, ended:
            error = gpujob.Executor(folder=False).submit(abs, 1).exception(60)
        self.assertEqual(str(error), "cannot follow a, which may still be running: the program has ended")

    def test_an_argument_of_the_wrong_type_is_named(self) -> None:
        wrong: list[tuple[str, Any]] = [("python", True), ("retries", "3"), ("env", ["A=1"]), ("env", {"TOKEN": None})]
        for name, value in wrong:
            with self.assertRaisesRegex(TypeError, f"^{name}"):
                gpujob.Executor(**{name: value})

    def test_a_map_of_nothing_makes_no_job(self) -> None:
        with gpujob.Executor() as pool:
            self.assertEqual(list(pool.map(str, iter([]))), [])
        with self.assertRaisesRegex(RuntimeError, "after shutdown"):
            pool.submit(str)


if __name__ == "__main__":
    unittest.main()
