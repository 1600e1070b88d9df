"""What the studies share: their pairs, half to find things on and half to confirm them."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import lens_binding as lb
from lens_circuits.known import known_roles
from lens_circuits.tasks import TASKS


@dataclass(frozen=True)
class PairStudy(lb.Study):
    task: Literal["ioi", "greater-than", "induction"] = "ioi"
    """The built-in task, unless data is given."""
    data: lb.Data = None
    """Your own pairs: a table with the columns clean, corrupt, answer, foil and maybe group."""
    n: int = 120
    """How many pairs a built-in task makes. Half are for finding and half for confirming."""
    _: KW_ONLY
    align: Literal["exact", "end"] = "exact"
    """Refuse pairs of unequal token length, or match their ends."""
    chat: bool = False
    """Send each prompt as a user's message in the model's chat template."""
    verbatim: bool = False
    """Keep the spaces between a table's prompts and answers as typed."""

    def check(self) -> None:
        self.require(n=2)
        if self.data is not None:
            lb.split(self._own_pairs().units(), [1, 1])

    def unused(self) -> list[str]:
        return ["align", "verbatim"] if self.data is None else ["task", "n"]

    def pairs(self, lens: lb.Lens) -> lb.Pairs:
        pairs = (
            TASKS[self.task](lens, self.n, self.seed) if self.data is None else self._own_pairs()
        )
        pairs = pairs.map(lens.chat) if self.chat else pairs
        lens.check(pairs)
        return pairs

    def halves(self, pairs: lb.Pairs) -> list[lb.Pairs]:
        return [pairs[rows] for rows in lb.split(pairs.units(), [1, 1], self.seed)]

    def roles(self, lens: lb.Lens) -> dict[str, str]:
        return known_roles(lens, self.task) if self.data is None else {}

    def _own_pairs(self) -> lb.Pairs:
        if isinstance(self.data, lb.Pairs):
            return self.data if self.align == "exact" else replace(self.data, align=self.align)
        return lb.Pairs.read(self.data, align=self.align, verbatim=self.verbatim or self.chat)
