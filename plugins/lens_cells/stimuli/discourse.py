"""A text, and the cell of each attribute in it.

A cell is (entity index, relation index), both from 1. Entities are numbered in the order in which
the text introduces them, and relations in the order in which their first attributes appear.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import lens_binding as lb

Cell = tuple[int, int]
INDICES = ("entity", "relation")
OPENING = "Context: "
# A letter or digit, in a script that puts spaces between its words.
SPACED = r"[^\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"


class Mention(NamedTuple):
    """A fact as people write it down."""

    entity: str
    relation: str
    attribute: str
    start: int | None = None
    """Where the attribute begins in the text, if it cannot be found by its spelling."""
    where: str = "A fact"


class Fact(NamedTuple):
    start: int
    stop: int
    cell: Cell


@dataclass(frozen=True)
class Discourse:
    text: str
    entities: tuple[str, ...]
    relations: tuple[str, ...]
    facts: tuple[Fact, ...]
    """In the order of the text."""
    unit: str
    """Discourses of one unit stay on one side of a split."""
    condition: str = ""

    @classmethod
    def of(
        cls,
        text: str,
        mentions: Iterable[Mention | tuple[str, str, str]],
        *,
        unit: str | None = None,
        condition: str = "",
        skip_unclear: bool = False,
        introduced: Mapping[str, int] | None = None,
        headings: Sequence[str] | None = None,
    ) -> "Discourse":
        """Find each (entity, relation, attribute) in the text.

        `introduced` says where each entity first appears, in place of a search for its name.
        `headings` gives the relations' order, where a table's header does.
        """
        stated = {m[:4]: m for m in (Mention(*mention) for mention in mentions)}.values()
        found = {mention: _starts(text, mention) for mention in stated}
        claimed = Counter(starts[0] for starts in found.values() if len(starts) == 1)
        first = introduced or {m.entity: _first_mention(text, m) for m in stated}
        ordered = sorted((m for m in stated if found[m]), key=found.__getitem__)
        entities = tuple(sorted(first, key=first.__getitem__))
        relations = tuple(headings or dict.fromkeys(mention.relation for mention in ordered))
        facts = []
        for mention, starts in found.items():
            if len(starts) == 1 and claimed[starts[0]] == 1:
                cell = 1 + entities.index(mention.entity), 1 + relations.index(mention.relation)
                facts.append(Fact(starts[0], starts[0] + len(mention.attribute), cell))
            elif not skip_unclear:
                raise _unclear(mention, starts)
        if any(len(found[m]) != 1 and m.entity == entities[0] for m in stated):
            facts = []  # the first entity's facts set the relations' order, so it is unknown
        return cls(text, entities, relations, tuple(sorted(facts)), unit or text, condition)

    @classmethod
    def unlabelled(
        cls, text: str, entities: Sequence[str], attributes: Sequence[str | tuple[str, int]]
    ) -> "Discourse":
        """Only the words to look at, each alone or as (word, start). All get the cell 1, 1."""
        if (
            isinstance(entities, str)
            or isinstance(attributes, str)
            or not (entities and attributes)
        ):
            raise lb.LensError("Give a list of the text's entities, and a list of attributes.")
        first = {e: _first_mention(text, Mention(e, "", "", where="The call")) for e in entities}
        facts = []
        for given in attributes:
            word, start = (given, None) if isinstance(given, str) else given
            starts = _starts(text, Mention(entities[0], "", word, start, "The call"))
            if len(starts) != 1:
                raise lb.LensError(
                    f"{word!r} starts at {starts} in the text. Check its spelling, or give "
                    "one (attribute, start)."
                )
            facts.append(Fact(starts[0], starts[0] + len(word), (1, 1)))
        return cls(
            text, tuple(sorted(first, key=first.__getitem__)), ("",), tuple(sorted(facts)), text
        )

    @property
    def prompt(self) -> str:
        """What the model reads."""
        return OPENING + self.text

    def attribute(self, fact: Fact) -> str:
        return self.text[fact.start : fact.stop]

    def fact(self, cell: Cell) -> Fact:
        return next(fact for fact in self.facts if fact.cell == cell)

    def at(self, cells: Iterable[Cell] | None = None) -> lb.Positions:
        """The last token of each of these cells' attributes in the prompt, or of all of them."""
        facts = self.facts if cells is None else map(self.fact, cells)
        return lb.Joined([last_token(fact.start, fact.stop) for fact in facts])

    def with_attributes_swapped(self, one: Cell, other: Cell) -> "Discourse":
        a, b = self.fact(one), self.fact(other)
        return self._rewritten({a[:2]: self.attribute(b), b[:2]: self.attribute(a)})

    def with_names_swapped(self, one: int, other: int) -> "Discourse":
        names = list(self.entities)
        a, b = names[one - 1], names[other - 1]
        names[one - 1], names[other - 1] = b, a
        changes = {
            (start, start + len(old)): new
            for old, new in ((a, b), (b, a))
            for start in occurrences(self.text, old)
            if not any(fact.start <= start < fact.stop for fact in self.facts)
        }
        return replace(self._rewritten(changes), entities=tuple(names))

    def _rewritten(self, changes: Mapping[tuple[int, int], str]) -> "Discourse":
        def moved(offset: int) -> int:
            return offset + sum(
                len(new) - (b - a) for (a, b), new in changes.items() if b <= offset
            )

        text = self.text
        for (start, stop), new in sorted(changes.items(), reverse=True):
            text = text[:start] + new + text[stop:]
        facts = tuple(Fact(moved(fact.start), moved(fact.stop), fact.cell) for fact in self.facts)
        return replace(self, text=text, facts=facts)


