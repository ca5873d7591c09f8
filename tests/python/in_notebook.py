"""Runs `sweep.py` of the working directory in a Jupyter kernel, and then interrupts a cell that waits."""

from pathlib import Path
from typing import Any

import nbclient
import nbformat.v4

WAITING = """
import concurrent.futures, os, signal, threading
stuck = gpujob.Executor(gpu=64, python={}).submit(abs, 1)
# Jupyter interrupts the kernel's whole process group.
threading.Timer(1, os.killpg, [os.getpgid(0), signal.SIGINT]).start()
concurrent.futures.wait([stuck])
"""
GOING_ON = """
def doubled(row):
    print("from the cluster")
    return 2 * row

future = gpujob.Executor().submit(doubled, weights[2])
print(stuck.cancel(), future.result().round())
future.job.logs()
"""


def shown(cell: Any) -> str:
    return "".join(it.get("text") or it.get("data", {}).get("text/plain") or it.get("ename", "") for it in cell.outputs)


def main() -> None:
    cells = [nbformat.v4.new_code_cell(code) for code in (Path("sweep.py").read_text(), WAITING, GOING_ON)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, kernel_name="python3", allow_errors=True, timeout=300).execute()
    sweep, waiting, going_on = map(shown, notebook.cells)
    print(sweep, waiting, going_on, sep="\n--\n")
    assert "[3. 1.]" in sweep
    progress = [it["data"]["text/plain"] for it in notebook.cells[0].outputs if it["output_type"] == "display_data"]
    assert len(progress) == 1 and progress[0].startswith("train-") and "succeeded" in progress[0], progress
    assert "KeyboardInterrupt" in waiting and "gpujob cancel abs-" in waiting
    assert "True [6. 2.]" in going_on and "from the cluster" in going_on


if __name__ == "__main__":
    main()
