"""From a prompt's activations to a call of the calculator.

This is the no-parser boundary. The decoder is given float tensors, and this module and those that
it imports know no tokenizer, no token id and no text.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lens_binding as lb
from lens_arithmetic.calculator import OPERATIONS, Call
from lens_arithmetic.network import INSIDE, OUTSIDE, SILENCE, Scores, Weights, score

Activations = Float[Tensor, "_token _layer _width"]
"""One prompt's. Chunks are read in the last of the layers."""

BATCH = 64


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
    networks: Sequence[Weights]
    """Each from its own random start. They make unlike mistakes, so they are averaged."""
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
            gates, tags, roles, whole = self._scores(inputs)
            for index, (row, x) in enumerate(zip(rows, inputs, strict=True)):
                numbers = self._numbers(x[:, -1], tags[index, : len(x)], whole[index])
                decisions[row] = self._decision(gates[index], numbers, roles[index])
        return [decisions[row] for row in range(len(prompts))]

    def _scores(self, inputs: Sequence[Tensor]) -> Scores:
        """The networks' mean: of the roles' logits, and of all else as probabilities."""
        batch = padded(inputs)
        gate, tags, roles, whole = map(
            torch.stack, zip(*(score(weights, *batch) for weights in self.networks), strict=True)
        )
        parts = gate.softmax(-1), tags.softmax(-1), roles, whole.softmax(-1)
        return Scores(*(values.mean(0) for values in parts))

    def _numbers(
        self,
        x: Float[Tensor, "token width"],
        tags: Float[Tensor, "token 3"],
        whole: Float[Tensor, "padded 2"],
    ) -> list[Number]:
        sureness, kinds = tags.max(1)
        tokens = (kinds != OUTSIDE).nonzero()[:, 0]
        likelihood, classes = self.chunks(x[tokens]).softmax(1).max(1)
        sure, numbers = (sureness[tokens] * whole[tokens, 1] * likelihood).tolist(), list[Number]()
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
        self, gate: Float[Tensor, " gate"], numbers: list[Number], roles: Float[Tensor, "token 2"]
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
