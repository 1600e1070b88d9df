"""Keep freed memory for the next batch. glibc would return it, and fault every page in again."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's names for its settings
LARGEST_BLOCK = 2**25  # at which glibc's own threshold ends up, with twice that kept
KEPT = 2**30
IS_GLIBC = platform.libc_ver()[0] == "glibc"

_limits = [2 * LARGEST_BLOCK]  # a stack, since a metric may call the lens


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    _limits.append(KEPT)
    _apply_limit()
    try:
        yield
    finally:
        _limits.pop()
        _apply_limit()


def _apply_limit() -> None:
    users_own = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}
    if IS_GLIBC and not any(name in os.environ for name in users_own):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(MMAP_THRESHOLD, LARGEST_BLOCK)
        mallopt(TRIM_THRESHOLD, _limits[-1])
