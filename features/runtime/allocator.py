"""Keeps the C library from giving large blocks back to the system as soon as they are freed."""

import ctypes
import os
from contextlib import suppress
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_BLOCK, MOST_IDLE = 32 * 2**20, 256 * 2**20


@cache
def keep_freed_blocks() -> None:
    """Each batch's arrays would otherwise be new pages, which the system must clear. The user's own settings stand."""
    if not any(name.startswith(("MALLOC_M", "MALLOC_T", "GLIBC_TUNABLES")) for name in os.environ):
        with suppress(AttributeError, OSError):  # it is not glibc
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_MMAP_THRESHOLD, LARGEST_BLOCK)
            mallopt(M_TRIM_THRESHOLD, MOST_IDLE)