def last_token(start: int, stop: int) -> lb.Span:
    """In a prompt, for these characters of its discourse."""
    return lb.Span(len(OPENING) + start, len(OPENING) + stop, last=True)


def occurrences(text: str, words: str) -> list[int]:
    """Where these whole words begin. At the start of a sentence, they may have gained a capital."""
    before = f"(?<!{SPACED})" if re.match(SPACED, words[0]) else ""
    after = f"(?!{SPACED})" if re.match(SPACED, words[-1]) else ""
    initial = re.escape(words[0] + words[0].upper()[0])
    pattern = f"{before}[{initial}]{re.escape(words[1:])}{after}"
    return [match.start() for match in re.finditer(pattern, text)]


def digest(*parts: Sequence[Discourse]) -> dict[str, str]:
    """For a result's provenance."""
    return lb.data_digest(parts)


def _starts(text: str, mention: Mention) -> list[int]:
    if not (mention.entity.strip() and mention.attribute.strip()):
        raise lb.LensError(f"{mention.where} has a blank entity or attribute. Fill it in.")
    if mention.start is None:
        return occurrences(text, mention.attribute)
    there = text[mention.start :][: len(mention.attribute)]
    if mention.start < 0 or there != mention.attribute:
        raise lb.LensError(
            f"{mention.where} says that {mention.attribute!r} starts at {mention.start}, where the "
            f"text has {there!r}. Count characters from 0."
        )
    return [mention.start]


def _first_mention(text: str, mention: Mention) -> int:
    if starts := occurrences(text, mention.entity):
        return starts[0]
    raise lb.LensError(
        f"{mention.where} has the entity {mention.entity!r}, which is not in its text. "
        "Spell it as the text does."
    )


def _unclear(mention: Mention, starts: Sequence[int]) -> lb.LensError:
    if not starts:
        problem = "is not in its text. Spell it as the text does"
    elif len(starts) == 1:
        problem = "another fact has too, and a token has only one cell. Delete one"
    else:
        places = ", ".join(map(str, starts[:5]))
        problem = f"occurs {len(starts)} times in its text. Give its `start` ({places})"
    return lb.LensError(
        f"{mention.where} has the attribute {mention.attribute!r}, which {problem}, or leave such "
        "facts out with skip_unclear=True (--skip-unclear)."
    )
