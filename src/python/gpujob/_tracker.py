"""Keeps what the program has said of one job, from now until the job ends."""

from __future__ import annotations

import concurrent.futures
import threading
import time
from collections.abc import Callable

from . import _progress
from ._errors import GpuJobError
from ._program import Cluster, Json, seconds_until

FIRST_NEWS_SECONDS = 2


class Tracker:
    """The fields are those of `Progress` in src/cli/bridge/progress.rs, summed over all events so far."""

    def __init__(self, cluster: Cluster, job: Json) -> None:
        self.cluster = cluster
        self.job = job
        self.name: str = job["name"]
        self.named_namespace = cluster.namespace
        self.since = time.monotonic()
        self.message: str | None = None
        self.parameters: dict[str, str] | None = None
        self.has_started = False
        self.is_running = False
        self.last_index = -1
        self.succeeded: set[int] = set()
        self.failed: dict[int, Json] = {}
        # The job has ended, is deleted, or cannot be followed any further.
        self.has_ended = False
        self.is_deleted = False
        # This process has cancelled the job, so the user need not be told that it goes on.
        self.is_cancelled = False
        self.report: Json | None = None
        self.failure: Json | None = None
        self.error: str | None = None
        # Set these two before `start`. `on_change` runs on the reading thread, so it must not block.
        self.on_change: Callable[[], None] = lambda: None
        self.has_waiters: Callable[[], bool] = lambda: False
        self._changed = threading.Condition()

    def start(self) -> None:
        _progress.add(self)
        try:
            self.cluster.start({"watch": {"job": self.job}}, self._handle)
        except GpuJobError as error:
            # The job exists, so whoever waits for it has to hear of this.
            self._handle({"error": str(error)})

    def is_awaited(self) -> bool:
        return self.has_waiters()

    def _handle(self, event: Json) -> None:
        if "note" in event:
            _progress.note(event["note"])
            return
        with self._changed:
            if self.has_ended:
                return
            if "progress" in event:
                self._update(event["progress"])
            elif "error" in event:
                self.error = self.message = event["error"]
                self.has_ended = True
            self._changed.notify_all()
        self.on_change()

    def _update(self, progress: Json) -> None:
        self.message = progress["message"]
        self.parameters = self.parameters or progress["parameters"]
        self.has_started |= progress["hasStarted"]
        self.is_running = progress["isRunning"]
        if progress["lastIndex"] is not None:
            self.last_index = max(self.last_index, progress["lastIndex"])
        self.succeeded.update(progress["succeeded"])
        self.failed.update({int(index): failure for index, failure in progress["failed"].items()})
        if end := progress["end"]:
            self.report, self.failure = end["report"], end["failure"]
            self.is_deleted = self.report is None
            self.message = self.message or end["failure"]["message"]
            self.has_ended = True

    def wait(self, deadline: float | None, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Waits until `is_enough` holds or the job has ended."""
        if not (self.has_ended or is_enough()):
            with _progress.waiting_for(self), self._changed:
                if not self._changed.wait_for(lambda: self.has_ended or is_enough(), seconds_until(deadline)):
                    raise concurrent.futures.TimeoutError(f"{self.name} goes on: {self.message or 'submitted'}")
        if self.error is not None and not is_enough():
            raise GpuJobError(f"cannot follow {self.name}, which may still be running: {self.error}")

    def wait_for_first_news(self) -> None:
        """Call this before a wait with a timeout, so that even a timeout of 0 finds a job that has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_ended or self.parameters is not None, FIRST_NEWS_SECONDS)
