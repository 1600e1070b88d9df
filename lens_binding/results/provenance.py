"""The software that a result came from."""

import platform
from importlib.metadata import version

LIBRARIES = ("lens-binding", "transformer-lens", "transformers", "torch", "numpy")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}
