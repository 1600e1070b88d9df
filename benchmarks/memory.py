"""Peak memory of a head sweep or EAP-IG at ten times the pairs, each size in a new process.

python benchmarks/memory.py [--model NAME] [--pairs 16] [--edges]
"""

import argparse
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

import lens_binding as lb
from sweeps import make_pairs


def measure(model, count, edges):
    """The resident bytes before the sweep and at its peak, and its seconds."""
    lens, process = lb.attach(model, progress=False), psutil.Process()
    pairs = make_pairs(lens, count, "late")
    lens.provenance()  # touches every weight
    samples, start = [process.memory_info().rss], time.perf_counter()
    sweep = threading.Thread(target=lens.graph().attribute if edges else lens.sweep, args=(pairs,))
    sweep.start()
    while sweep.is_alive():
        samples.append(process.memory_info().rss)
        sweep.join(0.01)
    return samples[0], max(samples), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--edges", action="store_true")
    options = parser.parse_args()

    print("| Pairs | Before, MB | Peak, MB | Peak ratio | Seconds |\n" + "|---" * 5 + "|")
    peaks = []
    for count in (options.pairs, 10 * options.pairs):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            before, peak, seconds = pool.submit(
                measure, options.model, count, options.edges
            ).result()
        peaks.append(peak)
        cells = f"{before / 1e6:.0f} | {peak / 1e6:.0f} | {peak / peaks[0]:.2f}× | {seconds:.1f}"
        print(f"| {count} | {cells} |")


if __name__ == "__main__":
    main()
