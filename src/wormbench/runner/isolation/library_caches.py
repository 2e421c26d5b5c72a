"""Find the caches that all workers share, because their content does not depend on any data."""

import os
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from wormbench.runner.isolation.paths import is_within

# Bytecode and Numba's machine code, with the suffix that they have while they are written.
COMPILED_CODE = re.compile(r"[/\\]__pycache__[/\\][^/\\]+\.(pyc|nbi|nbc)(\.[\w.]+)?$")
# Credentials and settings of tools, which are no input of a model and may change during a run.
TOOL_STATE = re.compile(
    r"/\.(git|ssh|aws|netrc|gitconfig|keras/keras\.json|config/(git|wandb))(/|$)"
    r"|/(\.cache/|\.config/|\.)(matplotlib|fontconfig)/|/huggingface/(token|stored_tokens)$"
)
# Each pattern matches a cache's own entries, relative to its directory. A variable may point to a
# general directory such as /tmp, whose other files must not be shared.
ANY_ENTRY = re.compile(r"")
HUB_ENTRY = re.compile(r"(models|datasets|spaces|kernels)--|\.locks/|CACHEDIR\.TAG$")
NUMBA_ENTRY = re.compile(r".*\.nb[ic](\.[\w.]+)?$")
TRITON_ENTRY = re.compile(r"[\w=-]{40,}/")
CUDA_ENTRY = re.compile(r"index$|[0-9a-f]{1,2}/[0-9a-f]{1,2}/[0-9a-f]+$")
# Compilers that have no fixed layout: anything but the usual formats of arrays and checkpoints.
BUILD_ENTRY = re.compile(r"(?!.*\.(pth?|ckpt|np[yz]|pkl|pickle|joblib|safetensors|h5|parquet)$)")


@cache
def create_library_caches() -> dict[Path, list[re.Pattern[str]]]:
    """Create the installed libraries' cache directories, and return each with its patterns."""
    home = Path.home()
    user_cache = _get_directory("XDG_CACHE_HOME", home / ".cache")
    hub_home = _get_directory("HF_HOME", user_cache / "huggingface")
    defaults = [
        ("huggingface_hub", "HF_HUB_CACHE", hub_home / "hub", HUB_ENTRY),
        ("huggingface_hub", "HF_XET_CACHE", hub_home / "xet", BUILD_ENTRY),
        ("transformers", "HF_MODULES_CACHE", hub_home / "modules", BUILD_ENTRY),
        ("torch", "TORCH_EXTENSIONS_DIR", user_cache / "torch_extensions", BUILD_ENTRY),
        ("triton", "TRITON_CACHE_DIR", home / ".triton/cache", TRITON_ENTRY),
        ("nvidia", "CUDA_CACHE_PATH", home / ".nv/ComputeCache", CUDA_ENTRY),
        ("numba", "NUMBA_CACHE_DIR", user_cache / "numba", NUMBA_ENTRY),
    ]
    caches = [
        (_get_directory(variable, default), pattern)
        for library, variable, default, pattern in defaults
        if find_spec(library)
    ]
    if find_spec("torch"):
        caches.append((_get_directory("TORCH_HOME", user_cache / "torch") / "hub", ANY_ENTRY))
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"):
        if value := os.environ.get(variable):
            caches.append((Path(value).resolve(), BUILD_ENTRY))
    patterns: dict[Path, list[re.Pattern[str]]] = {}
    for directory, pattern in caches:
        with suppress(OSError):  # the home directory is read-only
            directory.mkdir(parents=True, exist_ok=True)
            patterns.setdefault(directory, []).append(pattern)
    return patterns


def is_shared_file(real_path: str) -> bool:
    """Check for compiled code, a download or a tool's settings."""
    if COMPILED_CODE.search(real_path) or TOOL_STATE.search(real_path):
        return True
    return any(
        pattern.match(Path(real_path).relative_to(directory).as_posix())
        for directory, patterns in create_library_caches().items()
        if is_within(real_path, [directory])
        for pattern in patterns
    )


def _get_directory(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()
