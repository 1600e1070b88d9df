"""A result's tables as CSV and its plots as SVG, for a paper."""

import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from lens_binding.errors import LensError, first_line
from lens_binding.results import report

FORMULA = re.compile(r"\s*[=+\-@]")
DRAW = """async box => Plotly.toImage(box, {format: "svg", width: 800, height: box.offsetHeight})"""


def export(result: Mapping[str, Any], folder: Path, figures: bool) -> list[Path]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LensError(f"{folder} is in use. Export to a new or empty folder.")
    files = {"claims.csv": _csv(_claims(result))} if result["claims"] else {}
    if result["metrics"]:
        files["metrics.csv"] = _csv(
            pd.Series(result["metrics"]).rename_axis("metric").to_frame("value")
        )
    for number, (title, table) in enumerate(result["tables"].items(), 1):
        files[_name("table", number, title, "csv")] = _csv(table)
    plots = {n: f for n, f in enumerate(result["figures"], 1) if figures and f.library == "plotly"}
    if plots:
        with ThreadPoolExecutor(1) as apart:  # from a notebook's event loop
            drawn = apart.submit(_svgs, report.render(result), list(plots)).result()
        files |= {
            _name("figure", n, plots[n].title, "svg"): svg
            for n, svg in zip(plots, drawn, strict=True)
        }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def _claims(result: Mapping[str, Any]) -> pd.DataFrame:
    plain = (
        "statement",
        "verdict",
        "rung",
        "measure",
        "value",
        "margin",
        "min_margin",
        "n",
        "n_units",
    )
    return pd.DataFrame(
        {name: getattr(claim, name) for name in plain}
        | dict(
            zip(
                ("low", "high", "margin_low", "margin_high"),
                (*claim.interval, *claim.margin_interval),
                strict=True,
            )
        )
        for claim in result["claims"]
    )


def _csv(table: pd.DataFrame) -> bytes:
    """With a BOM, by which Excel knows UTF-8, and an apostrophe before text like a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    labelled = table.index.dtype.kind != "i" or table.index.name
    flat = table.reset_index(allow_duplicates=True) if labelled else table
    text = flat.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\r\n")
    return text.encode("utf-8-sig")


def _name(kind: str, number: int, title: str, suffix: str) -> str:
    return "-".join([kind, str(number), *re.findall(r"\w+", title.lower()[:50])]) + f".{suffix}"


def _svgs(page: str, numbers: list[int]) -> list[bytes]:
    """Drawn by the report itself, so that they look as they do there."""
    try:
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            tab = browser.new_page(offline=True)
            tab.set_content(page)
            tab.wait_for_selector("body[data-drawn]")
            addresses = [tab.locator(f"#figure-{n}").evaluate(DRAW) for n in numbers]
    except Exception as error:
        raise LensError(
            f"Cannot draw the figures ({first_line(error)}). Run `pip install playwright` and "
            "`playwright install chromium`, or leave them out with figures=False (--no-figures)."
        ) from error
    return [unquote(address.partition(",")[2]).encode() for address in addresses]
