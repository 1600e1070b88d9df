"""Keep freed memory for the next batch. glibc would return it, and fault every page in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # mallopt's names for its settings
LARGEST_BLOCK = 2**25  # at which glibc's own threshold ends up, with twice that kept
KEPT = 2**30
IS_GLIBC = platform.libc_ver()[0] == "glibc"


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    _keep(KEPT)
    try:
        yield
    finally:
        _keep(2 * LARGEST_BLOCK)


def _keep(size: int) -> None:
    if IS_GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(MMAP_THRESHOLD, LARGEST_BLOCK)
        mallopt(TRIM_THRESHOLD, size)
