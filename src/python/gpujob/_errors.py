"""The package's exceptions."""

from __future__ import annotations


class GpuJobError(Exception):
    """A request could not be carried out."""

    __module__ = "gpujob"


class JobFailed(GpuJobError):
    """A job, or one index of it, has failed or was deleted.

    Attributes:
        job: The job's name.
        reason: One word, such as `OutOfMemory`, `Timeout` or `Cancelled`.
        message: The same as a sentence.
        log_tail: The end of the log. It is empty if nothing was written.
    """

    __module__ = "gpujob"

    def __init__(self, job: str, reason: str, message: str, log_tail: str) -> None:
        super().__init__(job, reason, message, log_tail)
        self.job = job
        self.reason = reason
        self.message = message
        self.log_tail = log_tail

    def __str__(self) -> str:
        text = f"{self.job}: {self.reason}: {self.message}"
        if self.log_tail:
            text += "\nThe log ends with:\n" + "\n".join(f"  {line}" for line in self.log_tail.splitlines())
        return text


class RemoteError(Exception):
    """Stands for a call's exception whose class cannot be loaded here, or that would end this process.

    Where it can, the stand-in has the name of that class, and also derives from its nearest built-in base.
    """

    __module__ = "gpujob"


class RemoteTraceback(Exception):
    """The `__cause__` of a call's exception. Its text is the traceback from the agent."""

    __module__ = "gpujob"
