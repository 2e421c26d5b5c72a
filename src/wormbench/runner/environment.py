"""Inspect the CPUs, GPUs and libraries of this process, and limit those of a worker."""

import math
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wormbench.errors import WormbenchError
from wormbench.io.files import compute_digest, compute_file_digest

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# The CPUs that Slurm, PBS, Grid Engine and LSF allocate to a job. Not every cluster enforces it.
SCHEDULER_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NCPUS",
    "NSLOTS",
    "LSB_DJOB_NUMPROC",
)
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"

PACKAGE_DIRECTORY = Path(__file__).parents[1]
STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
PROJECT_PACKAGES = ("wormbench", "wormbench_baselines")
DISTRIBUTION_BY_MODULE = {"sklearn": "scikit_learn", "yaml": "pyyaml", "PIL": "pillow"}


# CPUs


def count_cpus() -> int:
    """Return the number of CPUs that affinity, cgroup quotas and the batch scheduler allow.

    `joblib.cpu_count` reads only the root cgroup, and no scheduler variable.
    """
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([available or 1, *_read_cgroup_quotas(), *_read_limits(SCHEDULER_VARIABLES)])


def build_thread_variables(thread_count: int | None) -> dict[str, str]:
    """Return a worker's thread limits. A user's limit for one library applies to all of them."""
    limit = min([thread_count or count_cpus(), *_read_limits(THREAD_VARIABLES)])
    return dict.fromkeys(THREAD_VARIABLES, str(limit))


def _read_limits(variable_names: Iterable[str]) -> Iterator[int]:
    for name in variable_names:
        count = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP takes a list
        if count.isdecimal() and int(count):
            yield int(count)


