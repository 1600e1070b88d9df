"""The `lens-binding` command. Heavy imports wait until a study is really going to run."""

import argparse
import functools
import io
import os
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from lens_binding import registry
from lens_binding.errors import LensError, first_line
from lens_binding.scaffold import scaffold
from lens_binding.store import Store


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    options.flags = rest
    if options.command not in ("run", "check") and rest:
        parser.error(f"{options.command} does not take {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a narrow console must not cost a finished run
        sys.stdout.reconfigure(errors="replace")
    try:
        return _run(rest) if options.command == "run" else options.act(options)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lens-binding", description="Fast, controlled studies of a language model's insides."
    )
    parser.add_argument("--version", action="version", version=version("lens-binding"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, act: Callable[[Any], int], about: str) -> Callable[..., Any]:
        own = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        own.set_defaults(act=act)
        return own.add_argument

    command("list", _list, "show the installed studies")
    commands.add_parser("run", help="run a study and save its report", add_help=False)
    add = command("compare", _compare, "set saved runs' claims side by side")
    add("runs", metavar="RUN", nargs="+", type=Path)
    add("--out", metavar="DIR", type=Path, help="save the comparison as a run of its own")
    add("--overwrite", action="store_true", help="replace the run that is in --out")
    add = command("export", _export, "write a run's tables as CSV and its plots as SVG")
    add("run", metavar="RUN", type=Path)
    add("out", metavar="DIR", type=Path, help="a new or empty folder")
    add("--no-figures", action="store_true", help="tables only, which needs no browser")
    command("new", _new, "write a plugin to start from")("name", metavar="NAME")
    add = command(
        "check", _check, "test a study against the plugin contract; it takes the study's flags"
    )
    add("study", metavar="STUDY")
    add("--model", metavar="NAME", help="a hub name or a folder (default: a tiny random model)")
    add = command("store", _store, "show the activations that are kept on disk")
    add("--clear", action="store_true", help="delete them all")
    return parser


def _store(options: Any) -> int:
    store = Store.configured()
    if options.clear:
        store.trim(0)
    print(store)
    return 0


def _compare(options: Any) -> int:
    from lens_binding.results.comparing import compare

    result = compare(options.runs)
    print(result, result.tables["Metrics"].to_string(float_format="{:.4g}".format), sep="\n\n")
    if options.out:
        print(f"\nReport: {result.save(options.out, overwrite=options.overwrite) / 'report.html'}")
    return 0


def _export(options: Any) -> int:
    from lens_binding.results.result import load

    result = load(options.run)
    print(*result.export(options.out, figures=not options.no_figures), sep="\n")
    if views := [figure.title for figure in result.figures if figure.library == "circuitsvis"]:
        print(f"Left out, since CircuitsVis draws no SVG: {'; '.join(views)}.")
    return 0


def _new(options: Any) -> int:
    folder = scaffold(options.name, Path())
    print(f"Wrote {folder}. Next:\n  pip install --editable ./{folder}")
    print(f"  lens-binding check {options.name}\n  lens-binding run {options.name}")
    return 0


def _check(options: Any) -> int:
    study = _parse_study(options.study, options.flags, "tiny")

    from lens_binding.contract import contract
    from lens_binding.lens import attach

    faults = contract(study, attach(study.find_model(options.model)) if options.model else None)
    for name, fault in faults.items():
        print(f"FAILED  {name}: {fault}" if fault else f"passed  {name}")
    return int(any(faults.values()))


def _list(options: Any) -> int:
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
    add("--preset", help="full, the recorded results' sizes; or tiny, too small for a verdict")
    add("--device", help="cpu, cuda, cuda:1, mps (default: a GPU if there is one)")
    add("--device-map", metavar="HOW", help="spread the model over the GPUs: auto or balanced")
    add("--dtype", choices=["float32", "float64", "bfloat16", "float16"])
    add("--memory-gb", type=float, metavar="GB", help="working memory, beside the weights")
    add("--batch-size", type=int, metavar="N", help="the most rows in one pass")
    add("--no-shortcuts", action="store_true", help="use plain hooked forward passes only")
    add("--no-store", action="store_true", help="neither read nor keep activations on disk")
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
    if wants_help:
        print(f"\nThe default model of {name} is {registry.find(name).default_model}.\n")
    study = _parse_study(name, flags, options.preset)

    from lens_binding.results.storage import check_destination

    if os.environ.get("RANK", "0") == "0":
        check_destination(options.out or _new_folder(name), options.overwrite)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    from lens_binding.lens import attach

    lens = attach(
        study.find_model(options.model or study.default_model),
        device=options.device,
        device_map=options.device_map,
        dtype=options.dtype,
        memory_gb=options.memory_gb,
        batch_size=options.batch_size,
        store=not options.no_store,
        distributed=True,
        shortcuts=not options.no_shortcuts,
        progress=not options.quiet,
    )
    result = lens.run(study)
    if lens.runner.ranks.index:  # the first process speaks for them all
        return 0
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
