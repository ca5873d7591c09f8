"""Tells the user what the jobs are doing: in a notebook's cell, on a terminal's last line, or now and then in a pipe."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

REDRAW_SECONDS = 0.5
# A pipe is told why nothing runs after this long, and at most this often.
LONG_WAIT_SECONDS = 30
# Many jobs meet the same outage or warning, so a note is not repeated for this long.
REPEAT_SECONDS = 60
MAX_NAMES = 20


class Shown(Protocol):
    """A job, as far as this module needs to know it."""

    name: str
    # Set if the user has named the namespace, and so has to name it again.
    named_namespace: str | None
    message: str | None
    since: float
    is_running: bool
    has_ended: bool
    is_cancelled: bool

    def is_awaited(self) -> bool: ...


def summary(jobs: Sequence[Shown], now: float) -> str:
    unfinished = [job for job in jobs if not job.has_ended]
    # A job that waits has more to explain than one that runs.
    job = next((job for job in unfinished if not job.is_running), (unfinished or jobs)[-1])
    message = job.message or "submitted"
    if job.message is None and now - job.since > LONG_WAIT_SECONDS / 3:
        message = "no controller has seen the job yet; if that lasts, ask `gpujob doctor`"
    if len(jobs) == 1:
        return f"{job.name}: {message}"
    tally = f"{len(jobs) - len(unfinished)} of {len(jobs)} jobs have ended"
    if not unfinished:
        return tally
    return f"{tally}, {sum(job.is_running for job in unfinished)} running; {job.name}: {message}"


def advice(jobs: Sequence[Shown]) -> str:
    """Says that these jobs go on, and how to get or cancel them."""
    job = jobs[0]
    argument = f", namespace={job.named_namespace!r}" if job.named_namespace else ""
    flag = f" -n {job.named_namespace}" if job.named_namespace else ""
    names = " ".join(job.name for job in jobs[:MAX_NAMES])
    more = f", and {len(jobs) - MAX_NAMES} more that `gpujob status{flag}` lists" if len(jobs) > MAX_NAMES else ""
    return (
        f"still on the cluster: {names}{more}\n"
        f"  to go on waiting: gpujob.get({job.name!r}{argument}).wait(), or .result() for a function's result\n"
        f"  to cancel: gpujob cancel{flag} {names}"
    )


def _notebook() -> Any:
    """The shell of a Jupyter kernel, or None."""
    shell = sys.modules["IPython"].get_ipython() if hasattr(sys.modules.get("IPython"), "get_ipython") else None
    return shell if hasattr(shell, "kernel") else None


def _write(text: str) -> None:
    # stderr may be closed or missing.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _terminal_width() -> int | None:
    try:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError, AttributeError):
        pass
    return None


class _Cell:
    """A line in the output of one cell, which can be rewritten even after the cell has ended."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.jobs: dict[int, Shown] = {}
        self._text = ""
        self._handle = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, text: str) -> None:
        if text != self._text:
            self._text = text
            self._handle.update({"text/plain": text}, raw=True)


