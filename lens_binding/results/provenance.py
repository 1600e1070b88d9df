"""The software and the data that a result came from."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import pandas as pd

LIBRARIES = ("lens-binding", "transformer-lens", "transformers", "torch", "numpy")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}


def data_digest(rows: Iterable[Any]) -> dict[str, str]:
    """For a result's provenance, from a table, an array, or rows of plain values."""
    listed = rows.to_numpy() if isinstance(rows, pd.DataFrame) else rows
    plain = [row.tolist() if hasattr(row, "tolist") else row for row in listed]
    return {"data_sha256": hashlib.sha256(repr(plain).encode()).hexdigest()}
