"""Starts one of a worker's child processes."""

import os
import subprocess
import sys


def start_module_process(module: str, *, stdin: int, stdout: int, stderr: int | None = None) -> subprocess.Popen[bytes]:
    """Run `module` with this process's import path. `stdin`, `stdout` and `stderr` are as for `subprocess.Popen`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        # Ctrl-C must reach only the worker.
        process_group=0,
    )
