"""Jobs: how to start or find one, and what to do with it."""

from __future__ import annotations

import base64
import codecs
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import _progress
from ._errors import GpuJobError, JobFailed
from ._program import Cluster, Json, deadline_after
from ._results import Results, read_log_tail
from ._submission import Folder, Python, Settings, Timeout, choose_folder, new_name, submit
from ._tracker import Tracker


@dataclass(frozen=True)
class Status:
    """A job's state at one moment.

    Attributes:
        phase: `Pending`, `Running`, `Suspended`, `Succeeded` or `Failed`. None until a controller has seen the job.
        message: What the job is doing, what it waits for, or why it has failed.
        report: All that `gpujob status JOB -o json` prints.
    """

    phase: str | None
    message: str
    report: Mapping[str, Any] = field(repr=False)


def _status(report: Json) -> Status:
    return Status(report.get("phase"), report["message"], report)


class Job:
    """A GpuJob, from `run`, `apply`, `get`, or the `job` of a future or a map.

    Every method raises `GpuJobError` if the request cannot be carried out.

    Attributes:
        name: What `get` and the gpujob command take.
        namespace: The job's namespace.
    """

    def __init__(self, cluster: Cluster, job: Json, tracker: Tracker | None = None) -> None:
        self.name: str = job["name"]
        self.namespace: str = job["namespace"]
        self._cluster = cluster
        self._job = job
        self._tracker = tracker

    def __repr__(self) -> str:
        return f"<gpujob.Job {self.namespace}/{self.name}>"

    def _track(self) -> Tracker:
        # A job that has ended can be retried, so its old tracker says nothing of the present.
        if self._tracker is None or self._tracker.has_ended:
            self._tracker = Tracker(self._cluster, self._job)
            self._tracker.start()
        return self._tracker

    @property
    def status(self) -> Status:
        """The job's present state, which is read anew each time."""
        return _status(self._cluster.call({"status": {"job": self._job}}))

    def wait(self, timeout: float | None = None) -> Status:
        """Waits until the job has succeeded, through any outage of the API server.

        Raises:
            JobFailed: The job has failed or was deleted.
            concurrent.futures.TimeoutError: The job has not ended within `timeout` seconds. It goes on.
        """
        deadline = deadline_after(timeout)
        tracker = self._track()
        tracker.wait_for_first_news()
        tracker.wait(deadline)
        if failure := tracker.failure:
            log_tail = failure["logTail"]
            if log_tail is None and tracker.has_started:
                log_tail = read_log_tail(tracker, failure["step"], min(tracker.failed, default=0))
            raise JobFailed(self.name, failure["reason"], failure["message"], log_tail or "")
        assert tracker.report
        return _status(tracker.report)

    def result(self, timeout: float | None = None, *, return_exceptions: bool = False) -> Any:
        """Waits for the result of an `Executor`'s job: the call's value, or a list for a map.

        This works in any process, and for as long as the store keeps the results of a deleted job. It unpickles the
        result, and so trusts whoever can edit the namespace's jobs.

        Args:
            timeout: In seconds.
            return_exceptions: Gives a failed call's exception in place of its value, and does not raise it.

        Raises:
            Exception: Whatever the first failed call has raised.
            JobFailed: A call has failed in another way.
            concurrent.futures.TimeoutError: A call has not ended in time. It goes on.
        """
        deadline = deadline_after(timeout)
        tracker = self._track()
        tracker.wait_for_first_news()
        results = Results(tracker, None)
        layout = results.layout(deadline)
        values = []
        for index in range(layout.indexes):
            for outcome in results.of_index(index, deadline):
                if outcome.error is not None and not return_exceptions:
                    raise outcome.error
                values.append(outcome.value if outcome.error is None else outcome.error)
        return values if layout.chunksize else values[0]

    def logs(
        self, follow: bool = False, *, step: str | None = None, index: int | None = None, tail: int | None = None
    ) -> None:
        """Writes the job's output to `sys.stdout` and `sys.stderr`.

        Args:
            follow: Goes on until the job has ended.
            step: Only this step's output.
            index: Only this index or rank. By default all are shown, each line with its task's name.
            tail: Starts this many lines before the end.
        """
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

        def handle(event: Json) -> None:
            if "note" in event:
                _progress.note(event["note"])
            for name, decoder in decoders.items():
                if name in event:
                    stream = getattr(sys, name)
                    _progress.erase()
                    stream.write(decoder.decode(base64.b64decode(event[name])))
                    stream.flush()

        if follow:
            # Until something runs, the progress says what the job waits for.
            tracker = self._track()
            tracker.wait(None, lambda: tracker.is_running or tracker.has_started)
        request = {"job": self._job, "step": step, "index": index, "tail": tail, "follow": follow, "asText": False}
        with _progress.interruptible():
            self._cluster.call({"logs": request}, handle)

    def copy(
        self,
        path: str,
        dest: str | os.PathLike[str] = ".",
        *,
        step: str | None = None,
        index: int | None = None,
        all: bool = False,
        force: bool = False,
    ) -> None:
        """Copies a file or a folder of the job to this machine, as `gpujob cp` does.

        Args:
            path: A path or a pattern, from the top of the uploaded folder or the workspace.
            dest: A folder to copy it into, or the name to give it.
            step: The step whose files are meant. The default is the workspace, or else the last step.
            index: The index or the rank whose files are meant.
            all: Copies from every index or rank, each into a folder that is named by its number.
            force: Also replaces files here that differ, and are no unchanged copies.
        """
        request = {
            "job": self._job,
            "path": os.fspath(path),
            "destination": os.path.join(os.getcwd(), os.path.expanduser(dest)),
            "step": step,
            "index": index,
            "all": all,
            "force": force,
        }
        with _progress.interruptible():
            self._cluster.call({"copy": request})

    def cancel(self) -> bool:
        """Has the job's tasks stopped, with their grace period, and returns without waiting for that.

        Returns:
            False if the job had ended or was deleted. A task can still succeed before it is stopped.
        """
        is_cancelled = bool(self._cluster.call({"cancel": {"job": self._job, "unlessStarted": False}}))
        if self._tracker:
            self._tracker.is_cancelled |= is_cancelled
        return is_cancelled


