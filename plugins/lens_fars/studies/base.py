"""What the studies share: their texts and their rank."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import lens_binding as lb
from lens_fars.benchmark.generator import DOMAINS, FORMS, generate
from lens_fars.crossfit import checked_rank
from lens_fars.reading import spaced_layers
from lens_fars.subspaces import Finder, finders
from lens_fars.texts import FOLDS, LIMITS, Texts

MOST_INSTANCES = LIMITS["texts"] // (len(FORMS) * sum(map(len, DOMAINS.values())))


def published(value: float, model: str, note: str) -> lb.Published:
    return lb.Published(value, model, f"Yuan and Su; {note}")


@dataclass(frozen=True, kw_only=True)
class FormStudy(lb.Study):
    data: lb.Data = None
    """Your own texts: a table with the columns text, concept, form and instance, and maybe domain,
    question, answer and foil."""
    instances: int = 3
    """How many problems of each concept to generate."""
    rank: int | None = None
    """By default the paper's 10, or as many as your concepts allow."""

    default_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-360M-Instruct"

    @cached_property
    def texts(self) -> Texts:
        return Texts.read(generate(self.instances, self.seed) if self.data is None else self.data)

    @cached_property
    def chosen_rank(self) -> int:
        return checked_rank(self.texts, self.rank)

    def finders(self) -> dict[str, Finder]:
        return finders(self.chosen_rank, self.seed)

    def check(self) -> None:
        self.require(instances=FOLDS, rank=1)
        if self.instances > MOST_INSTANCES:
            raise lb.LensError(f"instances is {self.instances}. Give at most {MOST_INSTANCES}.")
        self.finders()

    def unused(self) -> list[str]:
        return [] if self.data is None else ["instances"]

    def describe(self) -> str:
        counts = len(self.texts), len(self.texts.concept_names), len(self.texts.form_names)
        return "{:,} texts: {} concepts in {} forms.".format(*counts)


@dataclass(frozen=True, kw_only=True)
class EditStudy(FormStudy):
    layers: tuple[int, ...] = ()
    """Which layers to edit, one at a time. By default four, evenly spaced."""

    def edited_layers(self, lens: lb.Lens) -> list[int]:
        return sorted(set(self.layers)) or spaced_layers(lens, 4)
