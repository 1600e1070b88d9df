"""The one reader for users' tables: CSV, TSV, Excel, JSON, JSON Lines, DataFrames and lists.

Cells stay as typed: "NA" and "007" are text.
"""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from lens_binding.errors import LensError, brief
from lens_binding.stimuli.spreadsheet import Unclear, sheets

MAX_FILE_BYTES = 200_000_000
HEADER_SEARCH_LINES = 50
SEPARATORS = ",\t;|"
NOT_SPACE = re.compile(r"\S")

TableSource: TypeAlias = str | os.PathLike | pd.DataFrame | Sequence[Mapping[str, Any]]


class Record(NamedTuple):
    where: str
    cells: dict[str, Any]


def read_table(
    source: TableSource, required: Sequence[str], optional: Sequence[str] = ()
) -> list[Record]:
    """Read the named columns of every row that is not blank. Other columns are ignored."""
    name, rows = _rows(source, required, optional)
    records = [record for where, row in rows if (record := _pick(where, row, required, optional))]
    if not records:
        raise LensError(f"{name} has no rows of data. Add rows with {', '.join(required)}.")
    return records


def has_column(source: TableSource, column: str) -> bool:
    """Whether a table begins with this column: for telling one layout from another."""
    try:
        _, first = next(iter(_rows(source, [column])[1]))
    except (LensError, StopIteration):  # `read_table` will say what is wrong
        return False
    return isinstance(first, Mapping) and column in map(_column_name, first)


def _rows(
    source: TableSource, required: Sequence[str], optional: Sequence[str] = ()
) -> tuple[str, Iterable[tuple[str, Any]]]:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return path.name, _workbook_rows(path, required, optional)
        if path.suffix.lower() in (".xls", ".ods", ".numbers"):
            raise LensError(
                f"{path.suffix} files cannot be read. Save {path.name} as .xlsx or CSV."
            )
        return path.name, _read_file(path, required)
    items = source.to_dict("records") if isinstance(source, pd.DataFrame) else source
    return "The table", ((f"row {index}", item) for index, item in enumerate(items))


def _pick(where: str, row: Any, required: Sequence[str], optional: Sequence[str]) -> Record | None:
    if not isinstance(row, Mapping):
        raise LensError(f"{where} is {brief(row)}. Give an object with {', '.join(required)}.")
    if all(_is_empty(cell) or str(cell).isspace() for cell in row.values()):
        return None
    names = [_column_name(key) for key in row]
    _check_columns(where, names, required, optional)
    cells = {
        name: cell
        for name, cell in zip(names, row.values(), strict=True)
        if name in (*required, *optional) and not _is_empty(cell)
    }
    if empty := [name for name in required if name not in cells]:
        raise LensError(f"{where} has an empty {empty[0]!r}. Fill it in or delete the row.")
    return Record(where, cells)


def _check_columns(
    where: str, names: Sequence[str], required: Sequence[str], optional: Sequence[str] = ()
) -> None:
    if missing := [name for name in required if name not in names]:
        raise LensError(
            f"{where} has no column {' or '.join(map(repr, missing))}; it has {brief(names)}. "
            f"Name the columns {', '.join(required)}."
        )
    if twice := [name for name in (*required, *optional) if names.count(name) > 1]:
        raise LensError(f"{where} has two columns named {twice[0]!r}. Rename one.")


def _column_name(heading: Any) -> str:
    return str(heading).strip().casefold()


def _is_empty(cell: Any) -> bool:
    return cell == "" if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LensError(f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LensError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise LensError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or JSON.") from error


def _read_file(path: Path, required: Sequence[str]) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip()[:2] in ('{"', "[{"):
        return _json_rows(text, path.name)
    return _delimited_rows(text, path.name, required)


def _workbook_rows(
    path: Path, required: Sequence[str], optional: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """The rows of the one sheet that has the required columns."""
    with sheets(path) as every:
        headers = {}
        for title, rows in every.items():
            for number, cells in enumerate(itertools.islice(rows, HEADER_SEARCH_LINES), 1):
                if {*required} <= {*map(_column_name, cells)}:
                    headers[title] = number, list(map(_column_name, cells))
                    break
        if len(headers) != 1:
            found = f"The sheets {brief(list(headers))} all have" if headers else "No sheet has"
            raise LensError(
                f"{found} the columns {', '.join(required)} in {path.name}. Give one that does."
            )
        [(title, (header_row, names))] = headers.items()
        _check_columns(f"The header of {path.name}", names, required, optional)
        for number, cells in enumerate(every[title], header_row + 1):
            where, row = (
                f"row {number} of {path.name}",
                dict(itertools.zip_longest(names, cells[: len(names)])),
            )
            for name in (*required, *optional):
                if isinstance(cell := row.get(name), Unclear):
                    raise LensError(
                        f"In {where}, {name!r} is {cell.what}. Format the column as text, and type "
                        "it again."
                    )
            if list(map(_column_name, cells)) != names:
                yield where, row


def _json_rows(text: str, file: str) -> Iterator[tuple[str, Any]]:
    """A list of objects, an object of columns, or one object after another."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    line, start, end = 1, 0, 0
    while ink := NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, ink.start()), ink.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LensError(
                f"line {error.lineno} of {file} is not valid JSON: {error.msg} at column "
                f"{error.colno}. Correct it there."
            ) from error
        if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
            value = [
                dict(zip(value, cells, strict=True))
                for cells in itertools.zip_longest(*value.values())
            ]
        if isinstance(value, list):
            yield from ((f"item {n} of {file}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line} of {file}", value


def _delimited_rows(text: str, file: str, required: Sequence[str]) -> Iterator[tuple[str, Any]]:
    lines = io.StringIO(text)
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not top:
        return
    header_line, separator, headings = _find_header(top, required)
    names = [_column_name(heading) for heading in headings]
    _check_columns(f"The header of {file}", names, required)
    reader = csv.reader(
        itertools.chain(top[header_line:], lines),
        delimiter=separator,
        # A header typed as "a, b, c" says that the space belongs to the separator.
        skipinitialspace=all(heading.startswith(" ") for heading in headings[1:]),
        strict=True,
    )
    width = 1 + max(index for index, name in enumerate(names) if name)
    while True:
        where = f"line {header_line + reader.line_num + 1} of {file}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise LensError(
                f'{where} cannot be read: {error}. Close each quote, and write " inside one as "".'
            ) from error
        if any(cell.strip() for cell in cells[width:]):
            raise LensError(
                f"{where} has more cells than the header. Put text that holds {separator!r} in "
                "double quotes."
            )
        if [_column_name(cell) for cell in cells] != names:  # joined files repeat their header
            yield where, dict(itertools.zip_longest(names[:width], cells[:width]))


def _find_header(top: Sequence[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most required columns, and that line's cells."""
    readings = [
        (number, separator, [cell.replace('"', "") for cell in line.rstrip("\n").split(separator)])
        for number, line in enumerate(top, 1)
        for separator in SEPARATORS
    ]
    return max(readings, key=lambda reading: len({*map(_column_name, reading[2])} & {*required}))