class _Display:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # By `id`. Jobs that have ended stay for the tally, until all have ended.
        self.jobs: dict[int, Shown] = {}
        self.cells: list[_Cell] = []
        self.waiting_threads = 0
        self.transfer: str | None = None
        self.told_of: set[str] = set()
        self.note_times: dict[str, float] = {}
        self._has_line = False
        self._quiet_since = time.monotonic()
        self._last_line_in_pipe = ""
        self._is_ticking = False
        self._hears_of_cells = False
        self.is_closed = False

    def begin(self) -> _Cell | None:
        """Starts to draw. In a notebook, returns the line of the running cell."""
        if not self._is_ticking:
            self._is_ticking = True
            self._quiet_since = time.monotonic()
            threading.Thread(target=self._tick, name="gpujob-progress", daemon=True).start()
        shell = _notebook()
        if shell is None:
            return None
        if not self._hears_of_cells:
            self._hears_of_cells = True
            shell.events.register("post_run_cell", _after_cell)
        is_new_cell = not self.cells or self.cells[-1].number != shell.execution_count
        # Only the main thread's output is sure to go to the running cell.
        if is_new_cell and threading.current_thread() is threading.main_thread():
            self.cells.append(_Cell(shell.execution_count))
        return self.cells[-1] if self.cells else None

    def _tick(self) -> None:
        while True:
            time.sleep(REDRAW_SECONDS)
            with self.lock:
                if self.is_closed:
                    return
                is_idle = all(job.has_ended for job in self.jobs.values()) and self.transfer is None
                self.draw()
                if is_idle:
                    self.jobs.clear()
                    del self.cells[:-1]
                    self._is_ticking = False
                    return

    def draw(self) -> None:
        now = time.monotonic()
        for cell in self.cells:
            transfer = self.transfer if cell is self.cells[-1] else None
            cell.show(transfer or (summary(list(cell.jobs.values()), now) if cell.jobs else ""))
        if _notebook():
            return
        jobs = list(self.jobs.values())
        unfinished = [job for job in jobs if not job.has_ended]
        line = self.transfer or (summary(jobs, now) if unfinished else "")
        width = _terminal_width()
        if width is None:
            if not line or (self.transfer is None and any(job.is_running for job in unfinished)):
                self._quiet_since = now
            elif now - self._quiet_since >= LONG_WAIT_SECONDS and line != self._last_line_in_pipe:
                self._quiet_since, self._last_line_in_pipe = now, line
                _write(f"gpujob: {line}\n")
        # The line is drawn only while the user waits, or it would write over a prompt or the program's own output.
        elif line and (self.transfer or self.waiting_threads or any(job.is_awaited() for job in unfinished)):
            self._has_line = True
            _write(f"\r{line[: width - 1]}\x1b[K\r")
        else:
            self.erase()

    def erase(self) -> None:
        if self._has_line:
            self._has_line = False
            _write("\r\x1b[K")


_display = _Display()


def add(job: Shown) -> None:
    with _display.lock:
        _display.jobs[id(job)] = job
        cell = _display.begin()
        if cell:
            cell.jobs[id(job)] = job


@contextlib.contextmanager
def waiting_for(*jobs: Shown) -> Iterator[None]:
    """Shows the jobs' progress meanwhile, and after Ctrl-C says what goes on."""
    unfinished = [job for job in jobs if not job.has_ended]
    for job in unfinished:
        add(job)
    with _display.lock:
        _display.waiting_threads += 1
    try:
        with interruptible():
            yield
    finally:
        with _display.lock:
            _display.waiting_threads -= 1
            _display.erase()
            if _display.cells and unfinished:
                _display.draw()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        tell_what_goes_on(interrupt)
        raise


def tell_what_goes_on(cause: BaseException | None) -> None:
    """Tells of each job once for each `cause`. Without a cause, tells only of jobs that were not told of last time."""
    with _display.lock:
        if getattr(cause, "_gpujob_has_told", False):
            return
        jobs = {job.name: job for job in _display.jobs.values() if not (job.has_ended or job.is_cancelled)}
        if cause is not None:
            cause.__dict__["_gpujob_has_told"] = True
        elif jobs.keys() <= _display.told_of:
            return
        _display.told_of = set(jobs)
        _display.erase()
        for namespace in dict.fromkeys(job.named_namespace for job in jobs.values()):
            _write(f"gpujob: {advice([job for job in jobs.values() if job.named_namespace == namespace])}\n")


def _after_cell(result: Any) -> None:
    """Notices an interrupt outside this package, such as in `concurrent.futures.wait`."""
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
        tell_what_goes_on(result.error_in_exec)


def show_transfer(text: str | None) -> None:
    with _display.lock:
        _display.transfer = text
        _display.begin()
        if text is None:
            _display.erase()


def erase() -> None:
    with _display.lock:
        _display.erase()


def note(text: str) -> None:
    with _display.lock:
        now = time.monotonic()
        _display.note_times = {told: at for told, at in _display.note_times.items() if now - at < REPEAT_SECONDS}
        if text not in _display.note_times and not _display.is_closed:
            _display.note_times[text] = now
            _display.erase()
            _write(f"gpujob: {text}\n")


@atexit.register
def _close() -> None:
    with _display.lock:
        tell_what_goes_on(None)
        _display.erase()
        _display.is_closed = True


def _forget_parent() -> None:
    global _display
    _display = _Display()


os.register_at_fork(after_in_child=_forget_parent)
