"""From requests to what the decoder is given, and, for fitting only, to each token's labels."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.calculator import LARGEST, OPERATIONS
from lens_arithmetic.decoder import BEGIN, INSIDE, OUTSIDE, SILENCE
from lens_arithmetic.requests import Numbers, Request, any_length

# Every prompt has these, so neither end tells a request from a negative. The first token's
# activation is an outlier, and this keeps a digit from being first.
PREFIX, SUFFIX = "Question: ", "\nAnswer:"
NOT_DIGIT = re.compile(r"[^0-9]")
NO_LABEL = -100

Chunk = tuple[int, int]
"""A token's digits: how many, and their value."""


def framed(lens: lb.Lens, texts: Sequence[str]) -> list[lb.Prompt]:
    texts = [texts] if isinstance(texts, str) else texts
    return lens.tokenise([PREFIX + text.strip() + SUFFIX for text in texts])


def sites(layers: Sequence[int]) -> list[lb.Site]:
    return list(map(lb.residual, layers))


def activations(
    lens: lb.Lens,
    prompts: Sequence[lb.Prompt],
    layers: Sequence[int],
    under: Sequence[lb.Recipe] = (),
) -> list[Tensor]:
    """Each prompt's (token, layer, width), without its first token."""
    stacked = torch.stack(lens.capture(prompts, sites(layers), under=under), dim=1)
    return [tokens[1:] for tokens in stacked.split([len(prompt) for prompt in prompts])]


@dataclass(frozen=True)
class Labels:
    """One prompt's, for the tokens that `activations` gives."""

    gate: int
    tags: Int[Tensor, " token"]
    chunks: Sequence[Chunk]
    """Of the tokens that are not outside a number."""
    ends: Sequence[int]
    """The last tokens of a and b."""

    @classmethod
    def of(cls, request: Request, prompt: lb.Prompt) -> "Labels":
        if prompt.text is None or prompt.spans is None:
            raise lb.LensError(
                "Fitting needs character offsets. Use a model with a fast tokenizer."
            )
        text, tags, chunks, last_of = prompt.text, [], [], {}
        for token, (start, stop) in enumerate(prompt.spans[1:]):
            digits = NOT_DIGIT.sub("", text[start:stop])
            tags.append(
                OUTSIDE
                if not digits
                else INSIDE
                if text[start - 1 : start + 1].isdigit()
                else BEGIN
            )
            if digits:
                chunks.append((len(digits), int(digits)))
                if tags[-1] == BEGIN:
                    first = text.index(digits[0], start) - len(PREFIX)
                last_of[first] = token
        if request.call is None:
            return cls(SILENCE, torch.tensor(tags), chunks, (NO_LABEL, NO_LABEL))
        ends = [last_of[start] for start in request.starts]
        ordered = ends if request.call.op == "mod" else sorted(ends)
        return cls(list(OPERATIONS).index(request.call.op), torch.tensor(tags), chunks, ordered)


def covering_numbers(lens: lb.Lens) -> Numbers:
    """Most numbers are drawn so that the tokens of digits take turns, however rare they are."""
    numbers, holders = range(LARGEST + 1), {}
    for spaced, (stem, space) in {True: ("is", " "), False: ("(", "")}.items():
        found = defaultdict(list)
        for number, pieces in zip(
            numbers, lens.answer_tokens(stem, [f"{space}{n}" for n in numbers]), strict=True
        ):
            for place, piece in enumerate(pieces):
                found[piece, place == 0].append(number)
        holders[spaced] = list(found.values())
    waiting: dict[bool, list[list[int]]] = {True: [], False: []}

    def draw(rng: random.Random, spaced: bool) -> int:
        if rng.random() < 0.4:
            return any_length(rng, spaced)
        if not waiting[spaced]:
            waiting[spaced] = rng.sample(holders[spaced], len(holders[spaced]))
        return rng.choice(waiting[spaced].pop())

    return draw
