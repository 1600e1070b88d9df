"""Questions about a discourse, and what the model answers.

An attribute is scored by its first token. A case is used only if that token belongs to no other
attribute of its discourse, so the score never mistakes one answer for another.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lens_binding as lb
from lens_cells.stimuli.discourse import INDICES, Cell, Discourse, last_token

Query = Literal["analogy", "direct"]
LEAD = "\nBased on the context, "
SMALLEST_MARGIN = 0.05  # of probability or accuracy
SMALLER = "Try a smaller grid (--entities 2 --relations 2 --query direct) or a larger model."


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

    def needs(self, indices: Iterable[str]) -> set[Cell]:
        """The cells that its question and its counterfactuals mention."""
        cases = [self, *(replace(self, cell=self.rival(index)) for index in indices)]
        return {c.cell for c in cases} | {c.example for c in cases if self.query == "analogy"}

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


@dataclass(frozen=True)
class Quiz:
    cases: Sequence[Case]
    prompts: Sequence[lb.Prompt]
    first_tokens: Sequence[Sequence[int]]
    """Of each case's attributes, in the order of its facts."""

    @classmethod
    def of(
        cls,
        lens: lb.Lens,
        discourses: Sequence[Discourse],
        query: Query,
        cells: Iterable[Cell] | None = None,
        *,
        rivals: Sequence[str] = (),
        seed: int = 0,
    ) -> "Quiz":
        """One case a discourse: about the cell given for it or else a random one, with `rivals`."""
        rng, cases, first_tokens = random.Random(seed), [], []
        wanted: Iterable[Cell | None] = itertools.repeat(None) if cells is None else cells
        for discourse, cell in zip(discourses, wanted, strict=False):
            tokens = _first_tokens(lens, discourse)
            usable = _usable_cells(lens, discourse, tokens)
            candidates = [Case(discourse, c, query) for c in sorted(usable) if cell in (None, c)]
            if possible := [case for case in candidates if case.needs(rivals) <= usable]:
                cases.append(rng.choice(possible))
                first_tokens.append(tokens)
        if not cases:
            raise lb.LensError(
                f"No discourse of a split has the cells that its {query} query needs, each with "
                "one attribute that begins unlike the others. Give fuller grids, or other queries."
            )
        return cls(cases, lens.tokenise([case.prompt for case in cases]), first_tokens)

    @property
    def discourses(self) -> list[Discourse]:
        return [case.discourse for case in self.cases]

    @property
    def units(self) -> list[str]:
        return [case.discourse.unit for case in self.cases]

    def slots(self, index: str | None = None) -> list[int]:
        """Which of its facts is each case's answer or, given an index, its rival."""
        cells = (case.cell if index is None else case.rival(index) for case in self.cases)
        return [d.facts.index(d.fact(cell)) for d, cell in zip(self.discourses, cells, strict=True)]

    def tokens(self, index: str | None = None) -> list[int]:
        return [row[slot] for row, slot in zip(self.first_tokens, self.slots(index), strict=True)]

    def ask(self, lens: lb.Lens, variants: Iterable[Any]) -> "Answers":
        """Under no edit, and then under each variant."""
        tokens = pad_sequence([torch.tensor(row) for row in self.first_tokens], batch_first=True)

        def attributes_and_best(logits: Tensor, examples: Tensor) -> Tensor:
            p = logits.softmax(-1)
            return torch.cat([p.gather(1, tokens.to(p.device)[examples]), p.amax(1, True)], dim=1)

        values = lens.scan(self.prompts, [[], *variants], metric=attributes_and_best).values
        return Answers(self, values[..., :-1], values[..., -1])


@dataclass(frozen=True)
class Answers:
    """Variant 0 is the unedited run."""

    quiz: Quiz
    attributes: Float[np.ndarray, "case variant fact"]
    best: Float[np.ndarray, "case variant"]

    def probability(self, index: str | None = None) -> Float[np.ndarray, "case variant"]:
        """Of the answer or, given an index, of its rival."""
        return self.attributes[np.arange(len(self.best)), :, self.quiz.slots(index)]

    def is_top(self, index: str | None = None) -> Float[np.ndarray, "case variant"]:
        """Over the whole vocabulary."""
        return (self.probability(index) == self.best).astype(np.float64)

    def bystanders(self, index: str) -> Float[np.ndarray, "case variant"]:
        """The mean probability of the other attributes in line with the answer and its rival."""
        fixed, means = 1 - INDICES.index(index), np.zeros_like(self.best)
        for row, case in enumerate(self.quiz.cases):
            others = [
                slot
                for slot, (*_, cell) in enumerate(case.discourse.facts)
                if cell[fixed] == case.cell[fixed] and cell not in (case.cell, case.rival(index))
            ]
            means[row] = self.attributes[row][:, others].sum(1) / max(1, len(others))
        return means

    def judge(self, evidence: Sequence[lb.Evidence], seed: int) -> tuple[tuple[lb.Claim, ...], str]:
        """The claims, led by whether the model does the task, and a sentence that says so."""
        able, *rest = lb.judge([self._competence(), *evidence], seed)
        opening = f"Clean accuracy is {able.value:.0%} on {able.n} test cases."
        if able.verdict == "supported":
            return (able, *rest), opening
        doubt = "cannot do" if able.verdict == "not supported" else "is not shown to do"
        caveat = f"The model {doubt} this task, so"
        rest = [
            claim
            if claim.rung == "decodable"
            else replace(claim, statement=f"{claim.statement} ({caveat} this says little.)")
            for claim in rest
        ]
        return (able, *rest), f"{opening} {caveat} edits to it say little. {SMALLER}"

    def _competence(self) -> lb.Evidence:
        def guess(fixed: int) -> list[float]:
            return [
                1 / sum(fact.cell[fixed] == case.cell[fixed] for fact in case.discourse.facts)
                for case in self.quiz.cases
            ]

        # Where an index has one value, knowing the other is the whole task, and no mere guess.
        guesses = {"guessing the relation": guess(0), "guessing the entity": guess(1)}
        blind = [1 / max(2, len(discourse.facts)) for discourse in self.quiz.discourses]
        return lb.Evidence(
            statement="The model does the task: it answers better than by one index and a guess.",
            rung="decodable",
            measure="clean accuracy",
            values=self.is_top()[:, 0],
            controls={name: np.where(np.equal(p, 1), blind, p) for name, p in guesses.items()},
            units=self.quiz.units,
            min_margin=2 * SMALLEST_MARGIN,
        )


def _first_tokens(lens: lb.Lens, discourse: Discourse) -> list[int]:
    stem, *followed = lens.tokenise(
        ["is", *(f"is {discourse.attribute(f)}" for f in discourse.facts)]
    )
    return [prompt.ids[len(stem)] for prompt in followed]


def _usable_cells(lens: lb.Lens, discourse: Discourse, tokens: Sequence[int]) -> set[Cell]:
    token_counts, cell_counts = Counter(tokens), Counter(fact.cell for fact in discourse.facts)
    return {
        fact.cell
        for fact, token in zip(discourse.facts, tokens, strict=True)
        if token_counts[token] == cell_counts[fact.cell] == 1 and lens.decode([token]).strip()
    }
