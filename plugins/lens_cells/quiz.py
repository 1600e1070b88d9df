"""A set of cases, and what the model answers.

An attribute is scored by its first token. A case is used only if that token belongs to no other
attribute of its discourse, so the score never mistakes one answer for another.
"""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_cells.stimuli.case import Case, Query
from lens_cells.stimuli.discourse import INDICES, Cell, Discourse

ByCase = Float[np.ndarray, " case"]
SMALLEST_MARGIN = 0.05  # of probability or accuracy


@dataclass(frozen=True)
class Quiz:
    cases: Sequence[Case]
    prompts: Sequence[lb.Prompt]
    first_tokens: Sequence[Sequence[int]]
    """Of each case's attributes, in the order of its facts."""
    forced_choice: bool = False
    """Score among the discourse's attributes, and not over the whole vocabulary."""

    @classmethod
    def of(
        cls,
        lens: lb.Lens,
        discourses: Sequence[Discourse],
        query: Query,
        cell: Cell | None = None,
        *,
        rivals: Sequence[str] = (),
        limit: int | None = None,
        seed: int = 0,
    ) -> "Quiz":
        """A case for each discourse that has one: about `cell`, or else about all cells evenly."""
        rng, first_tokens = random.Random(seed), []
        cases: list[Case] = []
        asked: Counter[Cell] = Counter()
        for discourse in discourses:
            tokens = _first_tokens(lens, discourse)
            usable = _usable_cells(lens, discourse, tokens)
            candidates = [Case(discourse, c, query) for c in sorted(usable) if cell in (None, c)]
            if possible := [case for case in candidates if case.is_possible(usable, rivals)]:
                cases.append(min(possible, key=lambda case: (asked[case.cell], rng.random())))
                asked[cases[-1].cell] += 1
                first_tokens.append(tokens)
            if len(cases) == limit:
                break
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

    def ask(self, lens: lb.Lens, variants: Iterable[tuple[Hashable, Any]] = ()) -> "Answers":
        """With no edit, and under each (label, recipes). Variants with one label are averaged."""
        most = max(map(len, self.first_tokens))
        tokens = torch.tensor([[*row, *[row[0]] * (most - len(row))] for row in self.first_tokens])

        def attributes_and_best(logits: Tensor, examples: Tensor) -> Tensor:
            own = tokens.to(logits.device)[examples]
            if self.forced_choice:
                logits = logits + torch.full_like(logits, -torch.inf).scatter(1, own, 0.0)
            p = logits.softmax(-1)
            return torch.cat([p.gather(1, own), p.amax(1, keepdim=True)], dim=1)

        labels, recipes = zip((None, []), *variants, strict=True)
        values = lens.scan(self.prompts, recipes, metric=attributes_and_best).values
        runs = {label: values[:, [other == label for other in labels]] for label in labels}
        return Answers(self, runs)


@dataclass(frozen=True)
class Answers:
    """Each method takes a variant's label, or None for no edit, and gives a value for each case."""

    quiz: Quiz
    runs: Mapping[Hashable, np.ndarray]
    """(case, draw, fact): each attribute's probability, and last that of the likeliest token."""

    def probability(self, label: Hashable = None, rival: str | None = None) -> ByCase:
        """Of the answer or, given an index, of its rival."""
        return self._of(label, rival).mean(1)

    def is_top(self, label: Hashable = None, rival: str | None = None) -> ByCase:
        return (self._of(label, rival) == self.runs[label][..., -1]).mean(1)

    def bystanders(self, label: Hashable, rival: str) -> ByCase:
        """The mean probability of the other attributes in line with the answer and its rival."""
        slots = (_in_line(case, rival, but=case.rival(rival)) for case in self.quiz.cases)
        return _mean_at(self.runs[label].mean(1), slots)

    def judge(
        self, evidence: Sequence[lb.Evidence], seed: int, advice: str = "Try a larger model."
    ) -> tuple[tuple[lb.Claim, ...], str]:
        """The claims, led by whether the model does the task, and a sentence that says so."""
        claims = able, *_ = lb.judge_task([self._competence(), *evidence], seed)
        summary = f"Clean accuracy is {able.value:.0%} on {able.n} test cases."
        if able.verdict != "supported":
            summary += f" That does not show that it does the task, so edits say little. {advice}"
        return claims, summary

    def _of(self, label: Hashable, rival: str | None) -> Float[np.ndarray, "case draw"]:
        return self.runs[label][np.arange(len(self.quiz.cases)), :, self.quiz.slots(rival)]

    def _competence(self) -> lb.Evidence:
        """A model that ignored an index would give each attribute along it equally often."""
        unedited = self.runs[None][:, 0]
        lines = {
            index: [
                _in_line(c, index, but=c.example if c.query == "analogy" else None)
                for c in self.quiz.cases
            ]
            for index in INDICES
        }
        said = unedited == unedited[:, -1:]
        mistakes = {f"a wrong {index}'s attribute": _mean_at(said, lines[index]) for index in lines}
        guess = [1 / (1 + max(1, *map(len, both))) for both in zip(*lines.values(), strict=True)]
        return lb.Evidence(
            statement="The model does the task, and heeds both the entity and the relation.",
            rung="decodable",
            measure="clean accuracy",
            values=self.is_top(),
            controls={**mistakes, "a guess within its row or column": guess},
            units=self.quiz.units,
            min_margin=2 * SMALLEST_MARGIN,
        )


def _in_line(case: Case, index: str, but: Cell | None) -> list[int]:
    """Which of its facts differ from the answer in this index alone."""
    fixed = 1 - INDICES.index(index)
    return [
        slot
        for slot, (*_, cell) in enumerate(case.discourse.facts)
        if cell[fixed] == case.cell[fixed] and cell not in (case.cell, but)
    ]


def _mean_at(values: np.ndarray, slots: Iterable[list[int]]) -> ByCase:
    return np.array([row[s].sum() / max(1, len(s)) for row, s in zip(values, slots, strict=True)])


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
