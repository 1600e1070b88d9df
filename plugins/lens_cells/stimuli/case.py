"""A question about one cell of a discourse, and its counterfactuals."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import Literal

import lens_binding as lb
from lens_cells.stimuli.discourse import Cell, Discourse, last_token

Query = Literal["analogy", "direct"]
LEAD = "\nBased on the context, "


@dataclass(frozen=True)
class Case:
    """An analogy shows the relation by another entity's attribute. A direct query names it."""

    discourse: Discourse
    cell: Cell
    query: Query = "analogy"

    @property
    def prompt(self) -> str:
        return self.discourse.prompt + "".join(text for text, _ in self._question())

    @property
    def answer(self) -> str:
        return self.spelled(self.cell)

    @property
    def example(self) -> Cell:
        return 2 if self.cell[0] == 1 else 1, self.cell[1]

    def spelled(self, cell: Cell) -> str:
        return " " + self.discourse.attribute(self.discourse.fact(cell))

    def rival(self, index: str) -> Cell:
        """The next cell along this index."""
        entity, relation = self.cell
        return (entity + 1, relation) if index == "entity" else (entity, relation + 1)

    def is_possible(self, usable: Set[Cell], indices: Iterable[str]) -> bool:
        """Whether its question and its counterfactuals mention only usable cells."""
        cases = [self, *(replace(self, cell=self.rival(index)) for index in indices)]
        examples = {case.example for case in cases if self.query == "analogy"}
        one_example = len({entity for entity, _ in examples}) <= 1
        return one_example and examples | {case.cell for case in cases} <= usable

    def counterfactual(self, index: str) -> "Case":
        """Two words of the context change places, and the same question asks for the rival.

        A direct query names its relation, so there the question has to change in their place.
        """
        discourse, rival = self.discourse, replace(self, cell=self.rival(index))
        if index == "entity":
            discourse = discourse.with_names_swapped(self.cell[0], rival.cell[0])
        elif self.query == "analogy":
            discourse = discourse.with_attributes_swapped(self.example, rival.example)
        return replace(rival, discourse=discourse)

    def query_token(self, index: str) -> lb.Positions:
        """The token of the question that says which entity, or which relation."""
        texts, roles = zip(*self._question(), strict=True)
        stop = len(self.discourse.text) + len("".join(texts[: roles.index(index) + 1]))
        return last_token(stop - 1, stop)

    def _question(self) -> list[tuple[str, str]]:
        names, (entity, relation) = self.discourse.entities, self.cell
        if self.query == "direct":
            asked = f"{LEAD}the {self.discourse.relations[relation - 1]}"
            return [(asked, "relation"), (f" of {names[entity - 1]}", "entity"), (" is", "")]
        shown = f"{LEAD}given like {names[self.example[0] - 1]} to{self.spelled(self.example)}"
        return [(shown, "relation"), (f", {names[entity - 1]}", "entity"), (" to", "")]
