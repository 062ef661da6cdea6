"""How much memory this machine has."""

import os
from contextlib import suppress
from pathlib import Path


def host_memory() -> int:
    """Returns the machine's memory in bytes, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
