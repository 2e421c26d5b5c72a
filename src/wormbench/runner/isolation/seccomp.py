"""Have the Linux kernel ask a parent process before a worker opens, renames or links a file.

The filter is inherited by every thread and subprocess, and applies to native code too.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

# Takes an absolute path and the flags of `open`, and returns whether the access is allowed.
AccessCheck = Callable[[str, int], bool]


class Architecture(NamedTuple):
    audit_id: int
    seccomp_number: int
    intercepted: dict[int, str]  # system calls by number


ARCHITECTURES = {
    "x86_64": Architecture(
        0xC000003E,
        317,
        {2: "open", 85: "creat", 257: "openat", 437: "openat2", 82: "rename", 86: "rename"}
        | dict.fromkeys((264, 265, 316), "renameat"),  # a link is checked like a rename
    ),
    "aarch64": Architecture(
        0xC00000B7, 277, {56: "openat", 437: "openat2"} | dict.fromkeys((37, 38, 276), "renameat")
    ),
}
MIN_KERNEL = (5, 5)  # the first that can resume an intercepted call
IO_URING_SETUP = 425  # its requests bypass the filter, so it is reported as unavailable
AT_FDCWD = -100
PATH_MAX = 4096
REPLACE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC

PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER = 1
FLAG_SPEC_ALLOW = 4  # without it, older kernels slow all of the process's arithmetic
FLAG_NEW_LISTENER = 8
FLAG_WAIT_KILLABLE = 32  # since Linux 5.19: a signal does not interrupt the intercepted call
BPF_LOAD = 0x20
BPF_JUMP_IF_EQUAL = 0x15
BPF_RETURN = 0x06
RETURN_ALLOW = 0x7FFF0000
RETURN_NOTIFY = 0x7FC00000
RETURN_ERRNO = 0x00050000
IOCTL_RECEIVE = 0xC0502100
IOCTL_SEND = 0xC0182101
IOCTL_SET_FLAGS = 0x40082104
FLAG_SYNC_WAKE_UP = 1  # since Linux 6.6: switch to the listener on the same CPU
FLAG_CONTINUE = 1
INSTRUCTION = struct.Struct("HBBI")
NOTIFICATION = struct.Struct("QIIiIQ6Q")
RESPONSE = struct.Struct("QqiI")


def install_filter(channel: socket.socket) -> bool:
    """Install the filter in the child, and send its listener to the parent if that succeeds."""
    with channel:
        if not channel.recv(1):
            return False
        architecture = ARCHITECTURES[platform.machine()]
        code = b"".join(INSTRUCTION.pack(*row) for row in _build_filter(architecture))
        buffer = ctypes.create_string_buffer(code)
        program = struct.pack("HP", len(code) // INSTRUCTION.size, ctypes.addressof(buffer))
        libc = ctypes.CDLL(None)
        libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        for optional_flag in (FLAG_WAIT_KILLABLE, 0):
            flags = FLAG_NEW_LISTENER | FLAG_SPEC_ALLOW | optional_flag
            listener = libc.syscall(architecture.seccomp_number, SET_MODE_FILTER, flags, program)
            if listener >= 0:
                socket.send_fds(channel, [b"1"], [listener])
                os.close(listener)
                return True
        return False


def start_listener(channel: socket.socket, child_id: int, check_access: AccessCheck) -> None:
    """Start a thread in the parent that handles the calls of the child and its descendants."""
    with channel, suppress(OSError):  # the child's memory is unreadable, or the child has exited
        version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        if version < MIN_KERNEL or platform.machine() not in ARCHITECTURES:
            return
        os.close(os.open(f"/proc/{child_id}/mem", os.O_RDONLY))
        channel.send(b"1")
        for listener in socket.recv_fds(channel, 1, 1)[1]:
            threading.Thread(target=_listen, args=(listener, check_access), daemon=True).start()


def _build_filter(architecture: Architecture) -> Iterator[tuple[int, int, int, int]]:
    actions = dict.fromkeys(architecture.intercepted, RETURN_NOTIFY)
    actions[IO_URING_SETUP] = RETURN_ERRNO | errno.ENOSYS
    yield BPF_LOAD, 0, 0, 4  # the architecture
    yield BPF_JUMP_IF_EQUAL, 1, 0, architecture.audit_id
    yield BPF_RETURN, 0, 0, RETURN_ERRNO | errno.ENOSYS
    yield BPF_LOAD, 0, 0, 0  # the system call's number
    for number, action in actions.items():
        yield BPF_JUMP_IF_EQUAL, 0, 1, number
        yield BPF_RETURN, 0, 0, action
    yield BPF_RETURN, 0, 0, RETURN_ALLOW


def _listen(listener: int, check_access: AccessCheck) -> None:
    names = ARCHITECTURES[platform.machine()].intercepted
    with suppress(OSError):
        fcntl.ioctl(listener, IOCTL_SET_FLAGS, FLAG_SYNC_WAKE_UP)
    while True:
        with suppress(OSError):  # the caller was interrupted or killed
            notification = bytearray(NOTIFICATION.size)
            fcntl.ioctl(listener, IOCTL_RECEIVE, notification)
            call_id, thread_id, _, number, _, _, *arguments = NOTIFICATION.unpack(notification)
            try:
                accesses = _decode_accesses(names[number], thread_id, arguments)
                error = 0 if all(check_access(*access) for access in accesses) else errno.EACCES
            except (OSError, ValueError, OverflowError):  # an invalid pointer or descriptor
                error = errno.EFAULT
            flags = 0 if error else FLAG_CONTINUE
            fcntl.ioctl(listener, IOCTL_SEND, RESPONSE.pack(call_id, 0, -error, flags))


def _decode_accesses(name: str, thread_id: int, arguments: list[int]) -> list[tuple[str, int]]:
    """Return the paths of a system call, each with the `open` flags that match its effect."""
    memory = os.open(f"/proc/{thread_id}/mem", os.O_RDONLY)

    def read_path(directory_descriptor: int, address: int) -> str:
        path = os.fsdecode(os.pread(memory, PATH_MAX, address).partition(b"\0")[0])
        if path.startswith("/"):
            return re.sub("^/(proc/self|dev(?=/fd/))", f"/proc/{thread_id}", path)
        descriptor = ctypes.c_int(directory_descriptor).value
        link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
        return f"{os.readlink(f'/proc/{thread_id}/{link}')}/{path}"  # noqa: PTH115

    try:
        match name, arguments:
            case "open", [path, flags, *_]:
                return [(read_path(AT_FDCWD, path), flags)]
            case "creat", [path, *_]:
                return [(read_path(AT_FDCWD, path), REPLACE_FLAGS)]
            case "openat", [directory, path, flags, *_]:
                return [(read_path(directory, path), flags)]
            case "openat2", [directory, path, options, *_]:
                (flags,) = struct.unpack("Q", os.pread(memory, 8, options))
                return [(read_path(directory, path), flags)]
            case "rename", [source, target, *_]:
                paths = read_path(AT_FDCWD, source), read_path(AT_FDCWD, target)
            case _:
                paths = read_path(*arguments[:2]), read_path(*arguments[2:4])
        return [(paths[0], os.O_RDONLY), (paths[1], REPLACE_FLAGS)]
    finally:
        os.close(memory)
