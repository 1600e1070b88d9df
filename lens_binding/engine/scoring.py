"""From logits to a number for each prompt.

An answer of several tokens is scored whole, by appending all but its last token to the prompt. So
one prompt can need several texts to be run, one for each way in which its answers begin.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lens_binding.engine.engine import Logits
from lens_binding.errors import LensError

Answer = tuple[int, ...]
Metric = Callable[[Tensor, Tensor], Any]
"""(next-token logits as (batch, vocab), the prompt that each row ran) -> a value for each row."""


class Reading(NamedTuple):
    """A text to run: a prompt, and the beginning of an answer."""

    example: int
    ending: Answer = ()


class Scorer(ABC):
    readings: list[Reading]
    needs_all_logits: bool = True

    @abstractmethod
    def read(self, logits: Logits, readings: Int[Tensor, " batch"]) -> Float[Tensor, "batch *part"]:
        """What each row of a batch has to say."""

    def merge(
        self, parts: Float[Tensor, "reading variant *part"]
    ) -> Float[Tensor, "example variant *value"]:
        return parts


class NextToken(Scorer):
    """Any function of the next token's logits."""

    def __init__(self, metric: Metric, examples: Sequence[int]) -> None:
        self.metric, self.examples = metric, torch.tensor(examples)
        self.readings = [Reading(index) for index in range(len(examples))]

    def read(self, logits: Logits, readings: Int[Tensor, " batch"]) -> Float[Tensor, "batch *part"]:
        last = logits.all()[:, -1]
        values = torch.as_tensor(self.metric(last, self.examples[readings].to(last.device)))
        if values.shape[:1] != readings.shape:
            raise LensError(
                f"The metric returned the shape {tuple(values.shape)} for {len(readings)} rows. "
                "Return one value for each row, and average afterwards."
            )
        return values.float()


class Answers(Scorer):
    """log p(answer), less log p(foil) if there are foils. Each may be a set, whose p's add."""

    def __init__(
        self, answers: Sequence[Sequence[Answer]], foils: Sequence[Sequence[Answer]] | None = None
    ) -> None:
        sides = [answers] if foils is None else [answers, foils]
        self.n_sides = len(sides)
        self.readings = []
        # For each reading, its answers' (side, length, last token), padded with side -1.
        self.choices: list[Int[Tensor, "choice 3"]] = []
        for example in range(len(answers)):
            sets = [_without_extensions(side[example]) for side in sides]
            for ending, served in _by_ending(sets).items():
                self.readings.append(Reading(example, ending))
                self.choices.append(torch.tensor([(s, len(a), a[-1]) for s, a in served]))
        # Between two next tokens the softmax's denominator cancels.
        self.needs_all_logits = foils is None or any(r.ending for r in self.readings)

    def read(self, logits: Logits, readings: Int[Tensor, " batch"]) -> Float[Tensor, "batch side"]:
        indices = readings.tolist()
        choices = pad_sequence([self.choices[i] for i in indices], True, padding_value=-1)
        side, length, token = choices.unbind(-1)
        if self.needs_all_logits:
            endings = [self.readings[i].ending for i in indices]
            scores = _whole_answers(logits.all(), endings, length.clamp(min=1), token.clamp(min=0))
        else:
            scores = logits.of(token.clamp(min=0)).cpu()
        totals = [scores.where(side == s, -torch.inf).logsumexp(1) for s in range(self.n_sides)]
        return torch.stack(totals, dim=1)

    def merge(
        self, parts: Float[Tensor, "reading variant side"]
    ) -> Float[Tensor, "example variant"]:
        counts = torch.tensor([reading.example for reading in self.readings]).bincount()
        totals = torch.stack([part.logsumexp(0) for part in parts.split(counts.tolist())])
        return totals[..., 0] - totals[..., 1] if self.n_sides == 2 else totals[..., 0]


class Probability(Answers):
    def merge(
        self, parts: Float[Tensor, "reading variant side"]
    ) -> Float[Tensor, "example variant"]:
        return super().merge(parts).exp()


def kl_divergence(
    expected: Float[Tensor, "row vocab"], log_p: Float[Tensor, "row vocab"]
) -> Float[Tensor, " row"]:
    """KL(expected ‖ p), from log-probabilities."""
    expected = expected.to(log_p.device)
    # A token that both rule out adds nothing, but an overflow must stay NaN.
    return (expected - log_p).masked_fill_(expected.isneginf(), 0).mul_(expected.exp()).sum(-1)


def kl_from(reference: Float[Tensor, "example vocab"]) -> Metric:
    """KL(reference ‖ this run), given the reference's logits."""
    expected = reference.log_softmax(-1)
    return lambda logits, examples: kl_divergence(expected[examples.cpu()], logits.log_softmax(-1))


def _without_extensions(answers: Sequence[Answer]) -> list[Answer]:
    """Drop " New York" from a set that holds " New": its probability is counted there already."""
    known = set(answers)
    return [a for a in answers if not any(a[:n] in known for n in range(1, len(a)))]


def _by_ending(sets: Sequence[Sequence[Answer]]) -> dict[Answer, list[tuple[int, Answer]]]:
    """The fewest endings that cover every answer, each with the (side, answer) that it scores."""
    served: dict[Answer, list[tuple[int, Answer]]] = {}
    covering: dict[Answer, Answer] = {}
    choices = [(side, answer) for side, answers in enumerate(sets) for answer in answers]
    for side, answer in sorted(choices, key=lambda choice: -len(choice[1])):
        start = answer[:-1]
        for n in range(len(start) + 1):
            covering.setdefault(start[:n], start)
        served.setdefault(covering[start], []).append((side, answer))
    return served


def _whole_answers(
    logits: Float[Tensor, "batch tail vocab"],
    endings: Sequence[Answer],
    length: Int[Tensor, "batch choice"],
    last_token: Int[Tensor, "batch choice"],
) -> Float[Tensor, "batch choice"]:
    log_p, tail = logits.log_softmax(-1), logits.shape[1]
    row = torch.arange(len(endings))[:, None]
    first = torch.tensor([tail - 1 - len(ending) for ending in endings])[:, None]
    forced = torch.tensor([(0,) * (tail - 1 - len(e)) + e + (0,) for e in endings])
    steps = log_p[row, torch.arange(tail), forced].cpu().where(torch.arange(tail) >= first, 0.0)
    before = torch.nn.functional.pad(steps, (1, 0)).cumsum(1)
    column = first + length - 1
    return before.gather(1, column) + log_p[row, column, last_token].cpu()
