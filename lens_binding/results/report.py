"""The report: one HTML page with its scripts inside, each library once and compressed."""

import base64
import gzip
import html
import math
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import jinja2

from lens_binding.evidence.claims import MIN_UNITS, Claim

BUNDLES = {
    "plotly": "plotly/package_data/plotly.min.js",
    "circuitsvis": "circuitsvis/dist/cdn/iife.js",
}
TABLE_ROWS = 200


def render(result: Mapping[str, Any]) -> str:
    libraries = sorted({name for figure in result["figures"] for name in figure.libraries})
    return _template().render(
        **result,
        bundles={library: _bundle(library) for library in libraries},
        table_rows=TABLE_ROWS,
        min_units=MIN_UNITS,
    )


def framed(page: str) -> str:
    """For a notebook. A frame keeps the page's styles and scripts apart from the notebook's."""
    return (
        f'<iframe srcdoc="{html.escape(page)}" title="Lens Binding report" '
        'style="width:100%;height:900px;border:0"></iframe>'
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lens_binding.results", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": _shown, "bars": _bars}
    return environment.get_template("report.html")


@cache
def _bundle(library: str) -> str:
    source = Path(str(distribution(library).locate_file(BUNDLES[library]))).read_bytes()
    return base64.b64encode(gzip.compress(source, compresslevel=6, mtime=0)).decode()


def _shown(value: Any) -> str:
    if isinstance(value, float):
        digits = ".0f" if abs(value) >= 1000 else ".3g"
        return "–" if math.isnan(value) else format(value, digits).replace("-", "−")
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {_shown(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value)) or "none"
    return "–" if value is None else str(value)


def _bars(claim: Claim) -> list[dict[str, Any]]:
    """The claim's value and controls as bars on one axis, in per cent of its width."""
    figures = [("measured", claim.value), *claim.controls.items()]
    finite = [0.0, *(value for _, value in figures if math.isfinite(value))]
    low, span = min(finite), (max(finite) - min(finite)) or 1.0
    return [
        {
            "name": name,
            "value": value,
            "left": 100 * (min(value, 0) - low) / span,
            "width": 100 * abs(value) / span,
        }
        for name, value in figures
    ]
