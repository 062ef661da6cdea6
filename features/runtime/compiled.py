"""Compiles numeric loops with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles on first call and keeps the result on disk, which saves seconds in every new process."""
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:  # nowhere to write, as on some executors
        return numba.njit(nogil=True, **options)(function)
