"""Compile functions with Numba, and cache the machine code where that is possible."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_cached(*signatures: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like `numba.njit(cache=True)` that needs no writable directory.

    If both the module's directory and the user's cache are read-only, each process compiles.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(*signatures, cache=True, **options)(function)
        except RuntimeError:  # Numba found no writable cache directory
            return njit(*signatures, **options)(function)

    return compile_function
