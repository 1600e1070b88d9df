"""Which heads give an attribute its cell, and which look it up?"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import lens_binding as lb
from lens_cells.attributes import Attributes, band
from lens_cells.quiz import Quiz
from lens_cells.studies.base import ABLE_MODEL, QuizStudy, check_depth


@dataclass(frozen=True, kw_only=True)
class Trace(lb.TraceStudy, QuizStudy):
    """Trace the cells' subspace to the heads that write it and read it."""

    index: Literal["relation", "entity"] = "relation"
    """Along which an attribute is moved."""
    depth: float = 0.6
    """Of the subspace, as a share of the model's."""
    rank: int = 5
    n_fit: int = 24
    """How many cases fit the subspace and choose the heads."""
    n_test: int = 24
    draws: int = 2

    default_model: ClassVar[str] = ABLE_MODEL
    presets: ClassVar[lb.Presets] = {
        "tiny": {"depth": 0.4, "rank": 2, "n_fit": 4, "n_test": 2, "top": 2, "draws": 1}
    }

    def check(self) -> None:
        self.require(rank=1, n_fit=2, n_test=1)
        check_depth(self.depth)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        sizes, layers = (self.n_fit, self.n_test), band(lens, self.depth, self.depth)
        fit, test = (
            self.quiz(lens, pool, size, rivals=[self.index])
            for pool, size in zip(self.pools(*sizes), sizes, strict=True)
        )
        [subspace] = Attributes.read(lens, fit.discourses, layers).subspaces(
            lens, layers, self.rank
        )
        return self.confirm(
            lens,
            subspace,
            self._moved(fit),
            self._moved(test),
            name="the cells' subspace",
            note=f"The attribute of the next {self.index} is given the coordinates that it has "
            "when it stands in the cell that is asked about.",
        )

    def _moved(self, quiz: Quiz) -> lb.Aligned:
        """The rival and the answer change places, and the rival's token is followed."""
        swapped, before, after = [], [], []
        for case in quiz.cases:
            rival = case.rival(self.index)
            discourse = case.discourse.with_attributes_swapped(case.cell, rival)
            swapped.append(replace(case, discourse=discourse).prompt)
            before.append(case.discourse.at([rival]))
            after.append(discourse.at([case.cell]))
        prompts = [case.prompt for case in quiz.cases]
        pairs = lb.Pairs(swapped, prompts, quiz.tokens(self.index), quiz.tokens(), quiz.units)
        return lb.Aligned(pairs, lb.Each(before), lb.Each(after))
