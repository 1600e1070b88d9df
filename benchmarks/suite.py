"""Every benchmark in turn, as the tables of docs/benchmarks.md. It takes hours.

python benchmarks/suite.py [PART ...]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PARTS = {
    "calls": ["calls.py"],
    "headlines": ["studies.py --headlines"],
    "studies": ["studies.py"],
    "peers": [
        "sweeps.py --nnsight",
        "circuits.py",
        "cells.py",
        "othello.py",
        "fars.py",
        "arithmetic.py",
    ],
    "memory": [
        "memory.py",
        "memory.py --work edges --size 40",
        "memory.py --work triggers --size 128",
    ],
    "store": ["store.py"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    # Othello's peer is the plain engine that the tests use.
    environment = os.environ | {"PYTHONPATH": str(HERE.parent / "tests"), "TQDM_DISABLE": "1"}
    for part in parser.parse_args().parts or PARTS:
        for command in PARTS[part]:
            print(f"\n## {command}", flush=True)
            script, *flags = command.split()
            subprocess.run([sys.executable, HERE / script, *flags], env=environment, check=True)


if __name__ == "__main__":
    main()
