"""Users' own requests."""

import re
from typing import Any

import lens_binding as lb
from lens_arithmetic.calculator import LARGEST, OPERATIONS, Call
from lens_arithmetic.requests import Request

SILENT = ("", "none", "null")
WHOLE_NUMBER = re.compile(r"([0-9]{1,9})(\.0*)?")  # spreadsheets and pandas may add ".0"


def read_requests(source: Any) -> list[Request]:
    """A table of prompt, op, a and b. An empty op means that the route should stay silent."""
    records = lb.read_table(source, ["prompt"], ["op", "a", "b", "category"])
    if not lb.has_column(source, "op") and not any("op" in record.cells for record in records):
        raise lb.LensError("There is no column 'op'. Add it, and leave it empty for silence.")
    return [_request(record.where, record.cells) for record in records]


def _request(where: str, cells: dict[str, Any]) -> Request:
    text, op = str(cells["prompt"]).strip(), str(cells.get("op", "")).strip().casefold()
    category, wording = str(cells.get("category", "yours")).strip(), re.sub(r"\d+", "#", text)
    if op in SILENT:
        return Request(text, None, category, wording)
    if op not in OPERATIONS:
        raise lb.LensError(f"{where} has the op {op!r}. Give {', '.join(OPERATIONS)} or nothing.")
    typed = [WHOLE_NUMBER.fullmatch(str(cells.get(name, "")).strip()) for name in "ab"]
    operands = [int(number[1]) for number in typed if number]
    if len(operands) < 2 or not (call := Call(op, *operands)).is_possible:
        raise lb.LensError(
            f"{where} needs a and b from 0 to {LARGEST}, and a divisor above 0. For a request that "
            "the calculator should decline, leave op empty."
        )
    return Request(text, call, category, wording)
