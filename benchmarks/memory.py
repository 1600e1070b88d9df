"""Peak memory at one size and at ten times it, each in a new process.

python benchmarks/memory.py [--work sweep] [--model NAME] [--size 16] [--once]
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil

import lens_binding as lb
import lens_concepts
from sweeps import make_pairs


def triggers(lens, passages):
    rng = np.random.default_rng(0)
    texts = (rng.integers(lens.shape.d_vocab, size=32).tolist() for _ in range(passages))
    lens_concepts.key_triggers(lens, texts, layer=2)


WORK = {
    "sweep": lambda lens, pairs: lens.sweep(make_pairs(lens, pairs, "late")),
    "edges": lambda lens, pairs: lens.graph().attribute(make_pairs(lens, pairs, "late")),
    "triggers": triggers,
    "values": lambda lens, layers: [lens_concepts.value_tokens(lens, n) for n in range(layers)],
}


def measure(work, model, size):
    """The resident bytes before the work and at its peak, and its seconds."""
    lens, process = lb.attach(model, progress=False), psutil.Process()
    lens.provenance()  # touches every weight
    samples, start = [process.memory_info().rss], time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(WORK[work], lens, size)
        while not job.done():
            samples.append(process.memory_info().rss)
            time.sleep(0.01)
        job.result()
    return samples[0], max(samples), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORK, default="sweep")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--size", type=int, default=16, help="pairs, passages or layers")
    parser.add_argument("--once", action="store_true", help="leave out the larger size")
    options = parser.parse_args()

    print("| Size | Before, MB | Peak, MB | Peak ratio | Seconds |\n" + "|---" * 5 + "|")
    peaks = []
    for size in [options.size] if options.once else [options.size, 10 * options.size]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            before, peak, seconds = pool.submit(measure, options.work, options.model, size).result()
        peaks.append(peak)
        cells = f"{before / 1e6:.0f} | {peak / 1e6:.0f} | {peak / peaks[0]:.2f}× | {seconds:.1f}"
        print(f"| {size} | {cells} |")


if __name__ == "__main__":
    main()
