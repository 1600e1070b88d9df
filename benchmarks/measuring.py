"""Arithmetic done, memory held, and what this machine can multiply."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from timing import timed


class _Counting(TorchDispatchMode):
    """torch's own counter hooks every module, which would switch the shortcuts off."""

    flops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        found = op(*args, **kwargs or {})
        if op.overloadpacket in flop_registry:
            self.flops += flop_registry[op.overloadpacket](*args, **kwargs or {}, out_val=found)
        elif "_linear_pointwise" in op.name():
            self.flops += 2 * found.numel() * args[0].shape[-1]
        return found


def flops(work):
    """Of torch's matrix products, in a run of its own, since counting takes time."""
    with _Counting() as counter:
        work()
    return counter.flops


def multiply_rates(device="cpu", dtype=torch.float32):
    """FLOP/s on large square matrices, by torch.matmul and then by any other kernel at hand.

    A shared machine's speed drifts, so measure it beside the work that it is compared with.
    """
    size = 2048 if device == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    kernels = [lambda: a @ b]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    return [
        2 * size**3 / min(timed(lambda run=run: run()[0, 0].item())[1] for _ in range(6))
        for run in kernels
    ]


def watched(work):
    """Its seconds, and the peak bytes meanwhile: on the GPU, or resident in this process."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        return timed(work)[1], torch.cuda.max_memory_allocated()
    process, done = psutil.Process(), []
    samples = [process.memory_info().rss]

    def watch():
        while not done:
            samples.append(process.memory_info().rss)
            time.sleep(0.02)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            _, seconds = timed(work)
        finally:
            done.append(True)
    return seconds, max(samples)


def apart(function, *arguments):
    """In a new process, so that no earlier work's memory is counted."""
    if torch.cuda.is_available():  # whose count can be reset
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")
