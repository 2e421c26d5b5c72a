"""The parent process that kills a worker on request, and cleans up after it.

It is a separate process, so it works even if the harness was killed, or if the model never
releases the GIL.
"""

import os
import select
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from wormbench.runner.isolation.config import load_config

if TYPE_CHECKING:
    from wormbench.runner.isolation.confinement import Confinement

SCRATCH_VARIABLE = "WORMBENCH_SCRATCH"
STATUS_VARIABLE = "WORMBENCH_STATUS"  # a descriptor for the exit status, if the host cannot wait
PR_SET_CHILD_SUBREAPER = 36
POLL_MILLISECONDS = 1000  # on macOS, one long poll can miss a hang-up that follows data


def start_supervisor() -> None:
    """Fork, and return only in the child. The parent exits with the child's status."""
    scratch = os.environ.pop(SCRATCH_VARIABLE, None)
    # Opened before any mount, under which the directory could not be removed.
    scratch_parent = (
        os.open(Path(scratch).parent, os.O_RDONLY) if scratch and os.name != "nt" else None
    )
    confinement = _create_confinement()
    if sys.platform == "win32":
        if confinement:
            confinement.start_in_worker()
        return
    if sys.platform == "linux":  # adopt the model's descendants, even those in a new session
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    status_descriptor = int(os.environ.pop(STATUS_VARIABLE, 0))
    _send_status(status_descriptor, 0)
    child_pid = os.fork()
    if not child_pid:
        if status_descriptor:
            os.close(status_descriptor)
        if scratch:
            os.setpgid(0, 0)
        if scratch_parent is not None:
            os.close(scratch_parent)
        if confinement:
            confinement.start_in_worker()
        return

    _kill_on_request(child_pid)
    if confinement:
        confinement.start_in_supervisor(child_pid)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    if scratch:  # a container has none, and its processes exit with it
        _kill_descendants(child_pid)
        shutil.rmtree(Path(scratch).name, ignore_errors=True, dir_fd=scratch_parent)
    if confinement:
        confinement.close()
    status = 128 - exit_code if exit_code < 0 else exit_code
    _send_status(status_descriptor, status)
    os._exit(status)


def _create_confinement() -> "Confinement | None":
    if not (config := load_config()):
        return None
    from wormbench.runner.isolation.confinement import Confinement

    return Confinement(config)


def _kill_on_request(child_pid: int) -> None:
    """Arrange to kill the child on SIGTERM, or when the host closes standard input."""

    def kill_child(*_: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(child_pid, signal.SIGKILL)

    def kill_after_hangup() -> None:
        poller = select.poll()
        poller.register(0, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        while not poller.poll(POLL_MILLISECONDS):
            pass
        kill_child()

    signal.signal(signal.SIGTERM, kill_child)
    threading.Thread(target=kill_after_hangup, daemon=True).start()


def _send_status(descriptor: int, status: int) -> None:
    if descriptor:
        with suppress(OSError):  # the host has exited
            os.write(descriptor, bytes([status]))


def _kill_descendants(process_group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process_group, signal.SIGKILL)
    with suppress(ChildProcessError):  # no child remains
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                import psutil

                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                os.wait()


if __name__ == "__main__":  # supervise any command
    start_supervisor()
    os.execvp(sys.argv[1], sys.argv[1:])
