"""Clean and corrupt prompts, with the answer that tells them apart."""

import contextlib
import hashlib
import json
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from lens_binding.errors import LensError, brief, unknown
from lens_binding.stimuli.spacing import spaced_answer
from lens_binding.stimuli.table import TableSource, read_table

Align = Literal["exact", "end"]
Column = Any
"""A list, Series, array or tensor, with one item for each pair."""
COLUMNS = ("clean", "corrupt", "answer", "foil")


@dataclass(frozen=True, repr=False)
class Pairs:
    """Prompts in pairs: the clean one should lead to `answer`, the corrupt one to `foil`.

    An answer or foil is a string, or a collection of strings whose probabilities add. Both are
    kept as tuples of strings. For a model with no tokenizer, give token ids throughout.
    """

    clean: Column
    corrupt: Column
    answer: Column
    foil: Column
    group: Column | None = None
    """Pairs of one group, such as a template, count as one unit and stay on one side of a split."""
    _: KW_ONLY
    align: Align = "exact"
    """"exact" refuses pairs of unequal token length; "end" matches their last tokens."""
    verbatim: bool = False
    """Keep spaces as typed. Otherwise "…gave it to" with "Mary" scores " Mary"."""
    rows: Sequence[str] = field(default=(), compare=False)
    """What error messages call each pair."""

    def __post_init__(self) -> None:
        if self.align not in ("exact", "end"):
            raise unknown("alignment", self.align, ["exact", "end"])
        columns = {name: _column(name, getattr(self, name)) for name in COLUMNS}
        if self.group is not None:
            columns["group"] = _column("group", self.group)
        sizes = {name: len(column) for name, column in columns.items()}
        if len(set(sizes.values())) > 1 or not sizes["clean"]:
            raise LensError(f"Give one or more pairs, with every column as long; got {sizes}.")
        rows = tuple(self.rows) or tuple(f"row {index}" for index in range(sizes["clean"]))
        tidied = map(self._tidy, rows, *(columns[name] for name in COLUMNS))
        columns |= dict(zip(COLUMNS, zip(*tidied, strict=True), strict=True))
        for name, column in {**columns, "rows": rows}.items():
            object.__setattr__(self, name, column)

    def _tidy(self, row: str, clean: Any, corrupt: Any, answer: Any, foil: Any) -> tuple[Any, ...]:
        clean, corrupt = _prompt(row, "clean", clean), _prompt(row, "corrupt", corrupt)
        answers, foils = as_choices(row, "answer", answer), as_choices(row, "foil", foil)
        if isinstance(clean, str) and isinstance(corrupt, str) and not self.verbatim:
            answers, foils = _spaced(clean, answers), _spaced(clean, foils)
            clean, corrupt = (type(text)(text.rstrip(" ")) for text in (clean, corrupt))
        if both := [choice for choice in answers if choice in foils]:
            raise LensError(f"{row} has {both[0]!r} as both answer and foil. Change one of them.")
        return clean, corrupt, answers, foils

    @classmethod
    def read(
        cls, source: TableSource, *, align: Align = "exact", verbatim: bool = False
    ) -> "Pairs":
        """Read a table with the columns clean, corrupt, answer, foil and, optionally, group."""
        records = read_table(source, COLUMNS, optional=["group"])
        cells = {name: [record.cells.get(name) for record in records] for name in COLUMNS}
        grouped = ["group" in record.cells for record in records]
        if any(grouped) and not all(grouped):
            where = records[grouped.index(False)].where
            raise LensError(f"{where} has an empty 'group'. Fill it in, or delete the column.")
        return cls(
            clean=cells["clean"],
            corrupt=cells["corrupt"],
            answer=[_cell_choices(cell) for cell in cells["answer"]],
            foil=[_cell_choices(cell) for cell in cells["foil"]],
            group=[str(r.cells["group"]).strip() for r in records] if all(grouped) else None,
            align=align,
            verbatim=verbatim,
            rows=[record.where for record in records],
        )

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, which: Any) -> "Pairs":
        """The pairs at an index, a slice or a sequence of indices."""
        if isinstance(which, slice):
            which = range(len(self))[which]
        indices = list(which) if isinstance(which, Iterable) else [which]
        names = [*COLUMNS, "rows", *(["group"] if self.group is not None else [])]
        columns: dict[str, Any] = {n: [getattr(self, n)[i] for i in indices] for n in names}
        return replace(self, **columns)

    def __repr__(self) -> str:
        return f"Pairs({len(self)}, sha256={self.digest()[:12]})"

    def flipped(self) -> "Pairs":
        """The prompts change places and the answers stay: a sweep then corrupts the clean run."""
        return replace(self, clean=self.corrupt, corrupt=self.clean)

    def map(self, rewrite: Callable[[Any], Any]) -> "Pairs":
        """Rewrite both prompts of each pair, for instance with `lens.chat`."""
        clean, corrupt = ([rewrite(p) for p in side] for side in (self.clean, self.corrupt))
        return replace(self, clean=clean, corrupt=corrupt)

    def units(self) -> list[Any]:
        """Each pair's independent unit: its group, or else the prompts, in either order."""
        if self.group is not None:
            return list(self.group)
        return [frozenset(pair) for pair in zip(self.clean, self.corrupt, strict=True)]

    def digest(self) -> str:
        content = [*(getattr(self, name) for name in COLUMNS), self.group]
        return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def _column(name: str, column: Any) -> tuple[Any, ...]:
    if isinstance(column, str | set | frozenset) or not isinstance(column, Iterable):
        raise LensError(f"{name} is {brief(column)}. Give a list with one item for each pair.")
    return tuple(_plain(column))


def _plain(value: Any) -> Any:
    """Tensors, arrays and their elements as Python values."""
    return value.tolist() if hasattr(value, "tolist") else value


def _prompt(row: str, name: str, prompt: Any) -> str | tuple[int, ...]:
    prompt = _plain(prompt)
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if isinstance(prompt, list | tuple) and prompt and all(type(id_) is int for id_ in prompt):
        return tuple(prompt)
    raise LensError(f"{row} has the {name} prompt {brief(prompt)}. Give text or token ids.")


def as_choices(row: str, name: str, given: Any) -> tuple[str | int, ...]:
    """An answer, or a set of them, as a tuple."""
    given = _plain(given)
    if isinstance(given, set | frozenset):
        given = sorted(given, key=str)
    choices = given if isinstance(given, list | tuple) else [given]
    if not choices or any(type(c) is not int and not (isinstance(c, str) and c) for c in choices):
        raise LensError(f"{row} has the {name} {brief(given)}. Give a string or a list of them.")
    return tuple(dict.fromkeys(choices))


def _spaced(prompt: str, choices: tuple[str | int, ...]) -> tuple[str | int, ...]:
    return tuple(
        dict.fromkeys(spaced_answer(prompt, c) if isinstance(c, str) else c for c in choices)
    )


def _cell_choices(cell: Any) -> Any:
    """In a table a number is text, never a token id, and a JSON list is a set of answers."""
    if isinstance(cell, str) and cell.strip().startswith("["):
        with contextlib.suppress(ValueError):
            return json.loads(cell, parse_int=str, parse_float=str) or cell
    if isinstance(cell, list | tuple):
        return [str(item) if isinstance(item, numbers.Number) else item for item in cell]
    return str(cell) if isinstance(cell, numbers.Number) else cell
