"""A result's tables as CSV and its plots as SVG, for a paper."""

import io
import itertools
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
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
        raise LensError(f"{folder} is not empty. Export to a new or empty folder.")
    tables = {"claims": _claims(result)} if result["claims"] else {}
    if result["metrics"]:
        tables["metrics"] = (
            pd.Series(result["metrics"]).rename_axis("metric").reset_index(name="value")
        )
    for number, (title, table) in enumerate(result["tables"].items(), 1):
        numbered = not table.index.name and table.index.equals(pd.RangeIndex(len(table)))
        tables[_name("table", number, title)] = (
            table if numbered else table.reset_index(allow_duplicates=True)
        )
    files = {f"{name}.csv": _csv(table) for name, table in tables.items()}
    if tables:
        files["tables.xlsx"] = _workbook(tables)
    plots = {n: f for n, f in enumerate(result["figures"], 1) if figures and f.library == "plotly"}
    if plots:
        with ThreadPoolExecutor(1) as apart:  # from a notebook's event loop
            drawn = apart.submit(_svgs, report.render(result), list(plots)).result()
        files |= {
            _name("figure", n, plots[n].title) + ".svg": svg
            for n, svg in zip(plots, drawn, strict=True)
        }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in files]


def _claims(result: Mapping[str, Any]) -> pd.DataFrame:
    rows = []
    for claim in result["claims"]:
        row = asdict(claim) | {"is_slight": claim.is_slight}
        for name in ("interval", "margin_interval"):
            row[name] = dict(zip(("low", "high"), row[name], strict=True))
        rows.append(row | {"published": row["published"] or {}})
    return pd.json_normalize(rows, sep=": ")


def _csv(table: pd.DataFrame) -> bytes:
    """With a BOM, by which Excel knows UTF-8, and an apostrophe before text like a formula."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    text = table.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\r\n")
    return text.encode("utf-8-sig")


def _workbook(tables: Mapping[str, pd.DataFrame]) -> bytes:
    """A CSV cannot say that head 11.10 is text, and a spreadsheet would make it 11.1."""
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE as CONTROL

    def escaped(cell: Any) -> Any:
        return CONTROL.sub(lambda c: f"_x{ord(c[0]):04X}_", cell) if isinstance(cell, str) else cell

    with pd.ExcelWriter(content := io.BytesIO(), engine="openpyxl") as book:
        for name, table in tables.items():
            table.map(escaped).rename(columns=escaped).to_excel(
                book, sheet_name=name[:31], index=False
            )
            for cell in itertools.chain(*book.sheets[name[:31]].iter_rows()):
                if isinstance(cell.value, str):
                    cell.data_type = "s"
    return content.getvalue()


def _name(kind: str, number: int, title: str) -> str:
    return "-".join([kind, str(number), *re.findall(r"\w+", title.lower()[:50])])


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
