"""Peak memory at one size and at ten times it, each in a new process.

python benchmarks/memory.py [--work sweep] [--model NAME] [--size 16] [--once]
"""

import argparse
from functools import partial

import numpy as np

import lens_binding as lb
import lens_concepts
from measuring import apart, watched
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
    """The bytes held before the work and at its peak, and its seconds."""
    lens = lb.attach(model, progress=False)
    lens.provenance()  # touches every weight
    _, before = watched(lambda: None)
    seconds, peak = watched(partial(WORK[work], lens, size))
    return before, peak, seconds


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
        before, peak, seconds = apart(measure, options.work, options.model, size)
        peaks.append(peak)
        cells = f"{before / 1e6:.0f} | {peak / 1e6:.0f} | {peak / peaks[0]:.2f}× | {seconds:.1f}"
        print(f"| {size} | {cells} |")


if __name__ == "__main__":
    main()
