"""Runs Python functions and commands on the GPUs of a gpujob cluster.

    with gpujob.Executor(gpu=1, memory="32Gi", timeout="4h") as pool:
        scores = list(pool.map(train, rates))

    job = gpujob.run(["python", "train.py"], gpu=1)
    job.logs(follow=True)
    job.wait()
    job.copy("model.pt", ".")

The cluster is found as kubectl finds it. Jobs go on when this process ends, and `get` finds them again.
"""

from ._errors import GpuJobError, JobFailed, RemoteError, RemoteTraceback
from ._executor import Executor, Future, MapResults
from ._job import Job, Status, apply, get, run

__all__ = [
    "Executor",
    "Future",
    "GpuJobError",
    "Job",
    "JobFailed",
    "MapResults",
    "RemoteError",
    "RemoteTraceback",
    "Status",
    "apply",
    "get",
    "run",
]