def run(
    command: Sequence[str | os.PathLike[str]],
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
    name: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
) -> Job:
    """Starts one command at the top of the project's folder, in the project's environment, and returns at once.

    The files that the command makes are kept for `Job.copy`.

    Args:
        command: The program and its arguments.
        name: The job's name, which must be free. The default is `run-` and a random ending.

    The other arguments are those of `Executor`.
    """
    if isinstance(command, (str, bytes)):
        raise TypeError('the command is a list, such as ["python", "train.py"] or ["sh", "-c", "a | b"]')
    settings = Settings(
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
    cluster = Cluster(namespace, context)
    words = [str(word) for word in command]
    fields = {**settings.fields({}), "name": "main", "command": words}
    job = Job(cluster, settings.create(cluster, name or new_name("run"), {"steps": [fields]}, words, None))
    job._track()
    return job


def apply(
    manifest: Mapping[str, Any] | str | os.PathLike[str],
    *,
    name: str | None = None,
    parameters: Mapping[str, object] | None = None,
    folder: str | os.PathLike[str] | None = None,
    replace: bool = False,
    from_step: str | None = None,
    namespace: str | None = None,
    context: str | None = None,
) -> Job:
    """Applies a manifest with one GpuJob, as `gpujob run -f` does, and returns at once.

    Args:
        manifest: The GpuJob as a mapping, or the path of a file or a folder, which may have other objects too.
        name: Another name for the job.
        parameters: Other values for some of `spec.parameters`.
        folder: A folder to upload. By default there is none.
        replace: Allows the change to stop the running tasks of a job that exists.
        from_step: Runs this step of a job that exists again, and all that follow from it.
        namespace: The default is that of the manifest, or else of the kubeconfig's context.
        context: The kubeconfig's context.
    """
    cluster = Cluster(namespace, context)
    with tempfile.TemporaryDirectory(prefix="gpujob-") as temporary:
        if isinstance(manifest, Mapping):
            file = Path(temporary, "manifest")
            file.write_text(json.dumps(dict(manifest), indent=1, ensure_ascii=False), encoding="utf-8")
        else:
            file = Path(manifest).expanduser().absolute()
        request = {
            "file": str(file),
            "name": name,
            "requiredNamespace": namespace,
            "parameters": {key: str(value) for key, value in (parameters or {}).items()},
            "folder": None if folder is None else str(Path(folder).expanduser().absolute()),
            "replace": replace,
            "from": from_step,
        }
        try:
            jobs = submit(cluster, {"apply": request}, name or "the manifest", tells_all=True)
        except GpuJobError as error:
            raise GpuJobError(str(error).replace(temporary + os.sep, "")) from None
    if len(jobs) != 1:
        names = ", ".join(job["name"] for job in jobs) or "none"
        raise GpuJobError(f"all was applied, but apply returns one GpuJob, and these are: {names}; use gpujob.get")
    job = Job(cluster, jobs[0])
    job._track()
    return job


def get(name: str, *, namespace: str | None = None, context: str | None = None) -> Job:
    """Finds a job by its name, even a deleted one of which the store still has something.

    Raises:
        GpuJobError: There is no such job.
    """
    cluster = Cluster(namespace, context)
    return Job(cluster, cluster.call({"find": {"name": name}}))
