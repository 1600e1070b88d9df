"""Freed memory is kept during a call, and given back after it."""

import subprocess
import sys

import pytest

from lens_binding.engine import heap

SCRIPT = """
import runpy, sys, psutil
keeping = runpy.run_path(sys.argv[1])["keeping_freed_memory"]

def kept_of_320_mb():
    blocks = [b"x" * 16_000_000 for _ in range(20)]
    del blocks
    print(psutil.Process().memory_info().rss > 300e6)

with keeping():
    with keeping():
        pass
    kept_of_320_mb()
kept_of_320_mb()
"""


@pytest.mark.skipif(not heap.IS_GLIBC, reason="needs glibc")
@pytest.mark.parametrize("settings", [{}, {"MALLOC_TRIM_THRESHOLD_": "1000"}])
def test_memory_is_kept_unless_the_user_says_otherwise(settings):
    command = [sys.executable, "-c", SCRIPT, heap.__file__]
    during, after = subprocess.check_output(command, env=settings, text=True).split()
    assert (during, after) == (str(not settings), "False")
