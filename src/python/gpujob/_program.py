"""Drives `gpujob bridge`, whose requests and events are defined in src/cli/bridge/protocol.rs."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import itertools
import json
import os
import queue
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _progress
from ._errors import GpuJobError

Json = dict[str, Any]
Handler = Callable[[Json], None]

SECONDS_TO_EXIT = 3


def find_program() -> Path:
    """The gpujob program of this package's own wheel. One on PATH could be of another release."""
    packages = Path(__file__).absolute().parent.parent
    folders = []
    # A virtual environment, `pip install --user` and `--prefix` put the package in PREFIX/lib/python*/site-packages.
    if packages.name in ("site-packages", "dist-packages") and len(packages.parents) > 2:
        folders.append(packages.parents[2] / "bin")
    # `pip install --target` puts the program beside the package.
    folders += [packages / "bin", Path(sysconfig.get_path("scripts"))]
    for folder in folders:
        if (folder / "gpujob").is_file():
            return folder / "gpujob"
    raise GpuJobError(f"the gpujob program is not in {' or '.join(map(str, folders))}; install the wheel again")


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


@dataclass(frozen=True)
class Cluster:
    """The settings of a connection. All requests with equal settings share one process."""

    namespace: str | None
    context: str | None
    kubeconfig: str = field(default_factory=lambda: os.environ.get("KUBECONFIG", ""))

    def start(self, request: Json, handle: Handler) -> Callable[[], None]:
        """Returns a function that stops the request. `handle` runs on the reading thread, so it must not block."""
        with _lock:
            process = _processes.get(self)
            if process is None or process.has_ended:
                process = _processes[self] = _Process(self)
        return process.start(request, handle)

    def call(self, request: Json, handle: Handler | None = None, deadline: float | None = None) -> Any:
        """Returns the request's result. Its other events go to `handle`, on this thread."""
        events: queue.SimpleQueue[Json] = queue.SimpleQueue()
        stop = self.start(request, events.put)
        has_transfer = False
        try:
            while True:
                event = events.get(timeout=seconds_until(deadline))
                if "done" in event:
                    return event["done"]
                if "error" in event:
                    raise GpuJobError(event["error"])
                if "transfer" in event:
                    has_transfer = True
                    _progress.show_transfer(event["transfer"])
                elif handle:
                    handle(event)
                elif "note" in event:
                    _progress.note(event["note"])
        except queue.Empty:
            raise concurrent.futures.TimeoutError("the cluster has not answered in time") from None
        finally:
            stop()
            if has_transfer:
                _progress.show_transfer(None)


class _Process:
    def __init__(self, cluster: Cluster) -> None:
        command = [str(find_program()), "bridge"]
        if cluster.namespace is not None:
            command.append(f"--namespace={cluster.namespace}")
        if cluster.context is not None:
            command.append(f"--context={cluster.context}")
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "KUBECONFIG": cluster.kubeconfig},
            # A terminal and Jupyter send SIGINT to a whole process group.
            start_new_session=True,
        )
        self.has_ended = False
        self._is_closing = False
        self._why_ended = ""
        self._ids = itertools.count()
        self._handlers: dict[int, Handler] = {}
        self._handlers_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._stderr_reader = threading.Thread(target=self._read_stderr, name="gpujob-stderr", daemon=True)
        self._reader = threading.Thread(target=self._read_events, name="gpujob-events", daemon=True)
        self._stderr_reader.start()
        self._reader.start()

    def start(self, request: Json, handle: Handler) -> Callable[[], None]:
        number = next(self._ids)
        line = json.dumps({"id": number, "request": request}, allow_nan=False)
        with self._handlers_lock:
            if self.has_ended:
                raise GpuJobError(self._why_ended)
            self._handlers[number] = handle
        self._write(line)

        def stop() -> None:
            with self._handlers_lock:
                is_under_way = self._handlers.pop(number, None) is not None
            if is_under_way:
                self._write(json.dumps({"id": number}))

        return stop

    def _write(self, line: str) -> None:
        assert self._child.stdin
        # If the process has ended, the reading thread tells each request why.
        with self._write_lock, contextlib.suppress(OSError, ValueError):
            self._child.stdin.write(line.encode() + b"\n")
            self._child.stdin.flush()

    def _read_events(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                event = json.loads(line)
                with self._handlers_lock:
                    handle = self._handlers.get(event["id"])
                    if "done" in event or "error" in event:
                        self._handlers.pop(event["id"], None)
                if handle and not self._is_closing:
                    handle(event)
        code = self._child.wait()
        assert self._child.stdin
        with self._write_lock, contextlib.suppress(OSError):
            self._child.stdin.close()
        self._stderr_reader.join(SECONDS_TO_EXIT)
        with self._handlers_lock:
            self._why_ended = self._why_ended or f"the gpujob program has ended with code {code}"
            self.has_ended = True
            handlers = list(self._handlers.values())
            self._handlers.clear()
        if not self._is_closing:
            for handle in handlers:
                handle({"error": self._why_ended})

    def _read_stderr(self) -> None:
        """Besides the program's last words, stderr has what a kubeconfig's login plugin says."""
        assert self._child.stderr
        with self._child.stderr as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                if text.startswith("error: "):
                    self._why_ended = text.removeprefix("error: ")
                elif text and not self._why_ended:
                    _progress.note(text)

    def close(self) -> None:
        assert self._child.stdin
        self._is_closing = True
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        self._reader.join(SECONDS_TO_EXIT)
        self._child.kill()


_lock = threading.Lock()
_processes: dict[Cluster, _Process] = {}
# A child of `fork` keeps these, since freeing one would wait for a lock that a thread of the parent holds.
_of_parent: list[_Process] = []


@atexit.register
def _close_all() -> None:
    while _processes:
        _processes.popitem()[1].close()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    for process in _processes.values():
        assert process._child.stdin
        # The program would not see its stdin close while this process has the pipe too.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), process._child.stdin.fileno(), inheritable=False)
        _of_parent.append(process)
    _processes.clear()


os.register_at_fork(after_in_child=_forget_parent)
