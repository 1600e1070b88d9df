"""A fitted route: the model's activations go to the decoder, and its call to the calculator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.decoder import Decision, Decoder, unit_length
from lens_arithmetic.fitting import calibrated, fit_decoder
from lens_arithmetic.reading import Labels, activations, framed, rare_chunks
from lens_arithmetic.requests import Request

AT_ONCE = 2000  # prompts whose activations are held
NATIVE_TOKENS = 12
MOST_DRAWN = 12


@lb.storable
@dataclass(frozen=True, eq=False)
class Route(lb.Saved):
    decoder: Decoder
    layers: tuple[int, ...]
    model: str

    @classmethod
    def fit(
        cls,
        lens: lb.Lens,
        training: Sequence[Request],
        negatives: Sequence[Request],
        layers: Sequence[int],
        epochs: int = 8,
        seed: int = 0,
        networks: int = 1,
    ) -> "Route":
        """The negatives, of other templates, set the threshold."""
        held, labels = _labelled(lens, training, layers)
        rare = list(zip(*_labelled(lens, rare_chunks(lens, labels), layers), strict=True))
        decoder = fit_decoder(held, labels, epochs, seed, networks, rare)
        decisions = cls(decoder, tuple(layers), lens.name).decide(lens, [r.text for r in negatives])
        return cls(calibrated(decoder, decisions), tuple(layers), lens.name)

    def read(self, lens: lb.Lens, texts: Sequence[str]) -> list[Tensor]:
        """All that the decoder is given."""
        if lens.name != self.model:
            raise lb.LensError(f"This route was fitted on {self.model}, not {lens.name}. Fit one.")
        return activations(lens, framed(lens, texts), self.layers)

    def decide(self, lens: lb.Lens, texts: Sequence[str]) -> list[Decision]:
        texts = [texts] if isinstance(texts, str) else texts
        parts = (texts[start : start + AT_ONCE] for start in range(0, len(texts), AT_ONCE))
        return [found for part in parts for found in self.decoder.decide(self.read(lens, part))]

    def answer(self, lens: lb.Lens, texts: str | Sequence[str]) -> lb.Result:
        """The calculator's answers and, where the route abstains, the model's own."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        decisions = self.decide(lens, texts)
        unrouted = [text for text, found in zip(texts, decisions, strict=True) if not found.fires]
        own = iter(native_answers(lens, unrouted))
        table = pd.DataFrame(
            {
                "prompt": texts,
                "answer": [str(d.call.answer()) if d.call else next(own) for d in decisions],
                "by": [str(d.call or "the model") for d in decisions],
                "confidence": [d.confidence for d in decisions],
            }
        )
        lines = (f"{row.prompt} → {row.answer} ({row.by})" for row in table.itertuples())
        return lb.Result(
            title="Routed answers",
            summary="\n".join(lines),
            tables={"answers": table},
            figures=[draw_reading(lens, texts, decisions)],
        )


def _labelled(
    lens: lb.Lens, requests: Sequence[Request], layers: Sequence[int]
) -> tuple[list[Tensor], list[Labels]]:
    held, labels = list[Tensor](), list[Labels]()
    for start in range(0, len(requests), AT_ONCE):
        part = requests[start : start + AT_ONCE]
        prompts = framed(lens, [request.text for request in part])
        held += [unit_length(x).half() for x in activations(lens, prompts, layers)]
        labels += map(Labels.of, part, prompts)
    return held, labels


def native_answers(lens: lb.Lens, texts: Sequence[str]) -> list[str]:
    if not texts:
        return []
    return [
        text.strip() for text in lens.generate(framed(lens, texts), max_new_tokens=NATIVE_TOKENS)
    ]


def draw_reading(lens: lb.Lens, texts: Sequence[str], decisions: Sequence[Decision]) -> lb.Figure:
    tokens, values = [lens.tokens(p)[1:] for p in framed(lens, texts[:MOST_DRAWN])], []
    for row, decision in zip(tokens, decisions, strict=False):
        values.append(np.zeros(len(row)))
        for number in decision.numbers:
            used = decision.fires and number in decision.operands
            values[-1][number.tokens] = number.confidence if used else -0.4
    caption = "Blue: the operands. Red: numbers that it read and did not use."
    return lb.Figure.tokens("Which tokens the route read", tokens, values, caption)
