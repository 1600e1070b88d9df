"""The cells of an Excel workbook, as text."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lens_binding.errors import LensError, first_line

MAX_UNPACKED_BYTES = 200_000_000
PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?")


class Unclear(NamedTuple):
    """A cell whose typed text is lost, and what it holds."""

    what: str


Cell = str | Unclear


@contextmanager
def sheets(path: Path) -> Iterator[dict[str, Iterator[list[Cell]]]]:
    """Each visible sheet's rows, which are read as they are asked for."""
    import openpyxl  # late, since it is slow to import

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise LensError(
                    f"{path} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Split it."
                )
        values, formulas = (
            openpyxl.load_workbook(path, read_only=True, data_only=only) for only in (True, False)
        )
    except (OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise LensError(
            f"Cannot read {path} as a workbook ({first_line(error)}). Check the file."
        ) from error
    with closing(values), closing(formulas):
        visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
        yield {title: _rows(values[title], formulas[title]) for title in visible}


def _rows(values: Any, formulas: Any) -> Iterator[list[Cell]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs declare a wrong size
    for shown, typed in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        yield list(map(_text, shown, typed))


def _text(cell: Any, typed: Any) -> Cell:
    match cell.value:
        case None if typed.data_type == "f" and cell.data_type == "n":
            return Unclear("a formula that was never worked out")
        case None:
            return ""
        case str(value):
            return Unclear(f"the error {value}") if cell.data_type == "e" else value
        case bool(value):
            return str(value).upper()
        case int(value) | float(value) if cell.number_format in ("General", "@"):
            return f"{value:.15g}"
        case int(value) | float(value) if plain := PLAIN_FORMAT.fullmatch(cell.number_format):
            return f"{value:0{len(plain[0])}.{len(plain[2] or '')}f}"
    return Unclear(f"a date or a number in the format {cell.number_format}")
