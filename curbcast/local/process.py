"""Child processes that never outlive their parent."""

import errno
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from curbcast.schemas.cache_directory import get_cache_path
from curbcast.schemas.errors import CurbcastError

LOOPBACK = "127.0.0.1"
_POLL_INTERVAL_S = 0.02

# Kills the process group `$0` when the parent's end of the pipe closes, which happens even after SIGKILL.
_WATCHDOG_SCRIPT = 'read _; kill -s KILL -- "-$0"'


class ChildProcess:
    """Runs `command` in its own process group, so that Ctrl-C reaches only the parent.

    Its working directory is that of `log_path`, to which its stdout and stderr are appended.
    """

    def __init__(self, name: str, command: Sequence[str | Path], log_path: Path, env: Mapping[str, str] | None = None):
        self.name = name
        self.log_path = log_path
        with log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                cwd=log_path.parent,
                env=env,
                start_new_session=True,
            )
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def check_running(self) -> None:
        """Raise `CurbcastError`, with the tail of the log, if the process has exited."""
        if (exit_status := self.process.poll()) is not None:
            raise CurbcastError(f"{self.name} ended with status {exit_status}:\n{self.read_log_tail()}")

    def wait_until(self, condition: Callable[[], bool], timeout_s: float = 120) -> None:
        """Block until `condition` is true. If the process exits or `timeout_s` passes first, kill it and raise."""
        deadline = time.monotonic() + timeout_s
        try:
            while not condition():
                self.check_running()
                if time.monotonic() > deadline:
                    raise CurbcastError(f"{self.name} was not ready after {timeout_s:g} s:\n{self.read_log_tail()}")
                time.sleep(_POLL_INTERVAL_S)
        except BaseException:
            self.kill()
            raise

    def read_log_tail(self, line_count: int = 15) -> str:
        return "\n".join(self.log_path.read_text(errors="replace").splitlines()[-line_count:])

    def stop(self, grace_s: float = 10) -> None:
        """Send SIGTERM, then SIGKILL after `grace_s` seconds. Blocks until the process has exited."""
        try:
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_s)
        finally:
            self.kill()

    def kill(self) -> None:
        if self._watchdog.returncode is None:
            self.process.kill()
            self._watchdog.communicate()
            self.process.wait()


def find_free_port(preferred: int = 0) -> int:
    """Return the port `preferred` if it is free on every address, and otherwise an ephemeral port."""
    if preferred and all(_can_bind(host, preferred) for host in (LOOPBACK, "0.0.0.0", "::1", "::")):
        return preferred
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _can_bind(host: str, port: int) -> bool:
    """Bind without listening. Other errors, such as those of a machine without IPv6, do not mean the port is in use."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.errno not in (errno.EADDRINUSE, errno.EACCES)
    return True


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of curbcast's cache directory, created if necessary."""
    directory = get_cache_path(name)
    directory.mkdir(parents=True, exist_ok=True)
    return directory
