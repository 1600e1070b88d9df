"""The `lens-binding` command. Heavy imports wait until a study is really going to run."""

import argparse
import functools
import io
import os
import sys
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from lens_binding import registry
from lens_binding.errors import LensError, first_line


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lens-binding", description="Fast, controlled studies of a language model's insides."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the installed studies")
    commands.add_parser("run", help="run a study and save its report", add_help=False)
    command, rest = parser.parse_known_args(argv)
    if command.command == "list" and rest:
        parser.error(f"list takes no arguments, but got {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow console must not cost a finished run
        sys.stdout.reconfigure(errors="replace")
    try:
        return _list() if command.command == "list" else _run(rest)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("LENS_BINDING_DEBUG"):
            raise
        foreseen = isinstance(error, LensError)
        message = error if foreseen else f"{first_line(error)} (LENS_BINDING_DEBUG=1 shows where)"
        print(f"error: {message}", file=sys.stderr)
        return 2 if foreseen else 1


def _list() -> int:
    studies = registry.studies()
    width = max(map(len, studies), default=0)
    for name, description in studies.items():
        print(f"{name:<{width}}  {description}")
    return 0


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lens-binding run",
        usage="%(prog)s STUDY [options] [the study's own flags]",
        description="Run a study. `lens-binding list` names them; STUDY --help shows its flags.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", metavar="NAME", help="a hub name or a folder (default: the study's own)")
    add("--out", metavar="DIR", type=Path, help="the run folder (default: a new one under runs/)")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    add("--preset", help="a named set of the study's parameters, such as full")
    add("--device", help="cpu, cuda, cuda:1, mps (default: a GPU if there is one)")
    add("--dtype", choices=["float32", "float64", "bfloat16", "float16"])
    add("--memory-gb", type=float, metavar="GB", help="working memory, beside the weights")
    add("--batch-size", type=int, metavar="N", help="the most rows in one pass")
    add("--no-shortcuts", action="store_true", help="use plain hooked forward passes only")
    add("--quiet", action="store_true", help="hide progress bars")
    return parser


def _run(arguments: list[str]) -> int:
    parser = _run_parser()
    options, rest = parser.parse_known_args(arguments)
    wants_help = bool({"-h", "--help"} & set(rest))
    if wants_help:
        parser.print_help()
    if not rest or rest[0].startswith("-"):
        if wants_help:
            return 0
        raise LensError(f"Name a study first. Choose from: {', '.join(registry.studies())}.")
    name, *flags = rest
    study = _parse_study(name, flags, options.preset)

    from lens_binding.results.storage import check_destination

    check_destination(options.out or _new_folder(name), options.overwrite)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    from lens_binding.lens import attach

    lens = attach(
        study.find_model(options.model or study.default_model),
        device=options.device,
        dtype=options.dtype,
        memory_gb=options.memory_gb,
        batch_size=options.batch_size,
        shortcuts=not options.no_shortcuts,
        progress=not options.quiet,
    )
    result = lens.run(study)
    print(result)
    folder = result.save(options.out or _new_folder(name), overwrite=options.overwrite)
    print(f"\nReport: {folder / 'report.html'}")
    return 0


def _parse_study(name: str, flags: list[str], preset: str | None) -> Any:
    cls = registry.find(name)

    import tyro

    from lens_binding.study import configure, preset_values

    parse = functools.partial(tyro.cli, cls, prog=f"lens-binding run {name}", args=flags)
    study = parse(default=cls(**preset_values(cls, preset))) if preset else parse()
    return configure(study, None, {})


def _new_folder(study: str) -> Path:
    stem = f"{study}-{datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("runs", stem + (f"-{n}" if n > 1 else "")) for n in count(1))
    return next(folder for folder in folders if not folder.exists())
