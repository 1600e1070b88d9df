"""One row of a benchmark: our time as a ratio to a peer's, in the same run."""

import os
import signal
import time

import numpy as np

os.environ["LENS_BINDING_STORE_GB"] = "0"  # or a second run would only read the first one back

HEADER = "| Work | Peer | Peer, s | Ours, s | Ratio | Largest difference |\n" + "|---" * 6 + "|"


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


class TooSlow(BaseException):
    """Not an Exception, which a library might catch."""


def within(seconds, work):
    """Its seconds, or None if it takes longer."""

    def give_up(*_):
        raise TooSlow

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return timed(work)[1]
    except TooSlow:
        return None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def ratio(slow, ours, limit):
    """A peer that was stopped at the limit gives a lower bound."""
    return f"{slow / ours:.1f}×" if slow else f"> {limit / ours:.1f}×"


def compare(label, ours, peer):
    """Ours runs before and after the peer, so that a drift in the machine's speed evens out."""
    (result, before), (expected, slow), (_, after) = map(timed, (ours, peer, ours))
    fast, error = (before + after) / 2, abs(np.asarray(result) - np.asarray(expected)).max()
    print(f"| {label} | {slow:.1f} | {fast:.1f} | {slow / fast:.1f}× | {error:.0e} |", flush=True)
