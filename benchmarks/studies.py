"""Every study, at its tiny and its default size, through Python and through the command.

python benchmarks/studies.py [--model NAME] [--study NAME] [--size tiny] [--alone] [--headlines]
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import lens_binding as lb
from calls import MODELS
from lens_binding import registry
from measuring import flops, header, multiply_rates, row
from shaped import default_device
from timing import ratio, timed, within

PATIENCE = 3  # times our own, after which a plain run of over a few seconds is stopped
COMMAND = """
import json, sys, time
from lens_binding import cli, lens
from measuring import watched

def timed(self, study, run=lens.Lens.run):
    self.provenance()  # checks the model, which is done once
    start, result = time.perf_counter(), run(self, study)
    seconds.append(time.perf_counter() - start)
    return result

seconds, lens.Lens.run = [], timed
# Not getrusage, whose peak is inherited from the parent.
_, peak = watched(lambda: (status := cli.main(sys.argv[1:])) and sys.exit(status))
print(json.dumps([*seconds, peak]))
"""


def command(study, *flags):
    """The seconds of the whole command and of `lens.run` within it, and its peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}){COMMAND}"
        words = [sys.executable, "-c", code, "run", study, "--quiet", "--out", folder, *flags]
        output, whole = timed(partial(subprocess.check_output, words))
    return whole, *json.loads(output.splitlines()[-1])


@functools.lru_cache(1)
def lenses(model, find_model):
    lens = lb.attach(find_model(model), progress=False)
    lens.provenance()
    return lens, lb.attach(lens.model, shortcuts=False, progress=False)


def inputs(study, scratch):
    """What it needs that is no parameter's default. None if that is not at hand."""
    if study == "cells.natural":
        data = Path(os.environ.get("LENS_BINDING_DATA", ""), "binding/redocred-dev-first150.json")
        return {"data": str(data)} if data.exists() else None
    if study == "fars.models":
        other = lb.attach(MODELS[-1], progress=False).run("fars", preset="tiny")
        return {"runs": [str(other.save(scratch, overwrite=True))]}
    return {}


def measure(name, model, size, given, alone):
    study = registry.find(name)
    model, preset = study.check_model or model, None if size == "default" else size
    flags = [word for k, v in given.items() for word in (f"--{k}", *(v if k == "runs" else [v]))]
    whole, ours, peak = command(name, "--model", model, *flags, *["--preset", size] * bool(preset))
    cells = f"{ours:.1f}", f"{whole:.0f}", f"{peak / 1e9:.1f}"
    return cells if alone else (*cells, *against_plain(name, model, preset, given))


def against_plain(name, model, preset, given):
    """Both run here and warm, since the command's run pays for imports and first calls."""
    both = lenses(model, registry.find(name).find_model)
    fast, plain = (partial(lens.run, name, preset=preset, **given) for lens in both)
    count, (_, ours) = flops(fast), timed(fast)
    share = count / ours / max(multiply_rates(default_device()))
    limit = max(5, PATIENCE * ours)
    return ratio(within(limit, plain), ours, limit), f"{share:.0%}"


def headlines():
    header("Study, on its default model", "`lens.run`, s", "Command, s", "Peak, GB")
    for name in (name for name in lb.studies() if "." not in name):
        whole, ours, peak = command(name)
        row(f"`{name}`", f"{ours:.0f}", f"{whole:.0f}", f"{peak / 1e9:.1f}")
    header("Command", "Seconds")
    for word in ("--help", "list"):
        run = partial(subprocess.check_output, [sys.executable, "-m", "lens_binding", word])
        row(f"`lens-binding {word}`", f"{min(timed(run)[1] for _ in range(3)):.2f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[0])
    parser.add_argument("--study", choices=lb.studies(), metavar="NAME", action="append")
    parser.add_argument("--size", choices=["tiny", "default", "full"], action="append")
    parser.add_argument("--headlines", action="store_true", help="on their own default models")
    parser.add_argument("--alone", action="store_true", help="with no plain run and no count")
    options = parser.parse_args(arguments)
    if options.headlines:
        return headlines()
    more = [] if options.alone else ["Ratio to plain", "Share of rate"]
    header("Study", "`lens.run`, s", "Command, s", "Peak, GB", *more)
    for name in options.study or lb.studies():
        with tempfile.TemporaryDirectory() as scratch:
            if (given := inputs(name, scratch)) is not None:
                sizes = options.size or ["tiny", "default"]
                try:
                    found = [measure(name, options.model, s, given, options.alone) for s in sizes]
                except subprocess.CalledProcessError:  # as when a model cannot do the task
                    found = [["failed"]]
                row(f"`{name}`", *map(" / ".join, zip(*found, strict=True)))


if __name__ == "__main__":
    main()
