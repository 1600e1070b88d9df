"""The tables that the tools take: the bundled, model-written examples, or the user's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import lens_binding as lb

EXAMPLES = Path(__file__).parent / "examples"


class Contrast(NamedTuple):
    positive: str
    negative: str


class Example(NamedTuple):
    input: str
    output: str


class Fact(NamedTuple):
    prompt: str
    subject: str
    answer: str
    new: str
    paraphrases: Sequence[str] = ()
    neighbours: Sequence[str] = ()
    """Prompts about other subjects, which have the old answer and should keep it."""


def example(name: str) -> Path:
    """The file of a bundled table, such as "sentiment"."""
    found = {path.stem: path for path in sorted(EXAMPLES.iterdir())}
    if name not in found:
        raise lb.unknown("example", name, found)
    return found[name]


def read_contrasts(source: Any) -> list[Contrast]:
    """A table with the columns positive and negative. Repeated rows count once."""
    contrasts = []
    for where, cells in _rows(source, Contrast._fields):
        contrasts.append(Contrast(**cells))
        if contrasts[-1].positive == contrasts[-1].negative:
            raise lb.LensError(f"{where} has the same text on both sides. Change one.")
    return list(dict.fromkeys(contrasts))


def read_examples(source: Any) -> list[Example]:
    """A table with the columns input and output. Each input counts once."""
    by_input: dict[str, Example] = {}
    for where, cells in _rows(source, Example._fields):
        if by_input.setdefault(cells["input"], Example(**cells)) != Example(**cells):
            raise lb.LensError(f"{where} gives {cells['input']!r} a second output. Keep one.")
    return list(by_input.values())


def read_facts(source: Any) -> list[Fact]:
    """A table of `Fact`'s columns. Paraphrases and neighbours are separated by "|"."""
    facts = []
    for where, cells in _rows(source, Fact._fields[:4], Fact._fields[4:]):
        lists = (cells.get(name, "").split("|") for name in Fact._fields[4:])
        more = (tuple(filter(None, map(str.strip, prompts))) for prompts in lists)
        facts.append(fact := Fact._make([*(cells[name] for name in Fact._fields[:4]), *more]))
        if fact.prompt.count(fact.subject) != 1:
            raise lb.LensError(f"In {where}, the prompt must hold {fact.subject!r} exactly once.")
        if fact.answer == fact.new:
            raise lb.LensError(f"In {where}, the new answer is the old one. Change it.")
    return list(dict.fromkeys(facts))


def contrast_units(contrasts: Sequence[tuple[str, str]]) -> list[int]:
    """Pairs that share a text, even by way of others, are one unit."""
    texts, distinct = pd.factorize(pd.Series([text for pair in contrasts for text in pair]))
    links = coo_array(
        (np.ones(len(contrasts)), (texts[::2], texts[1::2])), shape=(len(distinct),) * 2
    )
    return connected_components(links, directed=False)[1][texts[::2]].tolist()


def three_ways(contrasts: Sequence[Contrast], seed: int) -> list[list[Contrast]]:
    """For fitting, choosing and testing."""
    return lb.split_rows(contrasts, [2, 1, 2], seed, contrast_units(contrasts))


def _rows(
    source: Any, required: Sequence[str], optional: Sequence[str] = ()
) -> list[tuple[str, dict[str, str]]]:
    if isinstance(source, list) and all(isinstance(row, tuple) for row in source):
        source = [dict(zip((*required, *optional), row, strict=False)) for row in source]
    rows = []
    for where, cells in lb.read_table(source, required, optional):
        typed = {
            n: "|".join(c) if isinstance(c, list | tuple) else str(c).strip()
            for n, c in cells.items()
        }
        if blank := [name for name in required if not typed[name]]:
            raise lb.LensError(f"{where} has an empty {blank[0]!r}. Fill it in or delete the row.")
        rows.append((where, typed))
    return rows
