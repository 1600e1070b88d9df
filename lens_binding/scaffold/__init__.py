"""`lens-binding new`: a package with one working study, a test and an entry point."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path
from string import Template

from lens_binding import registry
from lens_binding.errors import LensError

FILES = {
    "pyproject.txt": "pyproject.toml",
    "readme.txt": "README.md",
    "study.txt": "$package/__init__.py",
    "test.txt": "test_$package.py",
}


def scaffold(name: str, parent: Path) -> Path:
    package, folder = name.replace("-", "_"), parent / name
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or keyword.iskeyword(package):
        raise LensError(f"{name!r} cannot name a package. Use lower-case words, as in first-mlp.")
    if folder.exists():
        raise LensError(f"{folder} exists. Choose another name.")
    if name in registry.studies() or find_spec(package):
        raise LensError(f"A study or a module is named {name!r} already. Choose another name.")
    names = {
        "name": name,
        "package": package,
        "study": package.title().replace("_", "").removesuffix("Study") + "Study",
    }
    for source, target in FILES.items():
        text = (Path(__file__).parent / "template" / source).read_text(encoding="utf-8")
        path = folder / Template(target).substitute(names)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(names), encoding="utf-8")
    return folder
