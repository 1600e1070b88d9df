"""Find studies by name: installed ones by entry point, a notebook's by decorator.

Nothing is imported until it is asked for, so a broken plugin breaks only itself.
"""

import ast
import inspect
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from lens_binding.errors import LensError, first_line, unknown

GROUP = "lens_binding.studies"

StudyClass = TypeVar("StudyClass", bound=type)
_decorated: dict[str, type] = {}


def register(name: str) -> Callable[[StudyClass], StudyClass]:
    """Make a study class available as `lens.run(name)`. Running the cell again replaces it."""

    def decorate(study: StudyClass) -> StudyClass:
        owners = {entry.module for entry in _installed(name)}
        if owners and study.__module__ not in owners:
            raise LensError(f"An installed study is named {name!r} already. Pick another name.")
        _decorated[name] = study
        return study

    return decorate


def studies() -> dict[str, str]:
    """Every study's name and one-line description."""
    found = {entry.name: _describe(entry) for entry in entry_points(group=GROUP)}
    found |= {name: _headline(study.__doc__) for name, study in _decorated.items()}
    return dict(sorted(found.items()))


def find(name: str) -> Any:
    """Import and return the study class of this name."""
    if name in _decorated:
        return _decorated[name]
    entries = {entry.value: entry for entry in _installed(name)}
    if not entries:
        raise unknown("study", name, studies())
    if len(entries) > 1:
        raise LensError(f"{' and '.join(entries)} both claim the name {name!r}. Uninstall one.")
    [entry] = entries.values()
    try:
        study = entry.load()
    except (Exception, SystemExit) as error:
        raise LensError(
            f"The study {name!r} ({entry.value}) failed to import: {first_line(error)}. "
            "Fix or reinstall its package."
        ) from error
    if not (isinstance(study, type) and hasattr(study, "presets")):
        raise LensError(f"{entry.value} is not a study. Make it a subclass of lb.Study.")
    return study


def name_of(study: type) -> str:
    """The name that a study class is registered under, or else the class's own."""
    names = [name for name, known in _decorated.items() if known is study]
    path = f"{study.__module__}:{study.__qualname__}"
    names += [entry.name for entry in entry_points(group=GROUP) if entry.value == path]
    return names[0] if names else study.__name__


def plugin_packages() -> set[str]:
    return {entry.module.partition(".")[0] for entry in entry_points(group=GROUP)}


def _installed(name: str) -> list[EntryPoint]:
    return list(entry_points(group=GROUP, name=name))


def _describe(entry: EntryPoint) -> str:
    """Read the class's docstring from its source, since importing it would import torch."""
    package, *inner = entry.module.split(".")
    try:
        spec = find_spec(package)
        if spec is None:
            return f"(broken: no package named {package})"
        path = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])), *inner)
        source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        tree = ast.parse(source.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        return f"(broken: {first_line(error)})"
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    return _headline(ast.get_docstring(classes[entry.attr])) if entry.attr in classes else ""


def _headline(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "").partition("\n")[0]
