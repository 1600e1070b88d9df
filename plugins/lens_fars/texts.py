"""Texts that are labelled by concept, form and instance, from the benchmark or a user's table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

import lens_binding as lb

REQUIRED = ("text", "concept", "form", "instance")
OPTIONAL = ("domain", "question", "answer", "foil")
LABELS = ["concept", "form", "instance"]
FOLDS = 3
LIMITS = {"texts": 20_000, "forms": 20, "combinations of concept and form": 1_000}

Labels = Int[np.ndarray, " text"]


@dataclass(frozen=True, eq=False)
class Texts:
    table: pd.DataFrame
    """The columns as they were given, and `where` each row came from."""
    concepts: Labels
    forms: Labels
    instances: Labels
    """Numbered within each concept. Texts of one concept and instance state one problem."""
    concept_names: Sequence[str]
    form_names: Sequence[str]

    @classmethod
    def read(cls, source: Any) -> "Texts":
        """From a file, a DataFrame or a list of dicts. Labels match whatever their case."""
        records = lb.read_table(source, REQUIRED, OPTIONAL)
        rows = [{k: _typed(v) for k, v in r.cells.items()} | {"where": r.where} for r in records]
        table = pd.DataFrame(rows, dtype=object)
        table["text"] = table.text.str.strip()  # a stray space would become the last token
        for name in table.columns.intersection([*LABELS, "domain"]):
            typed = table[name].str.strip()
            table[name] = typed.groupby(typed.str.casefold()).transform("first")
        _check(table)
        # Sorted, so that the order of a file's rows changes no result; "10" comes after "9".
        order = table.assign(digits=table.instance.str.len())
        order = order.sort_values(["concept", "digits", "instance", "form"]).index
        table = table.loc[order].reset_index(drop=True)
        concepts, concept_names = pd.factorize(table.concept, sort=True)
        forms, form_names = pd.factorize(table.form, sort=True)
        instances = table.groupby("concept").instance.transform(lambda n: pd.factorize(n)[0])
        labels = concepts, forms, instances.to_numpy(int)
        return cls(table, *labels, list(concept_names), list(form_names))

    def __len__(self) -> int:
        return len(self.concepts)

    def __getitem__(self, rows: Any) -> "Texts":
        labels = {name: getattr(self, name)[rows] for name in ("concepts", "forms", "instances")}
        return replace(self, table=self.table.iloc[rows], **labels)

    @property
    def folds(self) -> Labels:
        """An instance is in one fold in all its forms, since they share its numbers and names."""
        return self.instances % FOLDS

    def prompts(self, lens: lb.Lens, suffix: str = "") -> list[lb.Prompt]:
        return lens.tokenise((self.table.text + suffix).tolist(), self.table["where"].tolist())

    def find(self, concepts: ArrayLike, forms: ArrayLike, instances: ArrayLike) -> np.ndarray:
        """The row of each such text, or −1."""
        keys = pd.MultiIndex.from_arrays([self.concepts, self.forms, self.instances])
        return keys.get_indexer(pd.MultiIndex.from_arrays([concepts, forms, instances]))

    def form_numbers(self, names: Iterable[str]) -> list[int]:
        known = [name.casefold() for name in self.form_names]
        if strange := [name for name in names if name.casefold() not in known]:
            raise lb.unknown("form", strange[0], self.form_names)
        return [known.index(name.casefold()) for name in names]

    def has(self, *columns: str) -> bool:
        """Whether every row has these. It is an error if only some do."""
        empty = self.table.reindex(columns=list(columns)).isna()
        if empty.any(axis=None) and not empty.all(axis=None):
            row = empty.any(axis=1).idxmax()
            raise lb.LensError(
                f"{self.table['where'][row]} has no {empty.loc[row].idxmax()!r}. Give "
                f"{', '.join(columns)} in every row, or in none."
            )
        return not empty.any(axis=None)

    def digest(self) -> dict[str, str]:
        """For a result's provenance."""
        return lb.data_digest(self.table[list(REQUIRED)])


def _typed(cell: Any) -> str:
    """pandas turns a column of whole numbers with a gap into floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _check(table: pd.DataFrame) -> None:
    sizes = len(table), table.form.nunique(), len(table.groupby(["concept", "form"]))
    for (name, limit), size in zip(LIMITS.items(), sizes, strict=True):
        if size > limit:
            raise lb.LensError(
                f"There are {size:,} {name}, past the limit of {limit:,}. Use fewer."
            )
    if (blank := (table[list(REQUIRED)] == "").any(axis=1)).any():
        raise lb.LensError(f"{table['where'][blank.idxmax()]} has a blank cell. Fill it in.")
    distinct = table.drop_duplicates(["text", "concept", "form"])
    for rows, columns, problem in [
        (table, LABELS, "the same concept, form and instance. Give one another instance"),
        (distinct, ["text"], "the same text under two labels. Keep one"),
    ]:
        if (again := rows.duplicated(columns)).any():
            twins = rows[(rows[columns] == rows.loc[again.idxmax(), columns]).all(axis=1)]
            raise lb.LensError(f"{' and '.join(twins['where'][:2])} have {problem}.")
