"""What the studies share: where their discourses come from, and how they are split."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import lens_binding as lb
from lens_cells.quiz import Answers, Quiz
from lens_cells.stimuli.case import Query
from lens_cells.stimuli.discourse import Discourse
from lens_cells.stimuli.files import read_discourses
from lens_cells.stimuli.generator import Design, Form
from lens_cells.stimuli.vocabulary import CITIES, NAMES

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GENERATOR_ONLY = ("context", "variant", "entities", "relations", "filler", "gap", "mask")
SPARE = 4  # discourses generated for each one wanted, since some have no usable case
ABLE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def published(value: float, note: str) -> lb.Published:
    return lb.Published(value, "Llama-3-8B-Instruct", f"Dai, Heinzerling and Inui; {note}")


@dataclass(frozen=True, kw_only=True)
class DiscourseStudy(Design, lb.Study):
    data: lb.Data = None
    """Your own discourses, in place of generated ones: a table with the columns text, entity,
    relation, attribute and maybe start and group; the CBR authors' JSON Lines; or Re-DocRED."""
    skip_unclear: bool = False
    """Leave out attributes that are missing from their text or occur twice, and do not refuse."""

    default_model: ClassVar[str] = SMALL_MODEL
    check_words: ClassVar[Collection[str]] = (*NAMES, *CITIES)

    def check(self) -> None:
        self.require(entities=2, relations=2, filler=0, gap=1)
        self.check_design()
        if self.data is None:
            return
        for field in fields(self):
            if field.name in GENERATOR_ONLY and getattr(self, field.name) != field.default:
                raise lb.LensError(
                    f"`{field.name}` shapes generated discourses, and not your data. Leave it out."
                )
        lb.split([discourse.unit for discourse in self.own_discourses()], [1, 1, 1])

    def unused(self) -> list[str]:
        if self.data is None:
            return ["skip_unclear"]
        chosen = self.order != "random"
        return [*GENERATOR_ONLY, "n", *([] if chosen else ["order"])]

    def own_discourses(self, forms: Sequence[str] = ()) -> list[Discourse]:
        order = "canonical" if self.order == "random" else self.order
        return read_discourses(
            self.data, forms=forms or [self.form], order=order, skip_unclear=self.skip_unclear
        )

    def splits(self, *sizes: int) -> list[list[Discourse]]:
        """Generated in these numbers, or the user's in these proportions. The last is the test."""
        if self.data is None:
            return generate_splits(self, sizes, self.seed)
        own = self.own_discourses()
        return lb.split_rows(own, sizes, self.seed, [discourse.unit for discourse in own])


@dataclass(frozen=True, kw_only=True)
class QuizStudy(DiscourseStudy):
    """A study that edits the model while it answers questions."""

    form: Form = "table"
    """Small models answer best about tables."""
    query: Query = "analogy"
    """An analogy shows the relation by another entity's attribute. A direct query names it."""

    def pools(self, *sizes: int) -> list[list[Discourse]]:
        """Splits from which to take up to these many discourses."""
        return self.splits(*(SPARE * size for size in sizes))

    def quiz(self, lens: lb.Lens, pool: Sequence[Discourse], size: int, **options: Any) -> Quiz:
        return Quiz.of(lens, pool, self.query, limit=size, seed=self.seed, **options)

    def verdicts(
        self, answers: Answers, evidence: Sequence[lb.Evidence], note: str
    ) -> dict[str, Any]:
        """A result's claims and summary, both led by whether the model does the task."""
        can_shrink = self.data is None and (self.entities, self.relations) != (2, 2)
        smaller = "a smaller grid (--entities 2 --relations 2) or " * can_shrink
        claims, competence = answers.judge(evidence, self.seed, f"Try {smaller}a larger model.")
        if self.data is None and self.variant == "plain":
            note += " In the plain variant a cell is also a place, so an edit may act on either."
        example = answers.quiz.cases[0].prompt[-600:]
        return {"claims": claims, "summary": f"{competence}\n{note}\nA test case:\n{example}"}


def generate_splits(design: Design, sizes: Sequence[int], seed: int) -> list[list[Discourse]]:
    """The last part shares no name and no attribute with the others."""
    seen = iter(design.generate(sum(sizes[:-1]), seed, half=0))
    parts = [[next(seen) for _ in range(size)] for size in sizes[:-1]]
    return [*parts, design.generate(sizes[-1], seed, half=1)]


def three_ways(n: int) -> tuple[int, int, int]:
    """Training, validation and test sizes."""
    return n - n // 6 - n // 4, n // 6, n // 4


def check_depth(*shares: float | int) -> None:
    if not shares or [0, *shares, 1] != sorted([0, *shares, 1]):
        raise lb.LensError(
            f"The depths are {shares}. Give shares of the model's depth, in order, from 0 to 1."
        )
