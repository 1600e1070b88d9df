"""Seeded discourses on a grid of entities and relations."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import lens_binding as lb
from lens_cells.stimuli import vocabulary as words
from lens_cells.stimuli.discourse import Discourse
from lens_cells.stimuli.vocabulary import CONTEXTS, Relation

ContextName = Literal["country", "city", "object", "job", "relation"]
Form = Literal["template", "table", "story"]
Variant = Literal["plain", "shuffled", "ablated", "separated", "interleaved"]
Order = Literal["random", "canonical", "permuted", "replaced"]
MAX_CELLS = 2000


class Statement(NamedTuple):
    entity: str
    relation: Relation
    attribute: str


Sentence = Sequence[Statement] | str
"""Statements about one entity, or filler."""


@dataclass(frozen=True, kw_only=True)
class Design:
    context: ContextName = "city"
    """What the discourses are about."""
    form: Form = "template"
    """Fixed sentences, a table, or varied prose."""
    variant: Variant = "plain"
    """shuffled: later entities' facts are reordered. ablated: a third of them are left out.
    separated: filler divides each entity's facts. interleaved: after a roll call, all are mixed."""
    entities: int = 3
    """How many each discourse is about."""
    relations: int = 4
    """How many facts each entity has."""
    order: Order = "random"
    """Of the relations. Only with "random", which differs by discourse, does a relation's meaning
    not give its index away. "replaced" uses other relations."""
    filler: int = 0
    """How many unrelated sentences to scatter through each discourse."""
    gap: int = 1
    """How many sentences divide an entity's facts in the separated variant."""
    mask: str = ""
    """Which facts are stated, a row for each entity, as in 1111/1010/0101."""

    def check_design(self) -> None:
        choices = {"context": ContextName, "form": Form, "variant": Variant, "order": Order}
        for name, kind in choices.items():
            if getattr(self, name) not in get_args(kind):
                raise lb.unknown(name, getattr(self, name), get_args(kind))
        if min(self.entities, self.relations) < 1 or self.entities * self.relations > MAX_CELLS:
            raise lb.LensError(
                f"The grid is {self.entities} × {self.relations}. Give 1 to {MAX_CELLS} cells."
            )
        rows = self.mask.split("/")
        fits = [len(row) == self.relations and "1" in row and not row.strip("01") for row in rows]
        if self.mask and fits != [True] * self.entities:
            raise lb.LensError(
                f"The mask {self.mask!r} does not fit. Give {self.entities} rows of "
                f"{self.relations} digits, 0 or 1, with a 1 in each and / between them."
            )

    def generate(self, n: int, seed: int = 0, *, half: int | None = None) -> list[Discourse]:
        """With `half` as 0 or 1, only that half of the vocabulary is used."""
        self.check_design()
        rng, context = random.Random(f"{seed} {half}"), CONTEXTS[self.context]
        size = self.entities * (1 + self.relations)
        names, values = (_pool(pool, half, size) for pool in (context.entities, context.attributes))
        discourses = []
        for _ in range(n):
            entities = rng.sample(names, self.entities)
            free = [value for value in values if value not in entities]
            attributes = iter(rng.sample(free, size - self.entities))
            relations = self._relations(rng)
            grid = [[Statement(e, r, next(attributes)) for r in relations] for e in entities]
            discourses.append(self.write(grid, rng))
        return discourses

    def write(self, grid: Sequence[Sequence[Statement]], rng: random.Random) -> Discourse:
        """A discourse that states these rows, one for each entity."""
        rows = self._kept(grid, rng)
        sentences = list(self._sentences(rows, rng))
        for _ in range(self.filler):
            sentences.insert(rng.randrange(len(sentences)), rng.choice(words.FILLER))
        if self.form == "table":
            parts = self._table(sentences, [statement.relation for statement in grid[0]])
        else:
            parts = [s if isinstance(s, str) else self._prose(s, rng) for s in sentences]
        if self.variant == "interleaved":
            subjects = [CONTEXTS[self.context].subject.format(row[0].entity) for row in grid]
            parts.insert(0, f"This is about {_listed(subjects)}.")
        if self.form == "story":
            parts = [rng.choice(words.STORY_OPENINGS), *parts, rng.choice(words.STORY_ENDINGS)]
        text = ("\n" if self.form == "table" else " ").join(filter(None, parts))
        unit = " ".join(statement.attribute for row in grid for statement in row)
        headings = [s.relation.noun for s in grid[0]] if self._has_columns else None
        facts = [(e, r.noun, a) for row in rows for e, r, a in row]
        return Discourse.of(text, facts, unit=unit, headings=headings)

    @property
    def _has_columns(self) -> bool:
        """The other variants would not show in a table with a column for each relation."""
        return self.form == "table" and self.variant in ("plain", "ablated")

    def _relations(self, rng: random.Random) -> list[Relation]:
        known, count = CONTEXTS[self.context].relations, self.relations
        known = known[4:] if self.order == "replaced" else known
        chosen = [*known, *map(words.made_up_relation, range(count))][:count]
        if self.order == "permuted":
            return chosen[1::2] + chosen[::2]
        return rng.sample(chosen, count) if self.order == "random" else chosen

    def _kept(
        self, grid: Sequence[Sequence[Statement]], rng: random.Random
    ) -> list[list[Statement]]:
        masks = self.mask.split("/") if self.mask else ["1" * len(row) for row in grid]
        rows = [
            list(itertools.compress(row, map(int, mask)))
            for row, mask in zip(grid, masks, strict=True)
        ]
        for row in rows[1:]:  # the first entity fixes the relations' indices
            if self.variant == "shuffled":
                rng.shuffle(row)
            for _ in range((len(row) + 1) // 3 if self.variant == "ablated" else 0):
                row.pop(rng.randrange(len(row)))
        return rows

    def _sentences(self, rows: list[list[Statement]], rng: random.Random) -> Iterator[Sentence]:
        if self.variant == "interleaved":
            statements = [[statement] for row in rows for statement in row]
            yield from rng.sample(statements, len(statements))
            return
        for row in rows:
            cut = len(row)
            if self.variant == "separated":
                cut = (len(row) + 1) // 2
            elif self.form == "story":
                cut = rng.randint(1, len(row))
            yield row[:cut]
            if row[cut:]:
                yield from rng.choices(words.FILLER, k=self.gap * (self.variant == "separated"))
                yield row[cut:]

    def _prose(self, statements: Sequence[Statement], rng: random.Random) -> str:
        varied = self.form == "story"
        clauses = [
            (rng.choice(relation.phrases) if varied else relation.phrases[0]).format(attribute)
            for _, relation, attribute in statements
        ]
        subject = CONTEXTS[self.context].subject.format(statements[0].entity)
        sentence = f"{rng.choice(words.STORY_LINKS) * varied}{subject} {_listed(clauses)}."
        return sentence[0].upper() + sentence[1:]

    def _table(self, sentences: Sequence[Sentence], columns: Sequence[Relation]) -> list[str]:
        """A row for each entity, or else for each fact."""
        wide = self._has_columns
        headings = [relation.noun for relation in columns] if wide else ["relation", "value"]
        lines = [_row("name", *headings)]
        for sentence in sentences:
            if isinstance(sentence, str):
                lines.append(sentence)
            elif wide:
                cells = {relation: attribute for _, relation, attribute in sentence}
                lines.append(_row(sentence[0].entity, *(cells.get(r, "-") for r in columns)))
            else:
                lines += [
                    _row(entity, relation.noun, value) for entity, relation, value in sentence
                ]
        return lines


def _pool(known: list[str], half: int | None, size: int) -> list[str]:
    def share(pool: list[str]) -> list[str]:
        # In twos, since names alternate between women's and men's.
        return [word for index, word in enumerate(pool) if half in (None, index // 2 % 2)]

    real = share(known)
    return real if len(real) >= size else (real + share(words.MADE_UP))[:size]


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
