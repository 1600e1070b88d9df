"""From a prompt's activations to a call of the calculator.

This is the no-parser boundary. The decoder is given float tensors, and this module and those that
it imports know no tokenizer, no token id and no text.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lens_binding as lb
from lens_arithmetic.calculator import OPERATIONS, Call

Activations = Float[Tensor, "_token _layer _width"]
"""One prompt's. Chunks are read in the last of the layers."""

OUTSIDE, BEGIN, INSIDE = range(3)
SILENCE = len(OPERATIONS)
BATCH = 64


class Scores(NamedTuple):
    gate: Float[Tensor, "prompt 5"]
    tags: Float[Tensor, "prompt token 3"]
    roles: Float[Tensor, "prompt token 2"]
    """How well each token does as the last one of a, and of b."""


class Number(NamedTuple):
    value: int
    tokens: range
    confidence: float


@dataclass(frozen=True)
class Decision:
    guess: Call | None
    """The likeliest call, if the prompt has two numbers."""
    confidence: float
    fires: bool
    numbers: Sequence[Number] = ()
    """All that it read, of which the operands are some."""
    operands: Sequence[Number] = ()

    @property
    def call(self) -> Call | None:
        return self.guess if self.fires else None


@lb.storable
@dataclass(frozen=True, eq=False)
class Decoder(lb.Saved):
    mean: Float[Tensor, "layer width"]
    scale: Float[Tensor, "layer width"]
    weights: Mapping[str, Tensor]
    chunks: Any
    """A linear `lb.Probe` whose classes are the runs of digits that one token can hold."""
    threshold: float | int = 0.5

    def standardised(self, activations: Activations) -> Activations:
        return (unit_length(activations) - self.mean) / self.scale

    @torch.no_grad()
    def decide(self, prompts: Sequence[Tensor]) -> list[Decision]:
        if any(x.shape[1:] != self.mean.shape or not x.is_floating_point() for x in prompts):
            raise lb.LensError(
                f"Give each prompt as floats of the shape (token, {self.mean.shape})."
            )
        decisions = {}
        for rows in by_length(prompts, BATCH):
            inputs = [self.standardised(prompts[row]) for row in rows]
            scores = score(self.weights, *padded(inputs))
            for index, (row, x) in enumerate(zip(rows, inputs, strict=True)):
                gate, tags, roles = (values[index] for values in scores)
                numbers = self._numbers(x[:, -1], tags[: len(x)])
                decisions[row] = self._decision(gate.softmax(0), numbers, roles)
        return [decisions[row] for row in range(len(prompts))]

    def _numbers(
        self, x: Float[Tensor, "token width"], tags: Float[Tensor, "token 3"]
    ) -> list[Number]:
        sureness, kinds = tags.softmax(1).max(1)
        tokens = (kinds != OUTSIDE).nonzero()[:, 0]
        likelihood, classes = self.chunks(x[tokens]).softmax(1).max(1)
        sure, numbers = (sureness[tokens] * likelihood).tolist(), list[Number]()
        for token, chunk, confidence in zip(tokens.tolist(), classes.tolist(), sure, strict=True):
            length, value = self.chunks.classes[chunk]
            so_far = Number(0, range(token, token), 1.0)
            if kinds[token] == INSIDE and numbers and numbers[-1].tokens.stop == token:
                so_far = numbers.pop()
            # Shifting by the chunk's length keeps its leading zeros: 10 and 05 make 1005.
            joined, span = so_far.value * 10**length + value, range(so_far.tokens.start, token + 1)
            numbers.append(Number(joined, span, min(so_far.confidence, confidence)))
        return numbers

    def _decision(
        self, gate: Float[Tensor, " 5"], numbers: list[Number], roles: Float[Tensor, "token 2"]
    ) -> Decision:
        if len(numbers) < 2:
            return Decision(None, 0.0, False, numbers)
        op, count = list(OPERATIONS)[int(gate[:SILENCE].argmax())], len(numbers)
        first, second = roles[[number.tokens[-1] for number in numbers]].T
        pairs = (
            (first[:, None] + second)
            .fill_diagonal_(-torch.inf)
            .flatten()
            .softmax(0)
            .view(count, -1)
        )
        if op != "mod":
            pairs = (pairs + pairs.T).triu()
        a, b = (numbers[index] for index in divmod(int(pairs.argmax()), count))
        call = Call(op, a.value, b.value)
        sure = float(gate[:SILENCE].max() * pairs.max()) * a.confidence * b.confidence
        confidence = sure if call.is_possible else 0.0
        return Decision(call, confidence, confidence > self.threshold, numbers, (a, b))


def score(
    weights: Mapping[str, Tensor],
    x: Float[Tensor, "prompt token layer width"],
    present: Bool[Tensor, "prompt token"],
    dropout: float = 0.0,
) -> Scores:
    """Each token's features, with its neighbours', are pooled for the gate and asked for a role."""

    def linear(name: str, inputs: Tensor) -> Tensor:
        kept = F.dropout(inputs, dropout, training=dropout > 0)
        return F.linear(kept, weights[f"{name}.weight"], weights[f"{name}.bias"])

    mask = present[..., None]
    own = F.gelu(F.linear(x.flatten(2), weights["token.weight"], weights["token.bias"])) * mask
    around = F.pad(own, (0, 0, 1, 1))
    features = F.relu(linear("window", torch.cat([around[:, :-2], own, around[:, 2:]], 2))) * mask
    last = features[torch.arange(len(x)), present.sum(1) - 1]
    pooled = torch.cat([features.amax(1), features.sum(1) / mask.sum(1), last], 1)
    whole = F.gelu(linear("whole", pooled))
    # An early number cannot see the question, so the whole prompt says what to look for.
    queries = linear("queries", whole).unflatten(1, (-1, 2))
    roles = features @ queries / features.shape[2] ** 0.5 + linear("roles", features)
    return Scores(linear("gate", whole), linear("tags", features), roles)


def layer_sizes(inputs: int, width: int) -> dict[str, tuple[int, int]]:
    """Each of `score`'s linear maps: its outputs and inputs."""
    hidden = {"token": (width, inputs), "window": (width, 3 * width), "whole": (width, 3 * width)}
    outputs = {"queries": 2 * width, "roles": 2, "gate": SILENCE + 1, "tags": 3}
    return hidden | {name: (size, width) for name, size in outputs.items()}


def unit_length(activations: Activations) -> Activations:
    return F.normalize(activations.float(), dim=-1)


def padded(prompts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    x, lengths = (
        pad_sequence(list(prompts), batch_first=True),
        torch.tensor(list(map(len, prompts))),
    )
    return x, torch.arange(x.shape[1]) < lengths[:, None]


def by_length(prompts: Sequence[Tensor], size: int) -> Iterator[list[int]]:
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    return (order[start : start + size] for start in range(0, len(order), size))
