"""A `concurrent.futures.Executor` whose calls run on the cluster."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import contextvars
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, TypeVar

from . import _calls, _progress, _project
from ._calls import Layout
from ._errors import GpuJobError
from ._job import Job
from ._outcomes import Outcome
from ._program import Cluster, Json, deadline_after
from ._results import STEP, Results
from ._runner import CALLS_FOLDER, OUTCOME_FILE, python_version
from ._submission import Folder, Python, Settings, Timeout, choose_folder, new_name
from ._tracker import Tracker

T = TypeVar("T")

# The most jobs that `spec.after` can name.
MAX_AFTER = 100

_is_in_callback = contextvars.ContextVar("is_in_callback", default=False)


@contextlib.contextmanager
def _running_callbacks() -> Iterator[None]:
    token = _is_in_callback.set(True)
    try:
        yield
    finally:
        _is_in_callback.reset(token)


def _cancel_unless_started(tracker: Tracker) -> bool:
    if tracker.has_started or tracker.has_ended:
        return False
    is_cancelled = bool(tracker.cluster.call({"cancel": {"job": tracker.job, "unlessStarted": True}}))
    tracker.is_cancelled |= is_cancelled
    return is_cancelled


def _after(futures: Iterable[Future[Any]]) -> list[Json]:
    return [{"job": future.job.name, "when": "Always"} for future in futures]


class Future(concurrent.futures.Future[T]):
    """One call, which is a job of its own. It is running from the moment that its task is launched.

    `result` raises the call's own exception, with the remote traceback as its cause, and `JobFailed` for any other
    failure. Callbacks run on a thread of this package.

    Attributes:
        job: The call's job. `gpujob.get(future.job.name).result()` gives the result in any process.
    """

    def __init__(self, tracker: Tracker, on_end: Callable[[Future[T]], None]) -> None:
        super().__init__()
        self.job = Job(tracker.cluster, tracker.job, tracker)
        self._tracker = tracker
        self._on_end = on_end
        # Held from a request to cancel until its answer, since the job's end can be heard of first.
        self._cancelling = threading.Lock()
        self._was_cancelled = False
        # Set once the callbacks have run.
        self._is_settled = threading.Event()
        tracker.on_change = self._follow
        tracker.has_waiters = lambda: bool(self._waiters)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]} job={self.job.name}>"

    def cancel(self) -> bool:
        """Cancels the job unless the call has been launched. To stop a running call, use `job.cancel`.

        Returns:
            True only if the call has not run and will not.

        Raises:
            GpuJobError: The cluster cannot be reached, so the call may still run.
        """
        with self._cancelling:
            is_first = not self._was_cancelled and _cancel_unless_started(self._tracker)
            self._was_cancelled |= is_first
        if not self._was_cancelled:
            return False
        with _running_callbacks():
            super().cancel()
        if is_first:
            self.set_running_or_notify_cancel()
            self._is_settled.set()
        return True

    def result(self, timeout: float | None = None) -> T:
        """Waits for the call's value, and shows its progress meanwhile."""
        with _progress.waiting_for(self._tracker):
            return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Waits for the call to end, and returns what `result` would raise."""
        with _progress.waiting_for(self._tracker):
            return super().exception(timeout)

    def _follow(self) -> None:
        if self._tracker.has_started and not (self._was_cancelled or self.running()):
            self.set_running_or_notify_cancel()
        if self._tracker.has_ended:
            threading.Thread(target=self._finish, name="gpujob-result", daemon=True).start()

    def _finish(self) -> None:
        self._on_end(self)
        with self._cancelling:
            if self._was_cancelled:
                return
        try:
            (outcome,) = Results(self._tracker, Layout(1, None)).of_index(0, None)
        except BaseException as error:
            outcome = Outcome(error=error if isinstance(error, Exception) else GpuJobError(repr(error)))
        _progress.erase()
        try:
            with _running_callbacks():
                if outcome.error is None:
                    self.set_result(outcome.value)
                else:
                    self.set_exception(outcome.error)
        finally:
            self._is_settled.set()


class MapResults(Iterator[T]):
    """The results of `Executor.map`, in the order of the arguments. Each comes once it and all before it have ended.

    A failed call raises its exception in its turn, and the next `next` goes on with the following call. Neither an
    exception, nor a timeout, nor dropping this iterator cancels anything.
    """

    def __init__(self, tracker: Tracker | None, layout: Layout, deadline: float | None) -> None:
        self._job = Job(tracker.cluster, tracker.job, tracker) if tracker else None
        self._results = Results(tracker, layout) if tracker else None
        self._indexes = layout.indexes
        self._deadline = deadline
        self._next_index = 0
        self._ready: collections.deque[Outcome] = collections.deque()

    @property
    def job(self) -> Job:
        """The array job. `job.result()` gives all results as a list, in any process."""
        if self._job is None:
            raise AttributeError("a map of no calls has no job")
        return self._job

    def __next__(self) -> T:
        if not self._ready:
            if self._results is None or self._next_index == self._indexes:
                raise StopIteration
            self._ready.extend(self._results.of_index(self._next_index, self._deadline))
            self._next_index += 1
        outcome = self._ready.popleft()
        # A call's StopIteration would pass for the end of the results.
        if isinstance(outcome.error, StopIteration):
            raise RuntimeError("the call raised StopIteration") from outcome.error  # noqa: TRY004
        if outcome.error is not None:
            raise outcome.error
        value: T = outcome.value
        return value


class Executor(concurrent.futures.Executor):
    """Runs each `submit` as a job, and each `map` as one array job.

    The project's folder and its environment go along. Functions, arguments and results are pickled with cloudpickle,
    so the agent needs this minor version of Python, and loading a result trusts whoever can edit the namespace's jobs.

    Jobs go on when this process ends or is interrupted. `with` waits for them, unless an exception leaves the block.

    Args:
        max_workers: How many calls of one map run at once (default 100, at most 1,000), and also how many calls of
            `submit` do (default: as many as the cluster has room for).
        gpu: Whole GPUs for each task. The default is 0.
        cpu: CPUs, such as 2 or "500m". The default is 1.
        memory: A size such as "32Gi". The default is 1Gi.
        disk: A size such as "100Gi".
        timeout: The time limit of each task: a text such as "4h" or "2d", seconds, or a timedelta.
        image: A container image, which must have Python.
        env: Environment variables.
        retries: How often a failed task runs again, or a step's whole `retries` field. The default is 0.
        python: A list of packages, or a step's `python` field, such as {"requirements": "gpu.txt"}. The default is
            what the script or the folder declares. With {}, calls use the agent's or the image's own packages.
        folder: The folder to upload, or False for none. The default is the nearest one with a pyproject.toml, a
            requirements.txt or .git, from the script or the notebook upwards, and else the script's own folder.
        step: Further fields of the step, such as {"agentSelector": {"gpu_model": "h100"}}.
        namespace: The default is that of the kubeconfig's context.
        context: The kubeconfig's context.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        gpu: int | None = None,
        cpu: float | str | None = None,
        memory: str | None = None,
        disk: str | None = None,
        timeout: Timeout | None = None,
        image: str | None = None,
        env: Mapping[str, object] | None = None,
        retries: int | Mapping[str, Any] | None = None,
        python: Python | None = None,
        folder: Folder | None = None,
        step: Mapping[str, Any] | None = None,
        namespace: str | None = None,
        context: str | None = None,
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be greater than 0")
        self._max_workers = max_workers
        self._settings = Settings(
            gpu=gpu,
            cpu=cpu,
            memory=memory,
            disk=disk,
            timeout=timeout,
            image=image,
            env=env,
            retries=retries,
            python=python,
            folder=choose_folder(folder),
            step=step,
        )
        self._cluster = Cluster(namespace, context)
        # Held during a whole submission, so that `shutdown` misses no job.
        self._lock = threading.RLock()
        self._is_shut_down = False
        self._futures: list[Future[Any]] = []
        self._maps: list[Tracker] = []
        # With `max_workers`, each call waits for the earlier calls of its lane. The cluster enforces that, so the calls
        # go on without this process.
        self._lanes: list[list[Future[Any]]] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Uploads the project and the call, and creates a job for `fn(*args, **kwargs)`.

        Raises:
            GpuJobError: The job could not be created.
        """
        with self._lock:
            lane = self._shortest_lane()
            spec = {"after": _after(lane[-MAX_AFTER:])} if lane else {}
            tracker = self._create(fn, [args], kwargs, Layout(1, None), spec)
            future: Future[T] = Future(tracker, self._leave_lane)
            lane.append(future)
            self._futures = [earlier for earlier in self._futures if not earlier._is_settled.is_set()] + [future]
            tracker.start()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> MapResults[T]:
        """Creates one array job for all calls. A call that fails does not stop the others.

        Args:
            fn: Gets one argument from each iterable.
            iterables: They are read to the end at once.
            timeout: For how many seconds from now the results are waited for.
            chunksize: How many calls each task runs, one after another. A map can have 100,000 tasks. Each takes a
                moment to start, so put short calls together.
            buffersize: Not supported, since one job has all calls. Use `max_workers`.

        Raises:
            GpuJobError: The job could not be created.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        if buffersize is not None:
            raise ValueError("buffersize is not supported, since one job has all calls; use max_workers")
        deadline = deadline_after(timeout)
        arguments = list(zip(*iterables))
        layout = Layout(len(arguments), chunksize)
        with self._lock:
            self._ensure_open()
            if not arguments:
                return MapResults(None, layout, deadline)
            try:
                tracker = self._create(fn, arguments, {}, layout, {})
            except GpuJobError as error:
                if ".array must have" not in str(error):
                    raise
                raise GpuJobError(f"{error}; pass a larger chunksize") from None
            self._maps = [earlier for earlier in self._maps if not earlier.has_ended] + [tracker]
            tracker.start()
        return MapResults(tracker, layout, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses further calls.

        Args:
            wait: Waits until every job has ended.
            cancel_futures: Cancels each job of which nothing has been launched. A map that has begun goes on.
        """
        with self._lock:
            self._is_shut_down = True
            futures, maps = list(self._futures), list(self._maps)
        if cancel_futures:
            # The last come first, since a call's end lets the next of its lane start.
            for future in reversed(futures):
                future.cancel()
            for tracker in maps:
                if not _cancel_unless_started(tracker) and not tracker.has_ended:
                    _progress.note(f"{tracker.name} has begun, and goes on; to stop it: gpujob cancel {tracker.name}")
        if wait:
            with _progress.waiting_for(*(future._tracker for future in futures), *maps):
                if _is_in_callback.get():
                    # A callback that waited for callbacks would wait for itself.
                    concurrent.futures.wait([future for future in futures if not future.done()])
                else:
                    for future in futures:
                        future._is_settled.wait()
                for tracker in maps:
                    tracker.wait(None)

    def __exit__(
        self, exc_type: type[BaseException] | None, exc_val: BaseException | None, exc_tb: TracebackType | None
    ) -> Literal[False]:
        # Waiting would hide an error, or ignore Ctrl-C, for as long as the jobs run.
        self.shutdown(wait=exc_val is None)
        if exc_val is not None:
            _progress.tell_what_goes_on(exc_val)
        return False

    def _ensure_open(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _create(
        self,
        function: Callable[..., object],
        arguments: Sequence[Sequence[object]],
        keywords: Mapping[str, object],
        layout: Layout,
        spec: Json,
    ) -> Tracker:
        self._ensure_open()
        if not callable(function):
            raise TypeError(f"{type(function).__name__!r} object is not callable")
        step = self._settings.fields({"UV_PYTHON": python_version()})
        step["name"] = STEP
        step["command"] = ["python3", f"{CALLS_FOLDER}/gpujob/_runner.py"]
        step["artifacts"] = {**step.get("artifacts", {}), "outcome": OUTCOME_FILE}
        if layout.chunksize:
            step["array"] = {"count": layout.indexes, "onFailure": "Continue"}
            if self._max_workers:
                step["array"]["parallelism"] = self._max_workers
        spec = {**spec, "parameters": layout.parameters(), "steps": [step]}
        words = re.findall("[a-z0-9]+", str(getattr(function, "__name__", "")).lower())
        name = new_name("-".join(words)[:30].strip("-") or "call")
        folder, script = self._settings.folder, _project.script()
        uploaded_script = _project.relative(str(script), folder) if folder and script else None
        command = [uploaded_script] if uploaded_script else []
        with tempfile.TemporaryDirectory(prefix="gpujob-") as temporary:
            _calls.write(Path(temporary), folder, layout, function, arguments, keywords)
            return Tracker(self._cluster, self._settings.create(self._cluster, name, spec, command, Path(temporary)))

    def _shortest_lane(self) -> list[Future[Any]]:
        if self._max_workers is None:
            return []
        if len(self._lanes) < self._max_workers and all(self._lanes):
            self._lanes.append([])
        return min(self._lanes, key=len)

    def _leave_lane(self, future: Future[Any]) -> None:
        if self._max_workers is None:
            return
        with self._lock:
            lane = next(lane for lane in self._lanes if future in lane)
            place = lane.index(future)
            lane.remove(future)
            if not future._tracker.is_deleted:
                return
            # A job would wait forever for one that is deleted.
            for later in range(place, min(place + MAX_AFTER, len(lane))):
                job = lane[later].job
                try:
                    self._cluster.call({"setAfter": {"job": job._job, "after": _after(lane[:later][-MAX_AFTER:])}})
                except GpuJobError as error:
                    if not lane[later]._tracker.has_ended:
                        _progress.note(f"warning: {job.name} may wait for {future.job.name}, which is deleted: {error}")
