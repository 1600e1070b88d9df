"""From requests to what the decoder is given, and, for fitting only, to each token's labels."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.calculator import LARGEST, OPERATIONS
from lens_arithmetic.network import BEGIN, INSIDE, OUTSIDE, SILENCE
from lens_arithmetic.requests import Numbers, Request, any_length, kinds_of_silence

# Every prompt has these, so neither end tells a request from a negative. The first token's
# activation is an outlier, and this keeps a digit from being first.
PREFIX, SUFFIX = "Question: ", "\nAnswer:"
NOT_DIGIT = re.compile(r"[^0-9]")
NO_LABEL = -100
RARE_WORDINGS = ("Take {} times {}", "gcd({},{})")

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
    """The operation or else, after those, the reason for silence."""
    tags: Int[Tensor, " token"]
    chunks: Sequence[Chunk]
    """Of the tokens that are not outside a number."""
    ends: Sequence[int]
    """The last tokens of a and b."""
    whole: Int[Tensor, " token"]
    """At an operand's digits, whether it is a whole number with no sign."""

    @classmethod
    def of(cls, request: Request, prompt: lb.Prompt) -> "Labels":
        if prompt.text is None or prompt.spans is None:
            raise lb.LensError(
                "Fitting needs character offsets. Use a model with a fast tokenizer."
            )
        text, spans = prompt.text, prompt.spans[1:]
        digits = [NOT_DIGIT.sub("", text[start:stop]) for start, stop in spans]
        tags = [
            OUTSIDE if not own else INSIDE if text[start - 1 : start + 1].isdigit() else BEGIN
            for own, (start, _) in zip(digits, spans, strict=True)
        ]
        whole, ends = torch.full((len(spans),), NO_LABEL), []
        for first, last, is_whole in request.operands:
            tokens = [
                token
                for token, (start, stop) in enumerate(spans)
                if digits[token] and first < stop - len(PREFIX) and start - len(PREFIX) < last
            ]
            whole[tokens] = int(is_whole)
            ends.append(tokens[-1])
        gates = [*OPERATIONS, *kinds_of_silence()]
        kind = request.op or request.category
        return cls(
            gates.index(kind) if kind in gates else SILENCE,
            torch.tensor(tags),
            [(len(own), int(own)) for own in digits if own],
            (ends if request.op == "mod" else sorted(ends)) or (NO_LABEL, NO_LABEL),
            whole,
        )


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


def rare_chunks(lens: lb.Lens, labels: Sequence[Labels]) -> list[Request]:
    """Prompts with every token of digits that these lack, lest GPT-2's 10000 be read as 1000."""
    seen = Counter(chunk for own in labels for chunk in own.chunks)
    pieces = (lens.decode([id_]) for id_ in range(lens.shape.d_vocab))
    numbers = sorted({piece.strip() for piece in pieces if re.fullmatch(r" ?[0-9]+", piece)})
    rare = [number for number in numbers if seen[len(number), int(number)] < len(RARE_WORDINGS)]
    return [
        Request(wording.format(*pair), None, "rare chunks", wording)
        for wording in RARE_WORDINGS
        for pair in zip(rare, rare[1:] + rare[:1], strict=True)
    ]
