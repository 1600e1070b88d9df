"""Which tokens. Indices count each prompt's own tokens, BOS included, and never padding."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lens_binding.errors import LensError
from lens_binding.serialise import storable
from lens_binding.stimuli.prompt import Prompt


class Positions(ABC):
    @abstractmethod
    def find(self, prompt: Prompt) -> list[int]:
        """The chosen tokens of one prompt."""

    def find_all(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        return [self.find(prompt) for prompt in prompts]

    @property
    def continues(self) -> bool:
        """Whether the tokens after the prompt, generated or scored, are chosen too."""
        return False

    def __add__(self, other: "Positions") -> "Positions":
        return Joined((self, other))


@storable
@dataclass(frozen=True)
class Every(Positions):
    """Every token of the prompt, and every token that follows it."""

    def find(self, prompt: Prompt) -> list[int]:
        return list(range(len(prompt)))

    @property
    def continues(self) -> bool:
        return True


@storable
@dataclass(frozen=True)
class Generated(Every):
    """Only the tokens that follow the prompt."""

    def find(self, prompt: Prompt) -> list[int]:
        return []


@storable
@dataclass(frozen=True)
class Last(Positions):
    """The prompt's last token. It stays put while the model generates."""

    def find(self, prompt: Prompt) -> list[int]:
        return [len(prompt) - 1]


@storable
@dataclass(frozen=True)
class At(Positions):
    """One token index or several. Negative ones count from the prompt's end."""

    index: Any

    def __post_init__(self) -> None:
        index = self.index.tolist() if hasattr(self.index, "tolist") else self.index
        indices = [index] if isinstance(index, int) else index
        object.__setattr__(self, "index", tuple(map(operator.index, indices)))

    def find(self, prompt: Prompt) -> list[int]:
        size = len(prompt)
        if outside := [index for index in self.index if not -size <= index < size]:
            raise LensError(f"{prompt} has no token {outside[0]}. Choose from 0 to {size - 1}.")
        return [index % size for index in self.index]


@storable
@dataclass(frozen=True)
class Mask(Positions):
    """One true or false for each token."""

    chosen: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "chosen", tuple(map(bool, self.chosen)))

    def find(self, prompt: Prompt) -> list[int]:
        if len(self.chosen) != len(prompt):
            raise LensError(
                f"{prompt} has {len(prompt)} tokens and the mask has {len(self.chosen)}. "
                "Give one flag for each of `lens.tokens(prompt)`."
            )
        return [index for index, chosen in enumerate(self.chosen) if chosen]


@storable
@dataclass(frozen=True)
class Span(Positions):
    """The tokens that overlap `text[start:stop]`, or only the last of them."""

    start: int
    stop: int
    last: bool = False

    def find(self, prompt: Prompt) -> list[int]:
        if prompt.text is None or prompt.spans is None:
            raise LensError(f"{prompt} has no character offsets. Choose its tokens with lb.At.")
        found = [
            i for i, (a, b) in enumerate(prompt.spans) if max(a, self.start) < min(b, self.stop)
        ]
        if not found or self.start < 0 or self.stop > len(prompt.text):
            raise LensError(
                f"{prompt} has no tokens at characters {self.start}:{self.stop}. "
                f"Choose a span within 0:{len(prompt.text)}."
            )
        return found[-1:] if self.last else found


@storable
@dataclass(frozen=True)
class Text(Positions):
    """The tokens of a piece of the prompt. If it occurs twice, say which `occurrence`, from 0."""

    text: str
    occurrence: int | None = None
    last: bool = False

    def find(self, prompt: Prompt) -> list[int]:
        whole, starts, start = prompt.text or "", [], -1
        while (start := whole.find(self.text, start + 1)) >= 0:
            starts.append(start)
        if self.occurrence is None and len(starts) > 1:
            raise LensError(
                f"{self.text!r} occurs {len(starts)} times in {prompt}. "
                "Pick one with `occurrence`, or give an lb.Span."
            )
        if not -len(starts) <= (self.occurrence or 0) < len(starts):
            raise LensError(
                f"{self.text!r} occurs {len(starts)} times in {prompt}, so occurrence "
                f"{self.occurrence or 0} is missing. Check its spelling, or give an lb.Span."
            )
        start = starts[self.occurrence or 0]
        return Span(start, start + len(self.text), self.last).find(prompt)


@storable
@dataclass(frozen=True)
class Joined(Positions):
    """Several choices, in order: what `a + b` gives."""

    parts: Sequence[Positions]

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(self.parts))

    def find(self, prompt: Prompt) -> list[int]:
        return self.find_all([prompt])[0]

    def find_all(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        found = [part.find_all(prompts) for part in self.parts]
        return [[index for part in found for index in part[row]] for row in range(len(prompts))]

    @property
    def continues(self) -> bool:
        return any(part.continues for part in self.parts)


@storable
@dataclass(frozen=True)
class Each(Joined):
    """A choice of its own for each prompt."""

    def find_all(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if len(self.parts) != len(prompts):
            raise LensError(
                f"lb.Each has {len(self.parts)} choices for {len(prompts)} prompts. "
                "Give one for each prompt."
            )
        if len({part.continues for part in self.parts}) > 1:
            raise LensError("Only some choices in lb.Each go past the prompt. Make them all alike.")
        return [part.find(prompt) for part, prompt in zip(self.parts, prompts, strict=True)]
