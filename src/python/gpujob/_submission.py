"""Turns keyword arguments into a job of one step. Types are checked here, and values by the program."""

from __future__ import annotations

import datetime
import os
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Literal, Union

from . import _progress, _project
from ._errors import GpuJobError
from ._program import Cluster, Json
from ._runner import IN_CALL_VARIABLE

Timeout = Union[str, float, datetime.timedelta]
Python = Union[Mapping[str, Any], Sequence[str]]
Folder = Union[str, "os.PathLike[str]", Literal[False]]


def choose_folder(folder: Folder | None) -> Path | None:
    if folder is None:
        return _project.find_folder()
    return None if folder is False else Path(folder).expanduser().resolve()


def new_name(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class Settings:
    """As `Executor` documents them."""

    gpu: int | None
    cpu: float | str | None
    memory: str | None
    disk: str | None
    timeout: Timeout | None
    image: str | None
    env: Mapping[str, object] | None
    retries: int | Mapping[str, Any] | None
    python: Python | None
    folder: Path | None
    step: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        if isinstance(self.python, str) or not isinstance(self.python or [], Iterable):
            raise TypeError('python takes a list of packages, or a mapping such as {"requirements": "gpu.txt"}')
        if not isinstance(self.retries or 0, (int, Mapping)):
            raise TypeError(f"retries takes a whole number or a mapping, not {self.retries!r}")
        if not isinstance(self.env or {}, Mapping):
            raise TypeError('env takes a mapping, such as {"SEED": 1}')
        for name, value in (self.env or {}).items():
            if value is None:
                raise TypeError(f"env[{name!r}] is None; give it a value or leave it out")

    def fields(self, default_env: Mapping[str, str]) -> Json:
        step = dict(self.step or {})
        resources = {"gpu": self.gpu, "cpu": self.cpu, "memory": self.memory, "disk": self.disk}
        step["resources"] = {**step.get("resources", {}), **_without_none(resources)}
        listed = list(step.get("env", []))
        defaults = {name: value for name, value in default_env.items() if all(it.get("name") != name for it in listed)}
        env = {**defaults, **(self.env or {})}
        step["env"] = listed + [{"name": name, "value": str(value)} for name, value in env.items()]
        retries = {"limit": self.retries} if isinstance(self.retries, int) else self.retries
        python = dict(self.python) if isinstance(self.python, Mapping) else {"packages": list(self.python or [])}
        given = {
            "image": self.image,
            "retries": dict(retries) if retries else None,
            "python": python if self.python else None,
        }
        return {**step, **_without_none(given)}

    def create(self, cluster: Cluster, name: str, spec: Json, command: list[str], calls: Path | None) -> Json:
        """Returns the new job. If `command` names a script that lists its own packages, the job gets those."""
        timeout = self.timeout.total_seconds() if isinstance(self.timeout, datetime.timedelta) else self.timeout
        request = {
            "name": name,
            "spec": spec,
            "timeout": f"{timeout:f}s" if isinstance(timeout, (int, float)) else timeout,
            "folder": str(self.folder) if self.folder else None,
            "pythonFor": command if self.python is None and "python" not in (self.step or {}) else None,
            "calls": str(calls) if calls else None,
        }
        (job,) = submit(cluster, {"create": request}, name, tells_all=False)
        return job


def submit(cluster: Cluster, request: Json, name: str, tells_all: bool) -> list[Json]:
    _refuse_during_import_on_agent()

    def handle(event: Json) -> None:
        text = event["note"]
        if tells_all or text.startswith("warning: ") or text.endswith("; still trying"):
            _progress.note(text)

    with _progress.interruptible():
        try:
            jobs: list[Json] = cluster.call(request, handle)
        except KeyboardInterrupt:
            _progress.note(f"submitting {name} was interrupted; `gpujob status` shows whether it was created")
            raise
    return jobs


def _refuse_during_import_on_agent() -> None:
    if IN_CALL_VARIABLE not in os.environ:
        return
    frame: FrameType | None = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and module != "__main__":
            raise GpuJobError(
                f"the module {module} submits a job when it is imported, and a call on the cluster has imported it; "
                'put that code under `if __name__ == "__main__":`'
            )
        frame = frame.f_back


def _without_none(values: Mapping[str, object]) -> Json:
    return {name: value for name, value in values.items() if value is not None}
