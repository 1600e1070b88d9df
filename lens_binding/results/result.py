"""What a study found."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pandas as pd
import xarray as xr

from lens_binding.evidence.claims import Claim
from lens_binding.results import exporting, report, storage
from lens_binding.results.figures import Figure


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    title: str = ""
    summary: str = ""
    """The finding in a few lines, for the top of the report and for the terminal."""
    claims: Sequence[Claim] = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Name to number."""
    arrays: Mapping[str, xr.DataArray] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    figures: Sequence[Figure] = ()
    objects: Mapping[str, Any] = field(default_factory=dict)
    """Recipes and other `@storable` values. After loading, each is rebuilt when it is asked for."""
    study: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        numbers = {name: _number(value) for name, value in self.metrics.items()}
        frozen: dict[str, Any] = {"claims": tuple(self.claims), "figures": tuple(self.figures)}
        for name in ("arrays", "tables", "params", "provenance"):
            frozen[name] = MappingProxyType(dict(getattr(self, name)))
        frozen |= {"metrics": MappingProxyType(numbers), "objects": MappingProxyType(self.objects)}
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def save(self, folder: str | os.PathLike, *, overwrite: bool = False) -> Path:
        """Write result.json, tensors.safetensors and report.html: all of them, or none."""
        return storage.write(Path(folder).expanduser(), vars(self), self.to_html(), overwrite)

    def export(self, folder: str | os.PathLike, *, figures: bool = True) -> list[Path]:
        """Write the claims, metrics and tables as CSV, and the plots as SVG, to a new folder."""
        return exporting.export(vars(self), Path(folder).expanduser(), figures)

    def to_html(self) -> str:
        """The report, as one page that needs no network."""
        return report.render(vars(self))

    def _repr_html_(self) -> str:
        return report.framed(self.to_html())

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, self._paragraphs()))

    def _paragraphs(self) -> Iterator[str]:
        yield self.title or self.study
        yield self.summary
        yield "\n".join(map(str, self.claims))
        yield "\n".join(f"{name} = {value:.4g}" for name, value in self.metrics.items())


def load(folder: str | os.PathLike) -> Result:
    """Open a saved run. It needs neither the model nor the plugin."""
    path = Path(folder).expanduser()
    is_inside = path.name in storage.FILES and path.is_file()  # a run prints its report's path
    return Result(**storage.read(path.parent if is_inside else path))


def _number(value: Any) -> int | float:
    plain = value.item() if hasattr(value, "item") else value
    return int(plain) if isinstance(plain, int) else float(plain)
