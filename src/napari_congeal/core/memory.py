"""Refusing a job that cannot fit in memory, before the system ends the process for it."""

import contextlib
import os
from pathlib import Path

import psutil


class TooLargeError(MemoryError, ValueError):
    """A job needs more memory than this process can have."""


def available() -> int:
    """The bytes that this process may still take, under the limits of the machine, a container and ulimit."""
    process = psutil.Process(os.getpid())
    used, free = process.memory_info(), [psutil.virtual_memory().available]
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            free.append(int(Path(limit).read_text()) - used.rss)
    if psutil.LINUX and (limit_as := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(limit_as - used.vms)
    return min(free)


def require(size: float, job: str, way_out: str) -> None:
    """Raise unless `size` bytes are free."""
    if size > 2**26 and size > (free := available()):
        raise TooLargeError(
            f"{job} needs about {size / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is free. "
            + way_out
        )
