"""Prompts with their right answers written in, so that one pass shows every step of answering."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import lens_binding as lb


@dataclass(frozen=True)
class Forced:
    prompts: Sequence[lb.Prompt]
    answers: Sequence[Sequence[int]]
    """The positions of each answer's tokens."""

    @classmethod
    def of(
        cls, lens: lb.Lens, questions: Sequence[str], answers: Sequence[str], after: str = ""
    ) -> "Forced":
        pairs = list(zip(questions, answers, strict=True))
        prompts = lens.tokenise([question + answer + after for question, answer in pairs])
        spans = lb.Each([lb.Span(len(q), len(q) + len(a)) for q, a in pairs])
        return cls(prompts, lens.locate(prompts, spans))

    @property
    def predicting(self) -> lb.Positions:
        """The token before each of the answer's."""
        return lb.Each([lb.At([position - 1 for position in row]) for row in self.answers])

    @property
    def following(self) -> lb.Positions:
        """From each answer's last token to the end."""
        rows = zip(self.prompts, self.answers, strict=True)
        return lb.Each([lb.At(range(row[-1], len(prompt))) for prompt, row in rows])

    @property
    def tokens(self) -> Int[Tensor, " step"]:
        rows = zip(self.prompts, self.answers, strict=True)
        return torch.tensor([prompt.ids[position] for prompt, row in rows for position in row])

    @property
    def owners(self) -> Int[np.ndarray, " step"]:
        return np.repeat(np.arange(len(self.answers)), list(map(len, self.answers)))

    def exact(self, right: Bool[Tensor, " step"]) -> Bool[np.ndarray, " prompt"]:
        """If every step is right, greedy decoding would have written the answer."""
        return np.bincount(self.owners, ~right.numpy()) == 0


def last_layer(lens: lb.Lens) -> lb.Site:
    return lb.Site("resid_post", lens.shape.n_layers - 1)


def top_tokens(lens: lb.Lens, residuals: Float[Tensor, "step width"]) -> Int[Tensor, " step"]:
    return torch.cat([lens.unembed(part).argmax(1) for part in residuals.split(512)])
