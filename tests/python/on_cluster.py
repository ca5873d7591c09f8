"""Tests of the Python package against a cluster with a store. tests/e2e/python_package.rs runs them.

This file runs as `scripts/on_cluster.py` of a project that has `src/shapes.py` and `scripts/data.txt`. Any user can
write to the folder `$SHARED`.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import importlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpujob

SHARED = Path(os.environ["SHARED"])
sys.path.append(str(Path(__file__).resolve().parents[1] / "src"))
shapes = importlib.import_module("shapes")


class Diverged(Exception):
    pass


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hold(name: str) -> str:
    print("holding", name)
    (SHARED / f"{name}.began").touch()
    until((SHARED / f"{name}.released").exists)
    return name


def delete(job: gpujob.Job) -> None:
    subprocess.run([os.environ["KUBECTL"], "delete", "gj", job.name], check=True, capture_output=True)


def in_new_process(code: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", f"import gpujob\n{code}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


class OnCluster(unittest.TestCase):
    def test_a_map_yields_in_order_goes_on_after_failures_and_outlives_its_job(self) -> None:
        def call(number: int) -> object:
            if number == 2:
                raise Diverged("at step", number)
            if number == 4:
                print("last words", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if number == 6:
                hold("map")
            return shapes.area(number), Path("data.txt").read_text()

        with gpujob.Executor(gpu=1, timeout="1h", python={}) as pool:
            results = pool.map(call, (number for number in range(7)), chunksize=2)
            self.assertEqual([next(results), next(results)], [(0, "rows"), (1, "rows")])
            with self.assertRaises(Diverged) as raised:
                next(results)
            self.assertEqual(raised.exception.args, ("at step", 2))
            self.assertIn('raise Diverged("at step", number)', str(raised.exception.__cause__))
            self.assertEqual(next(results), (9, "rows"))
            for _ in range(2):
                with self.assertRaises(gpujob.JobFailed) as killed:
                    next(results)
                self.assertEqual((killed.exception.reason, killed.exception.log_tail), ("Signal", "last words"))
            (SHARED / "map.released").touch()
            self.assertEqual(list(results), [(36, "rows")])
        status = results.job.status
        self.assertEqual((status.phase, status.report["steps"][0]["array"]["failedIndexes"]), ("Failed", "1-2"))

        delete(results.job)

        def has_all_in_store() -> bool:
            outcomes = gpujob.get(results.job.name).result(return_exceptions=True)
            return [type(it).__name__ for it in outcomes[1:6]] == ["tuple", "Diverged", "tuple"] + ["JobFailed"] * 2

        until(has_all_in_store)

    def test_a_task_gets_only_its_own_large_arguments(self) -> None:
        def call(data: bytes) -> object:
            return data[0], os.listdir("../.gpujob-calls/indexes")

        results = gpujob.Executor(python={}).map(call, [bytes([number]) * 600_000 for number in range(2)])
        self.assertEqual(list(results), [(0, ["0-0"]), (1, ["1-1"])])

    def test_futures_wait_time_out_and_cancel_truthfully(self) -> None:
        with gpujob.Executor(1, python={}) as pool:
            running, waiting = pool.submit(hold, "first"), pool.submit(hold, "never")
            last = pool.submit(int, "no number", base=10)
            called: list[object] = []
            last.add_done_callback(called.append)
            until(lambda: running.running() and (SHARED / "first.began").exists())
            self.assertRaises(concurrent.futures.TimeoutError, running.result, 0.01)
            self.assertEqual((running.cancel(), waiting.cancel(), waiting.cancelled()), (False, True, True))
            done, _ = concurrent.futures.wait([running, waiting], return_when=concurrent.futures.FIRST_COMPLETED)
            self.assertEqual(done, {waiting})
            until(lambda: waiting.job.status.phase == "Failed")
            self.assertFalse(last.running() or last.done())
            delete(running.job)
            both: set[gpujob.Future[Any]] = {running, last}
            self.assertEqual(set(concurrent.futures.as_completed(both)), both)
        self.assertEqual(called, [last])
        self.assertRaisesRegex(ValueError, "no number", last.result)
        self.assertRaisesRegex(gpujob.JobFailed, "Deleted", running.result)
        self.assertFalse((SHARED / "never.began").exists())

    def test_a_call_that_ends_its_process_is_not_told_to_write_an_artifact(self) -> None:
        pool = gpujob.Executor(python={})
        for job in (pool.submit(os._exit, 0).job, pool.map(os._exit, [0]).job):
            with self.assertRaisesRegex(gpujob.JobFailed, "ended its process without returning") as raised:
                job.result()
            self.assertNotIn("artifacts.outcome", str(raised.exception))

    def test_a_callback_can_shut_its_executor_down(self) -> None:
        has_returned = threading.Event()

        def shut_down(_: object) -> None:
            pool.shutdown()
            has_returned.set()

        pool = gpujob.Executor(python={})
        pool.submit(abs, 1).add_done_callback(shut_down)
        self.assertTrue(has_returned.wait(120))
        has_returned.clear()
        pool = gpujob.Executor(gpu=64, python={})
        waiting = pool.submit(abs, 1)
        waiting.add_done_callback(shut_down)
        self.assertTrue(waiting.cancel() and has_returned.is_set())

    def test_ctrl_c_cancels_nothing_and_another_process_gets_the_result(self) -> None:
        caller = in_new_process(
            "import os, time\n"
            "def f(path):\n"
            "    while not os.path.exists(path): time.sleep(0.05)\n"
            "    return b'x' * 5_000_000\n"
            "with gpujob.Executor(python={}) as pool:\n"
            f"    future = pool.submit(f, '{SHARED}/interrupted')\n"
            "    print(future.job.name, flush=True)\n"
            "    future.result()"
        )
        assert caller.stdout
        name = caller.stdout.readline().strip()
        os.killpg(caller.pid, signal.SIGINT)
        stderr = caller.communicate()[1]
        self.assertTrue(stderr.startswith(f"gpujob: still on the cluster: {name}\n"), stderr)
        self.assertEqual(stderr.count(f"gpujob cancel {name}"), 1, stderr)
        (SHARED / "interrupted").touch()
        self.assertEqual(gpujob.get(name).result(), b"x" * 5_000_000)

    def test_a_command_shows_its_output_and_gives_its_files(self) -> None:
        script = "cat scripts/data.txt >model.txt; echo é $WORD; echo oops >&2"
        job = gpujob.run(["sh", "-c", script], env={"WORD": 3}, python={})
        with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
            job.logs(follow=True)
        self.assertEqual((stdout.getvalue(), stderr.getvalue()), ("é 3\n", "oops\n"))
        self.assertEqual(job.wait().phase, "Succeeded")
        job.copy("model.txt", SHARED)
        self.assertEqual((SHARED / "model.txt").read_text(), "rows")
        self.assertFalse(job.cancel())
        self.assertRaisesRegex(gpujob.GpuJobError, "not made by gpujob.Executor", job.result)

    def test_a_manifests_failure_has_the_reason_and_the_log(self) -> None:
        steps = [{"name": "a", "script": "echo broken >&2; exit 3"}]
        manifest = {"apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "spec": {"steps": steps}}
        with self.assertRaises(gpujob.JobFailed) as raised:
            gpujob.apply(manifest, name="broken").wait()
        self.assertEqual((raised.exception.reason, raised.exception.log_tail), ("ExitCode", "broken"))

    def test_a_job_that_waits_says_why_and_can_be_cancelled(self) -> None:
        pool = gpujob.Executor(gpu=64, folder=False)
        results = pool.map(abs, [1, 2], timeout=0)
        self.assertRaises(concurrent.futures.TimeoutError, next, results)
        until(lambda: results.job.status.phase)
        self.assertRaisesRegex(concurrent.futures.TimeoutError, "64", results.job.wait, 0.2)
        pool.shutdown(cancel_futures=True)
        self.assertRaisesRegex(gpujob.JobFailed, "Cancelled", results.job.result)

    def test_the_program_refuses_bad_values(self) -> None:
        with self.assertRaisesRegex(gpujob.GpuJobError, "resources.memory"):
            gpujob.Executor(memory="32GB!").submit(abs, 1)
        self.assertRaisesRegex(gpujob.GpuJobError, "no length of time", gpujob.run, ["true"], timeout="soon")
        self.assertRaisesRegex(gpujob.GpuJobError, "there is no GpuJob nobody", gpujob.get, "nobody")


if __name__ == "__main__":
    unittest.main()
