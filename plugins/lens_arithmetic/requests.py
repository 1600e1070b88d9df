"""Requests for the calculator, and hard negatives on which it must stay silent.

In a template, <x|y> is a choice. {a} and {b} are the operands, {n} any other number, {d} a small
one and {dec} a decimal. {expr} and {task} name an operation, as a noun and as an order; those and
the other words are in words.toml. A split is a file or a folder of files, and may add words of its
own under the same headings.

Templates are listed under the operation that they ask for: "any" takes every operation, "quoting"
mentions one without asking for it, and "none" has none.
"""

import hashlib
import random
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lens_arithmetic.calculator import LARGEST, OPERATIONS, Call

Split = Literal["training", "validation", "test"]
Numbers = Callable[[random.Random, bool], int]
"""Draws a number, given whether a space comes before it."""
Lists = Mapping[str, Mapping[str, Sequence[str]]]

TEMPLATES = Path(__file__).parent / "templates"
CHOICE, SLOT = re.compile(r"<([^<>]*)>"), re.compile(r"\{(\w+)\}")
SENTENCE_START = re.compile(r"(?:^|(?<=[.?!] ))[a-z]")
OTHER_WORK = ("other operation", "several steps")
HARDEST = (*OTHER_WORK, "quoted", "told not to", "statements", "other word problems")
SPOILERS: dict[str, Callable[[random.Random, int], str]] = {
    "decimals": lambda rng, n: (
        f"{rng.choice([0, n % 10, n])}.{rng.randrange(1, 10 ** rng.randint(1, 3))}"
    ),
    "signs": lambda rng, n: f"-{n or 1}",
    "too large": lambda rng, n: str(rng.randrange(LARGEST + 1, 10 ** rng.randint(5, 8))),
    "separators": lambda rng, n: f"{rng.randint(1, 99)},{n % 1000:03}",
    "fractions": lambda rng, n: f"{rng.randint(1, 20)}/{2 + n % 100}",
}


class Operand(NamedTuple):
    start: int
    stop: int
    is_whole: bool = True


@dataclass(frozen=True)
class Request:
    text: str
    call: Call | None
    """What the calculator should be asked, or None if it should stay silent."""
    category: str
    template: str
    operands: tuple[Operand, ...] = ()
    """Where a and b are, if that is known."""
    op: str | None = None
    """The operation that it asks for, even if its operands are not fit for the calculator."""


def any_length(rng: random.Random, spaced: bool) -> int:
    """One to four digits, the longer ones more often."""
    digits = rng.choice([1, 2, 2, 3, 3, 4, 4, 4])
    return rng.randrange(10 ** (digits - 1) if digits > 1 else 0, 10**digits)


def generate(
    split: Split, positives: int, negatives: int, seed: int = 0, numbers: Numbers = any_length
) -> list[Request]:
    """The operations take turns, as do the kinds of negative: in training, the hardest thrice."""
    rng, templates = random.Random(f"{split} {seed}"), _merged([_read("words"), _read(split)])
    words = {heading: templates.pop(heading) for heading in _read("words")}
    writer = _Writer(rng, numbers, templates, words)
    operations, silent = list(OPERATIONS), writer.silent_categories()
    if split == "training":
        silent += 2 * HARDEST
    requests = [
        *(writer.positive(operations[n % len(operations)]) for n in range(positives)),
        *(writer.negative(silent[n % len(silent)]) for n in range(negatives)),
    ]
    if split == "training":
        return [replace(request, text=_retyped(request.text, rng)) for request in requests]
    return requests


@cache
def kinds_of_silence() -> list[str]:
    return sorted({request.category for request in generate("training", 0, 100) if not request.op})


def templates_digest(split: Split) -> str:
    return hashlib.sha256(repr([_read(split), _read("words")]).encode()).hexdigest()


@cache
def _read(name: str) -> dict[str, Any]:
    files = sorted([*TEMPLATES.glob(f"{name}.toml"), *TEMPLATES.glob(f"{name}/*.toml")])
    return _merged(tomllib.loads(file.read_text(encoding="utf-8")) for file in files)


def _merged(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for table in tables:
        for heading, lists in table.items():
            for name, listed in lists.items():
                merged.setdefault(heading, {}).setdefault(name, []).extend(listed)
    return merged


def _retyped(text: str, rng: random.Random) -> str:
    """Vary the capitals and the last stop, so that the gate leans on neither."""
    if (style := rng.random()) < 0.1:
        text = text.lower()
    elif style < 0.6:
        text = SENTENCE_START.sub(lambda letter: letter[0].upper(), text)
    return text.rstrip(".?") if rng.random() < 0.1 else text


@dataclass(frozen=True)
class _Writer:
    rng: random.Random
    numbers: Numbers
    templates: Lists
    words: Lists

    def silent_categories(self) -> list[str]:
        own = [name for name, kinds in self.templates.items() if {"quoting", "none"} & set(kinds)]
        return [*own, *OTHER_WORK, *SPOILERS]

    def positive(self, op: str) -> Request:
        while True:
            category, template = self._pick("any", op)
            text, operands = self._filled(self._worded(template, op))
            a, b = (int(text[start:stop]) for start, stop, _ in operands)
            if (call := Call(op, a, b)).is_possible:
                return Request(text, call, category, template, operands, op)

    def negative(self, category: str) -> Request:
        op = self.rng.choice(list(OPERATIONS))
        if category in OTHER_WORK:
            op, template = category, self._pick("any")[1]
        elif category in SPOILERS:
            template = self._pick("any", op)[1]
        else:
            [listed] = self.templates[category].values()
            template = self.rng.choice(listed)
        text, operands = self._filled(self._worded(template, op), SPOILERS.get(category))
        if category in SPOILERS:
            return Request(text, None, category, template, operands, op)
        return Request(text, None, category, template)

    def _pick(self, *kinds: str) -> tuple[str, str]:
        return self.rng.choice(
            [
                (category, template)
                for category, listed in self.templates.items()
                for kind in kinds
                for template in listed.get(kind, ())
            ]
        )

    def _worded(self, template: str, op: str) -> str:
        """With only the numbers left to fill in. A word is the same wherever it recurs."""
        options = {**self.words["words"], **{n: self.words[n][op] for n in ("expr", "task")}}
        chosen = cache(lambda name: self.rng.choice(options.get(name, [f"{{{name}}}"])))
        text, before = template, ""
        while text != before:
            before, text = text, SLOT.sub(lambda slot: chosen(slot[1]), text)
            text = CHOICE.sub(lambda choice: self.rng.choice(choice[1].split("|")), text)
        starts_sentence = template[0] == "{" and self.rng.random() < 0.8
        return text[0].upper() + text[1:] if starts_sentence else text

    def _filled(
        self, worded: str, spoil: Callable[[random.Random, int], str] | None = None
    ) -> tuple[str, tuple[Operand, ...]]:
        """The text, and its operands if it has them."""
        text, *rest = SLOT.split(worded)
        found, spoilt = {}, self.rng.choice(["a", "b", "a", "b", "ab"])
        for slot, following in zip(rest[::2], rest[1::2], strict=True):
            spaced = text[-1:] in ("", " ")
            number = self.rng.randint(2, 59) if slot == "d" else self.numbers(self.rng, spaced)
            write = SPOILERS["decimals"] if slot == "dec" else spoil if slot in spoilt else None
            typed = write(self.rng, number) if write else str(number)
            found[slot] = Operand(len(text), len(text) + len(typed), typed.isdigit())
            text += typed + following
        return text, tuple(found[slot] for slot in "ab" if slot in found)
