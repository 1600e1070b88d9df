"""The software and the data that a result came from."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

LIBRARIES = ("lens-binding", "transformer-lens", "transformers", "torch", "numpy")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}


def data_digest(rows: Iterable[Any]) -> dict[str, str]:
    """For a result's provenance, from rows of plain values."""
    return {"data_sha256": hashlib.sha256(repr(list(rows)).encode()).hexdigest()}
