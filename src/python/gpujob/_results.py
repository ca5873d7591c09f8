"""Fetches the outcomes of a job's calls as they are asked for, or says why there are none."""

from __future__ import annotations

import base64
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from os import getpid
from pathlib import Path

from . import _outcomes, _progress
from ._calls import Layout
from ._errors import GpuJobError, JobFailed
from ._outcomes import Outcome
from ._program import Json, deadline_after
from ._runner import OUTCOME_FILE, python_version
from ._tracker import Tracker

STEP = "call"
MAX_BATCH = 2000
# Each batch makes the server list the job's results, so while a job runs, fetching takes only a part of the time.
PAUSE_PER_FETCH_TIME = 2
MAX_PAUSE_SECONDS = 5
# A result that is ready is fetched even after the caller's timeout, unless that takes longer than this.
FETCH_SECONDS = 30
LOG_SECONDS = 30
LOG_LINES = 20
TRIES = 3


def read_log_tail(tracker: Tracker, step: str | None, index: int | None) -> str:
    pieces = []
    request = {"job": tracker.job, "step": step, "index": index, "tail": LOG_LINES, "follow": False, "asText": True}
    try:
        tracker.cluster.call(
            {"logs": request},
            lambda event: pieces.append(base64.b64decode(event.get("stdout", ""))),
            deadline_after(LOG_SECONDS),
        )
    except Exception as error:
        pieces.append(f"(the log cannot be read: {error})".encode())
    return b"".join(pieces).decode(errors="replace").rstrip()


