"""What the benchmark is made of: a concept draws a problem, and has a template for each form."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

FORMS = ("english", "chinese", "french", "python", "math", "steps")
LETTERS = "BCDEFGHJKLMNPQRSTUVWXYZ"  # A and I are words, and O looks like a digit

Problem = dict[str, Any]
"""The templates' slots, with the `answer` and a wrong one, the `foil`. Each is one character."""


@dataclass
class Draw:
    random: random.Random
    room: int = 1
    """Grows as the small problems are used up, so that new ones never run out."""

    def digit(self) -> int:
        return self.random.randint(2, 9)

    def number(self, largest: int) -> int:
        return self.random.randint(2, largest * self.room)

    def names(self, answer: str, foil: str) -> Problem:
        """Letters for the slots A to D. With more room, those that are not scored get numbers."""
        names = dict(zip("ABCD", self.random.sample(LETTERS, 4), strict=True))
        if self.room > 1:
            names |= {s: f"{names[s]}{self.number(1)}" for s in names if s not in (answer, foil)}
        return names | {"answer": names[answer], "foil": names[foil]}


@dataclass(frozen=True)
class Concept:
    """In a template, `$answer` stands once, and what comes before it is the question."""

    name: str
    draw: Callable[[Draw], Problem]
    english: str
    chinese: str
    french: str
    python: str
    math: str
    steps: str
