"""Splits that keep each independent unit on one side."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from jaxtyping import Int

from lens_binding.errors import LensError

Row = TypeVar("Row")


def unit_indices(units: Iterable[Any]) -> Int[np.ndarray, " example"]:
    """Number the distinct units in order of appearance."""
    seen: dict[Any, int] = {}
    units = np.asarray(units) if isinstance(units, xr.DataArray) else units
    labels = units.tolist() if hasattr(units, "tolist") else units
    return np.array([seen.setdefault(unit, len(seen)) for unit in labels], dtype=np.int64)


def split(units: Iterable[Any], shares: Sequence[float | int], seed: int = 0) -> list[np.ndarray]:
    """The example indices of each part. Parts get units in proportion to `shares`, one at least."""
    indices = unit_indices(units)
    count = len(np.unique(indices))
    if count < len(shares):
        raise LensError(
            f"Splitting needs {len(shares)} independent units (distinct groups or examples), and "
            f"there are only {count}. Add more."
        )
    spare = count - len(shares)
    ends = np.round(np.cumsum(shares) / sum(shares) * spare) + np.arange(1, len(shares) + 1)
    rank = np.random.default_rng(seed).permutation(count)
    part = np.searchsorted(ends, rank, side="right")[indices]
    return [np.flatnonzero(part == index) for index in range(len(shares))]


def split_rows(
    rows: Sequence[Row], shares: Sequence[float | int], seed: int = 0, units: Any = None
) -> list[list[Row]]:
    """The rows themselves. Each is its own unit, unless `units` are given."""
    parts = split(range(len(rows)) if units is None else units, shares, seed)
    return [[rows[index] for index in part] for part in parts]
