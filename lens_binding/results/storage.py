"""The run folder: result.json, tensors.safetensors and report.html. See docs/formats.md."""

import dataclasses
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy
import xarray as xr

from lens_binding.errors import LensError, first_line
from lens_binding.evidence.claims import Claim, Published
from lens_binding.results.figures import Figure
from lens_binding.serialise import decode, encode

FORMAT = 1
FILES = ("result.json", "tensors.safetensors", "report.html")
PLAIN = ("study", "params", "provenance", "title", "summary")

Tensors = dict[str, np.ndarray]


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that saving would damage, or could not write."""
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise LensError(f"{nearest} is not a folder that can be written to. Choose another.")
    if folder.resolve() == Path.cwd():
        raise LensError("A run needs a folder of its own, not the current one. Name a new folder.")
    present = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if others := [name for name in present if name not in FILES]:
        raise LensError(f"{folder} holds {others[0]!r}, which is no part of a run. Choose another.")
    if present and not overwrite:
        raise LensError(
            f"{folder} holds a run already. Choose another folder, or replace it with "
            "overwrite=True (--overwrite)."
        )


def write(folder: Path, result: Mapping[str, Any], page: str, overwrite: bool) -> Path:
    """Fill a hidden folder beside the destination, then rename it."""
    check_destination(folder, overwrite)
    tensors: Tensors = {}
    record = json.dumps(_to_record(result, tensors), ensure_ascii=False, allow_nan=False, indent=1)
    contents = (record.encode(), safetensors.numpy.save(tensors), page.encode())
    target = folder.resolve()
    draft, old = (target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}") for _ in range(2))
    try:
        draft.mkdir(parents=True)
        for name, content in zip(FILES, contents, strict=True):
            with (draft / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if target.exists() and overwrite:
            target.rename(old)
        elif target.exists():
            target.rmdir()  # fails if another run has landed here in the meantime
        draft.rename(target)
    except OSError as error:
        raise LensError(
            f"Cannot save to {folder}: {error.strerror}. Try another folder."
        ) from error
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
    return folder


def read(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / "result.json").read_bytes())
        if record["format"] > FORMAT:
            raise LensError(f"{folder} has format {record['format']}. Upgrade lens-binding.")
        return _from_record(record, safetensors.numpy.load_file(folder / "tensors.safetensors"))
    except LensError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise LensError(
            f"{folder} is not a whole run ({first_line(error)}). Give a folder written by `save`."
        ) from error


def _to_record(result: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    def each(name: str, convert: Any) -> dict[str, Any]:
        return {key: encode(convert(value), tensors) for key, value in result[name].items()}

    return {
        "format": FORMAT,
        **{name: _to_json(result[name]) for name in PLAIN},
        "claims": [_to_json(dataclasses.asdict(claim)) for claim in result["claims"]],
        "metrics": _to_json(result["metrics"]),
        "arrays": each("arrays", lambda array: array.to_dict(data="array")),
        "tables": each("tables", _table_parts),
        "objects": each("objects", lambda value: value),
        "figures": [vars(figure) for figure in result["figures"]],
    }


def _from_record(record: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    def each(name: str, convert: Any) -> dict[str, Any]:
        return {key: convert(decode(node, tensors)) for key, node in record[name].items()}

    return {
        **{name: record[name] for name in PLAIN},
        "claims": [_claim(claim) for claim in record["claims"]],
        "metrics": {name: _or_nan(value) for name, value in record["metrics"].items()},
        "arrays": each("arrays", xr.DataArray.from_dict),
        "tables": each("tables", _table),
        "objects": _Rebuilt(record["objects"], tensors),
        "figures": [Figure(**figure) for figure in record["figures"]],
    }


def _to_json(value: Any) -> Any:
    """Strict JSON has no NaN, so a number that is not finite is written as null."""
    if isinstance(value, Mapping):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _or_nan(value: Any) -> Any:
    return math.nan if value is None else value


def _claim(stored: dict[str, Any]) -> Claim:
    restored: dict[str, Any] = {
        **{name: _or_nan(stored[name]) for name in ("value", "margin")},
        **{name: tuple(map(_or_nan, stored[name])) for name in ("interval", "margin_interval")},
        "controls": {name: _or_nan(value) for name, value in stored["controls"].items()},
        "published": stored["published"] and Published(**stored["published"]),
    }
    return Claim(**stored | restored)


def _table_parts(table: pd.DataFrame) -> dict[str, Any]:
    cells = table.astype(object).where(table.notna(), None)
    return {**cells.to_dict("tight"), "dtypes": [str(dtype) for dtype in table.dtypes]}


def _table(parts: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(parts, orient="tight")
    return table.astype(dict(zip(table.columns, parts["dtypes"], strict=True)))


class _Rebuilt(Mapping[str, Any]):
    """Stored objects. Only asking for one needs its plugin."""

    def __init__(self, nodes: dict[str, Any], tensors: Tensors) -> None:
        self.nodes, self.tensors = nodes, tensors

    def __getitem__(self, name: str) -> Any:
        return decode(self.nodes[name], self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)
