"""Tunes glibc's malloc so that it reuses large freed blocks instead of returning them to the system."""

import ctypes
import os
from contextlib import suppress
from functools import cache

# mallopt's parameter numbers, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
"""The number of a `mallopt` parameter, from glibc's malloc.h."""
MAX_REUSED_BLOCK_BYTES = 32 * 2**20
MAX_IDLE_BYTES = 256 * 2**20
"""How much freed memory malloc keeps before it returns some to the system."""


@cache
def keep_freed_blocks() -> None:
    """Saves the page faults of allocating each batch's arrays afresh. Does nothing if the user has tuned malloc."""
    if any(name.startswith(("MALLOC_M", "MALLOC_T", "GLIBC_TUNABLES")) for name in os.environ):
        return
    with suppress(AttributeError, OSError):  # the C library is not glibc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MAX_REUSED_BLOCK_BYTES)
        mallopt(M_TRIM_THRESHOLD, MAX_IDLE_BYTES)