def _read_cgroup_quotas() -> Iterator[int]:
    """Yield the CPU quota of each cgroup of this process, and of each of their ancestors."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        file_names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        leaf_group = Path(path.lstrip("/"))
        for group in (leaf_group, *leaf_group.parents):
            directory = CGROUP_ROOT / controllers / group
            with suppress(OSError, ValueError):  # there is no such file, or its quota is "max"
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


# GPUs


def list_visible_gpus() -> list[str] | None:
    """Return the indices or UUIDs in `CUDA_VISIBLE_DEVICES`, or None if it is not set."""
    if VISIBLE_GPUS_VARIABLE not in os.environ:
        return None
    # CUDA ignores an invalid entry and all that follow it.
    entries = re.split(r"(?:^|,)\s*(?:-1|NoDevFiles|none)", os.environ[VISIBLE_GPUS_VARIABLE])[0]
    return entries.replace(",", " ").split()


def resolve_gpu_uuids(devices: list[str]) -> list[str]:
    """Replace each index in `devices` by that GPU's UUID.

    An index counts the GPUs that this process may use. Under a cgroup, such as a Slurm job's,
    a Docker engine would take the same index for another GPU.
    """
    if not any(device.isdecimal() for device in devices):
        return devices
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        uuids = subprocess.check_output(command, text=True, timeout=60).split()
    except (OSError, subprocess.SubprocessError) as error:
        raise WormbenchError(
            f"nvidia-smi could not resolve the indices in {VISIBLE_GPUS_VARIABLE} ({error}). "
            "List the GPUs there by UUID instead."
        ) from None
    for device in devices:
        if device.isdecimal() and int(device) >= len(uuids):
            raise WormbenchError(
                f"An index in {VISIBLE_GPUS_VARIABLE} must be below {len(uuids)}, the number of "
                f"GPUs that nvidia-smi lists; got {device}."
            )
    return [uuids[int(device)] if device.isdecimal() else device for device in devices]


def build_gpu_variables(gpu_index: int | None) -> dict[str, str]:
    """Return the variables that give a worker one of the visible GPUs, or all with None."""
    devices = list_visible_gpus()
    if devices is None:
        return {} if gpu_index is None else {VISIBLE_GPUS_VARIABLE: str(gpu_index)}
    if gpu_index is not None:
        devices = devices[gpu_index : gpu_index + 1]
    return {VISIBLE_GPUS_VARIABLE: ",".join(devices)}


def list_usable_gpus() -> list[int]:
    """Return the indices of the GPUs that PyTorch supports, or none if it is not yet imported."""
    torch = sys.modules.get("torch")
    if not torch or not torch.cuda.is_available():
        return []
    return [index for index in range(torch.cuda.device_count()) if _has_kernels(torch, index)]


def select_device(requested_device: str) -> str:
    """Resolve "auto" or "cuda" to a usable device. Only "auto" falls back to the CPU."""
    torch = sys.modules.get("torch")
    if not torch or not requested_device.startswith(("auto", "cuda")):
        return requested_device.replace("auto", "cpu")
    usable_gpus = list_usable_gpus()
    index_text = requested_device.partition(":")[2]
    if usable_gpus and not index_text:
        return f"cuda:{usable_gpus[0]}" if usable_gpus[0] else "cuda"
    index = int(index_text or 0)
    if index in usable_gpus:
        return requested_device
    if torch.cuda.is_available() and index < torch.cuda.device_count():
        problem = (
            f"PyTorch {torch.__version__} cannot use the {torch.cuda.get_device_name(index)}. "
            "Install a build for another CUDA release (see docs/install.md)"
        )
        if requested_device != "auto":
            raise WormbenchError(f"{problem}, or use `settings={{'device': 'cpu'}}`.")
        print(f"{problem}. Using the CPU.", file=sys.stderr)
    elif requested_device != "auto":
        problem = "finds no such GPU" if usable_gpus else "finds no GPU"
        raise WormbenchError(
            f"device is {requested_device}, but PyTorch {torch.__version__} {problem}. "
            "Use `settings={'device': 'cpu'}`, or see docs/install.md."
        )
    return "cpu"


def _has_kernels(torch: Any, gpu_index: int) -> bool:
    """Return whether this PyTorch build has code for the GPU's compute capability.

    Binary code (sm) runs on later GPUs of the same major version, and PTX (compute) on all later.
    """
    capability = torch.cuda.get_device_capability(gpu_index)
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # a ROCm build has other names
        return True
    return any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in architectures
    )


# Libraries


def is_installed(file: str) -> bool:
    """Return whether `file` belongs to the standard library or to an installed distribution."""
    is_stdlib = file.startswith(STDLIB_DIRECTORY + os.sep)
    return is_stdlib or "site-packages" in file or "dist-packages" in file


def get_imported_versions() -> dict[str, str]:
    """Return the version of Python, and of each library that has been imported."""
    names = {DISTRIBUTION_BY_MODULE.get(name, name.lower()) for name in list(sys.modules)}
    installed_versions = _get_installed_versions()
    versions = {
        name: installed_versions[name] for name in sorted(names & installed_versions.keys())
    }
    return {"python": sys.version.split()[0], **versions}


def compute_environment_digest() -> str:
    """Hash the versions of all libraries, and the sizes of the project's source files.

    A worker calls this, and opening those files would journal them as inputs of its model.
    """
    sizes = sorted(file.stat().st_size for file in _list_source_files())
    return compute_digest([sys.version, _get_installed_versions(), sizes])


def compute_harness_digest() -> str:
    """Hash the content of the project's source files."""
    return compute_digest(sorted(map(compute_file_digest, _list_source_files())))


def find_project_packages() -> list[Path]:
    return [Path(str(spec.origin)).parent for spec in map(find_spec, PROJECT_PACKAGES) if spec]


@cache
def _get_installed_versions() -> dict[str, str]:
    """Parse the names of the .dist-info directories, which is much faster than reading them."""
    versions: dict[str, str] = {}
    for search_path in sys.path:
        for directory in Path(search_path).glob("*.dist-info"):
            name, _, version = directory.stem.partition("-")
            versions.setdefault(name.lower(), version)
    return versions


def _list_source_files() -> list[Path]:
    return [
        file
        for root in find_project_packages()
        for file in root.rglob("*.py")
        if "resources" not in file.relative_to(root).parts
    ]
