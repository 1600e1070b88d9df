"""python -m lens_arithmetic BUNDLE: audit a replay bundle, with no model and no tokenizer."""

import argparse
import sys

import lens_binding as lb
from lens_arithmetic.bundles import audit

parser = argparse.ArgumentParser(prog="python -m lens_arithmetic", description=__doc__)
parser.add_argument("bundle")
try:
    print(f"{audit(parser.parse_args().bundle)} prompts replayed.")
except lb.LensError as error:
    sys.exit(f"error: {error}")
