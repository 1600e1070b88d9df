"""What the studies share: where their discourses come from, and how they are split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import lens_binding as lb
from lens_cells.quiz import Query
from lens_cells.stimuli.discourse import Discourse
from lens_cells.stimuli.files import read_discourses
from lens_cells.stimuli.generator import Design, Form

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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

    def check(self) -> None:
        self.require(entities=2, relations=2, filler=0, gap=1)
        self.check_design()
        if self.data is not None:
            lb.split([discourse.unit for discourse in self.own_discourses()], [1, 1, 1])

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
        parts = lb.split([discourse.unit for discourse in own], sizes, self.seed)
        return [[own[index] for index in part] for part in parts]


@dataclass(frozen=True, kw_only=True)
class QuizStudy(DiscourseStudy):
    """A study that edits the model while it answers questions."""

    form: Form = "table"
    """Small models answer best about tables."""
    query: Query = "analogy"
    """An analogy shows the relation by another entity's attribute. A direct query names it."""


def generate_splits(design: Design, sizes: Sequence[int], seed: int) -> list[list[Discourse]]:
    """The last part shares no name and no attribute with the others."""
    seen = iter(design.generate(sum(sizes[:-1]), seed, half=0))
    parts = [[next(seen) for _ in range(size)] for size in sizes[:-1]]
    return [*parts, design.generate(sizes[-1], seed, half=1)]


def three_ways(n: int) -> tuple[int, int, int]:
    """Training, validation and test sizes."""
    return n - n // 6 - n // 4, n // 6, n // 4


def check_depth(*shares: float | int) -> None:
    if not shares or not all(0 <= share <= 1 for share in shares):
        raise lb.LensError(f"The depths are {shares}. Give shares of the model's depth, 0 to 1.")
