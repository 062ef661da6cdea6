"""Compiles numeric loops with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`numba.njit` without the GIL, and cached on disk, which saves seconds in every new process."""
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # there is no writable cache folder, as on some Spark executors
        return numba.njit(nogil=True, **options)(function)
