"""What the activation store costs the first time, and saves the second.

python benchmarks/store.py [--model NAME]
"""

import argparse
import os
import tempfile
from functools import partial

import lens_binding as lb
from calls import ragged
from measuring import header, row
from timing import timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    without = lb.attach(parser.parse_args().model, store=False, progress=False)
    del os.environ["LENS_BINDING_STORE_GB"]
    sites = list(map(lb.residual, range(without.shape.n_layers)))
    header("Prompts", "No store, s", "First time", "Second time")
    for n in (4, 32, 320):
        with tempfile.TemporaryDirectory() as folder:
            stored = lb.attach(without.model, store=folder, progress=False)
            for lens in (without, stored):
                lens.provenance()
            plain, first, second = (
                timed(partial(lens.capture, ragged(lens, n), sites))[1]
                for lens in (without, stored, stored)
            )
        row(n, f"{plain:.2f}", f"{first / plain:.2f} of that", f"{second / plain:.2f} of that")


if __name__ == "__main__":
    main()
