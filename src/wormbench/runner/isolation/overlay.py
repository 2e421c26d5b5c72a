"""Give a process copy-on-write views of directories, with Linux's overlay filesystem."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from wormbench.runner.isolation.paths import get_layer_path, is_within

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
MNT_DETACH = 2
# Where this is 1, a user namespace can be entered, but neither configured nor left.
APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def mount_overlays(
    directories: Sequence[Path], shared_directories: Sequence[Path], layer: Path, work: Path
) -> list[Path]:
    """Redirect this process's writes under `directories` into `layer`.

    The process must have one thread. `shared_directories` keep their real content, and `work` is
    an empty directory on the filesystem of `layer`.

    Returns:
        The directories that were mounted: none if the system cannot cover the current directory.
    """
    if sys.platform != "linux":
        return []
    current_directory = Path.cwd()
    roots = _select_roots(directories, current_directory)
    if not is_within(current_directory, roots):
        return []
    mounted: list[Path] = []
    try:
        options = _enter_mount_namespace()
        with ExitStack() as descriptors:

            def open_path(path: Path) -> str:
                """Return a name that stays valid under a mount, and has no comma to escape."""
                path.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_PATH)
                descriptors.callback(os.close, descriptor)
                return f"/proc/self/fd/{descriptor}"

            sources = {
                directory: open_path(directory)
                for directory in sorted(shared_directories)
                if is_within(directory, roots) and directory.is_dir()
            }
            layers = [
                (root, open_path(get_layer_path(layer, root)), open_path(work / str(index)))
                for index, root in enumerate(roots)
            ]
            for root, upper, work_directory in layers:
                paths = f"lowerdir={open_path(root)},upperdir={upper},workdir={work_directory}"
                _mount("overlay", root, "overlay", data=paths + options)
                mounted.append(root)
                for name in ("work", "work/incompat", "work/incompat/volatile"):
                    Path(work_directory, name).chmod(0o700)  # mode 0 would block their removal
            for directory, source in sources.items():
                _mount(source, directory, flags=MS_BIND | MS_REC)
    except OSError:
        while mounted:
            _call_libc("umount2", bytes(mounted.pop()), MNT_DETACH)
    os.chdir(current_directory)
    return mounted


def _select_roots(directories: Sequence[Path], current_directory: Path) -> list[Path]:
    """Return the outermost of `directories` that an overlay can cover."""
    table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
    mount_points = [
        re.sub(r"\\(\d{3})", lambda match: chr(int(match[1], 8)), line.split(" ")[4])
        for line in table.splitlines()
    ]
    roots: list[Path] = []
    for directory in sorted(directories):
        # An overlay would hide the mounts below it.
        has_submount = any(is_within(Path(point).parent, [directory]) for point in mount_points)
        if (
            directory.is_dir()
            and not has_submount
            and not is_within(directory, roots)
            and _can_copy_up(directory, current_directory)
        ):
            roots.append(directory)
    return roots


def _can_copy_up(root: Path, current_directory: Path) -> bool:
    """Check the owners, since a user namespace cannot copy another user's or group's entries."""
    if not os.geteuid() or not current_directory.is_relative_to(root):
        return True
    paths = [current_directory, *current_directory.parents]
    statuses = [path.stat() for path in paths if path.is_relative_to(root)]
    return all((s.st_uid, s.st_gid) == (os.geteuid(), os.getegid()) for s in statuses)


def _enter_mount_namespace() -> str:
    """Unshare the mounts, and return the further overlay options that the namespace needs."""
    options = ",volatile"  # or unmounting would flush the whole filesystem
    try:
        _call_libc("unshare", CLONE_NEWNS)
    except PermissionError:
        with suppress(FileNotFoundError):
            if APPARMOR_RESTRICTION.read_text().strip() == "1":
                raise
        user_id = os.geteuid()
        group_id = os.getegid()
        _call_libc("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
        options += ",userxattr"
    _mount("none", Path("/"), flags=MS_REC | MS_SLAVE)  # no mount may propagate to the host
    return options


def _mount(source: str, target: Path, filesystem: str = "", flags: int = 0, data: str = "") -> None:
    arguments = (source.encode(), bytes(target), filesystem.encode())
    _call_libc("mount", *arguments, ctypes.c_ulong(flags), data.encode())


def _call_libc(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")