def _remove(folder: Path, owner: int) -> None:
    # A child of `fork` must leave its parent's folder alone.
    if getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class Results:
    """Keeps at most one batch of files, so that a map's results need never be on this machine all at once."""

    def __init__(self, tracker: Tracker, layout: Layout | None) -> None:
        self._tracker = tracker
        self._layout = layout
        self._folder: Path | None = None
        self._copied: set[int] = set()
        self._absent: set[int] = set()
        self._failed_in_store: set[int] = set()
        self._last_index_in_store = -1
        self._batch_size = MAX_BATCH
        self._next_fetch = 0.0

    def layout(self, deadline: float | None) -> Layout:
        if self._layout is not None:
            return self._layout
        tracker = self._tracker
        tracker.wait(_with_time_to_fetch(deadline), lambda: tracker.parameters is not None)
        self._layout = Layout.of_parameters(tracker.parameters or {})
        if self._layout is None and tracker.is_deleted:
            self._gather(list(range(MAX_BATCH)), deadline)
            if not self._copied:
                message = "the job was deleted, and the store has no function's result of it"
                raise JobFailed(tracker.name, "Deleted", message, read_log_tail(tracker, None, 0))
            self._layout = _outcomes.layout_of(self._file(min(self._copied)))
        if self._layout is None:
            raise GpuJobError(f"{tracker.name} was not made by gpujob.Executor, so it has no result; use wait and copy")
        return self._layout

    def of_index(self, index: int, deadline: float | None) -> list[Outcome]:
        """Waits for the index, and returns an outcome for each of its calls."""
        tracker = self._tracker
        count = len(self.layout(deadline).calls_of(index))
        tracker.wait(deadline, lambda: index in tracker.succeeded or index in tracker.failed)
        if self._may_have_file(index):
            with _progress.interruptible():
                self._fetch(index, deadline)
        if index in self._copied:
            self._copied.remove(index)
            has_failed = index in self._failed_in_store
            try:
                outcomes = _outcomes.load(self._file(index), count, self._title(index), has_failed)
            finally:
                self._file(index).unlink()
            if outcomes is not None:
                return outcomes
        return [Outcome(error=self._failure(index))] * count

    def _title(self, index: int) -> str:
        is_map = self._layout is not None and self._layout.chunksize is not None
        return f"index {index} of {self._tracker.name}" if is_map else self._tracker.name

    def _own_failure(self, index: int) -> Json | None:
        tracker = self._tracker
        is_map = self._layout is not None and self._layout.chunksize is not None
        return tracker.failed.get(index) if is_map else tracker.failure

    def _may_have_file(self, index: int) -> bool:
        if index in self._tracker.succeeded or self._tracker.is_deleted:
            return True
        failure = self._own_failure(index)
        return failure is not None and failure["mayBeExit"]

    def _fetch(self, index: int, deadline: float | None) -> None:
        tracker = self._tracker
        if index not in self._copied and index not in self._absent:
            self._pause(lambda: tracker.has_ended, deadline)
            window = range(index, min(index + self._batch_size, self.layout(deadline).indexes))
            self._gather([it for it in window if self._may_have_file(it) and it not in self._copied], deadline)
        if index in self._copied:
            return
        if index in tracker.succeeded:
            # The records of an array that has just ended are joined into one, and a read can fall in between.
            for _ in range(TRIES):
                self._gather([index], deadline)
                if index in self._copied:
                    return
            raise GpuJobError(f"{self._title(index)} has succeeded, but the store no longer has its result")
        if not tracker.is_deleted:
            try:
                self._gather([index], deadline, have_failed=True)
            except GpuJobError as error:
                _progress.note(f"warning: the exception of {self._title(index)} cannot be read: {error}")

    def _pause(self, is_over: Callable[[], bool], deadline: float | None) -> None:
        end = self._next_fetch if deadline is None else min(self._next_fetch, deadline)
        while not is_over() and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))

    def _gather(self, indexes: list[int], deadline: float | None, have_failed: bool = False) -> None:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="gpujob-"))
            weakref.finalize(self, _remove, self._folder, getpid())
        request = {
            "job": self._tracker.job,
            "step": STEP,
            "path": OUTCOME_FILE,
            "indexes": indexes,
            "folder": str(self._folder),
            "haveFailed": have_failed,
        }
        start = time.monotonic()
        gathered = self._tracker.cluster.call({"gather": request}, deadline=_with_time_to_fetch(deadline))
        self._copied.update(gathered["copied"])
        self._absent.update(gathered["absent"])
        self._failed_in_store.difference_update(gathered["copied"])
        self._failed_in_store.update(gathered["failed"])
        if gathered["lastIndex"] is not None:
            self._last_index_in_store = gathered["lastIndex"]
        # Large results make a batch end early. Asking for many more would list their files again and again.
        handled = len(gathered["copied"]) + len(gathered["absent"])
        if handled < len(indexes):
            self._batch_size = 2 * handled
        else:
            self._batch_size = min(MAX_BATCH, 2 * self._batch_size)
            now = time.monotonic()
            self._next_fetch = now + min(MAX_PAUSE_SECONDS, PAUSE_PER_FETCH_TIME * (now - start))

    def _file(self, index: int) -> Path:
        assert self._folder
        return self._folder / str(index)

    def _failure(self, index: int) -> Exception:
        tracker = self._tracker
        own = self._own_failure(index)
        failure = own or tracker.failure
        if failure is None:
            return GpuJobError(f"{self._title(index)} has not run, since the job was edited")
        # A failed array's tail is that of its first failed index, which says nothing of the others.
        log_tail = failure["logTail"] if own or not tracker.failed else None
        was_launched = index in tracker.failed or index <= max(tracker.last_index, self._last_index_in_store)
        if not log_tail and was_launched:
            log_tail = read_log_tail(tracker, STEP, index)
        message = failure["message"]
        if failure["reason"] == "ArtifactMissing" and f"nothing is at {OUTCOME_FILE};" in f"{message}{log_tail}":
            # The step's own message asks to correct an artifact that the caller has never heard of.
            message = "the call has ended its process without returning, as os._exit(0) does"
            log_tail = "\n".join(line for line in (log_tail or "").splitlines() if OUTCOME_FILE not in line)
        if failure["reason"] == "EnvironmentFailed" and f"Python {python_version()} " in (log_tail or ""):
            message += f"; the job asks for Python {python_version()}, since a call needs its caller's minor version"
        return JobFailed(tracker.name, failure["reason"], message, log_tail or "")


def _with_time_to_fetch(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline, time.monotonic() + FETCH_SECONDS)
