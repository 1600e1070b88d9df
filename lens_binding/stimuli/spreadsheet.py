"""The cells of an Excel workbook, as text."""

import datetime
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lens_binding.errors import LensError, first_line

MAX_UNPACKED_BYTES = 200_000_000
Cell = str | datetime.date | datetime.time | datetime.timedelta
"""A date stays one, since what was typed for it is lost."""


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
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (OSError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise LensError(
            f"Cannot read {path} as a workbook ({first_line(error)}). Check the file."
        ) from error
    with closing(book):
        yield {s.title: _rows(s) for s in book.worksheets if s.sheet_state == "visible"}


def _rows(sheet: Any) -> Iterator[list[Cell]]:
    sheet.reset_dimensions()  # some programs declare a wrong size
    return ([_text(cell) for cell in row] for row in sheet.iter_rows())


def _text(cell: Any) -> Cell:
    match cell.value:
        case None:
            return ""
        case bool(value):
            return str(value).upper()
        case int(value) if set(cell.number_format) == {"0"}:  # shown with leading zeros
            return f"{value:0{len(cell.number_format)}}"
        case int(value) | float(value):
            return f"{value:.15g}"
    return cell.value
