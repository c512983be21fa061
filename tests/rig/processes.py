"""Child processes that are bounded in time and leave nothing running."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable

from . import RigError

_live: set["Process"] = set()
_lock = threading.Lock()


class Process:
    """A command in a process group of its own, which is killed when the `with` block ends."""

    def __init__(self, command: list[str], env: dict[str, str]) -> None:
        # A file, not a pipe: a descendant that outlives the command must not hold up the reader.
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True
            )
        except OSError as error:
            raise RigError(f"cannot run {command[0]}: {error.strerror}") from None
        with _lock:
            _live.add(self)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _live.discard(self)
        self.signal(signal.SIGKILL)
        self._child.wait()
        self._log.close()

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)

    def wait(self, timeout_s: float) -> int | None:
        """The exit status, or None if the command is still running after `timeout_s`."""
        try:
            return self._child.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None

    def output(self) -> str:
        """Standard output and standard error so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


def kill_all() -> None:
    """Kills every process that this module has started and that is still running."""
    with _lock:
        for process in _live:
            process.signal(signal.SIGKILL)


def eventually(condition: Callable[[], object], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
