"""Principal factors and analogies among words."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
import torch.nn.functional as F

import lens_binding as lb
from lens_concepts import vocabulary
from lens_concepts.tables import Example, example, read_examples

PARTNERS = 10  # pairs that each one is the query for


@dataclass(frozen=True, kw_only=True)
class Factors(lb.Study):
    """Draw pairs of words in their principal factors, and solve analogies between the pairs."""

    task: Literal["capital", "gerund", "french"] = "capital"
    """The built-in pairs, unless data is given."""
    data: lb.Data = None
    """Your own pairs of words: a table with the columns input and output."""
    layer: int = lb.EMBEDDING
    """Of the factors. Analogies are always between embeddings."""

    @cached_property
    def pairs(self) -> list[Example]:
        return read_examples(example(self.task) if self.data is None else self.data)

    def check(self) -> None:
        lb.split(self.pairs, [1, 1])

    def unused(self) -> list[str]:
        return [] if self.data is None else ["task"]

    def run(self, lens: lb.Lens) -> lb.Result:
        words = [word for pair in self.pairs for word in pair]
        subspace = vocabulary.factors(lens, words, self.layer)
        points = F.pad(
            subspace.coordinates(vocabulary.word_vectors(lens, words, self.layer)), (0, 1)
        )
        ids = [[vocabulary.word_id(lens, word) for word in pair] for pair in self.pairs]
        whole = torch.tensor([own for own in ids if None not in own and own[0] != own[1]])
        accuracy = _analogies(lens, whole) if len(whole) > 1 else pd.DataFrame()
        evidence = [
            lb.Evidence(
                statement="The step from a to b, taken from c, lands on c's partner.",
                rung="decodable",
                measure="nearest token is right",
                values=accuracy[name],
                controls=dict(accuracy.drop(columns=name).items()),
                units=accuracy.index,
                min_margin=0.05,
            )
            for name in accuracy.columns[:1]
        ]
        return lb.Result(
            title="Factors and analogies",
            summary=f"Analogies use the {len(whole)} of {len(self.pairs)} pairs whose words are "
            "one token each. The three words of a query cannot be its answer.",
            claims=lb.judge(evidence, self.seed),
            metrics={"analogy_accuracy": evidence[0].values.mean()} if evidence else {},
            tables={
                "The factors": vocabulary.direction_table(
                    lens, subspace.basis.T, range(1, subspace.rank + 1)
                )
            },
            figures=[_draw(words, points[:, :2].numpy().round(4))],
            objects={"factors": subspace},
            provenance=lb.data_digest(self.pairs),
        )


def _analogies(lens: lb.Lens, pairs: torch.Tensor) -> pd.DataFrame:
    """For each pair (c, d), how often each guess is d, over several other pairs (a, b)."""
    embeddings, shifts = lens.weights["embed"], range(1, min(len(pairs), PARTNERS + 1))
    queries = torch.cat([torch.cat([pairs.roll(shift, 0), pairs], 1) for shift in shifts])
    a, b, c = F.normalize(embeddings[queries[:, :3].T], dim=-1)
    guesses = {"b − a + c": b - a + c, "b's neighbours": b, "c's neighbours": c}
    right = (
        vocabulary.nearest(embeddings, x, queries[:, :3]) == queries[:, 3:]
        for x in guesses.values()
    )
    return pd.DataFrame(
        {
            name: own.view(len(shifts), -1).double().mean(0)
            for name, own in zip(guesses, right, strict=True)
        }
    )


def _draw(words: list[str], points: np.ndarray) -> lb.Figure:
    figure = go.Figure(layout={"height": 600})
    joined = np.pad(points.reshape(-1, 2, 2), ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    x, y = joined.reshape(-1, 2).T.tolist()
    figure.add_scatter(
        x=x, y=y, mode="lines", line_color="#dde2e9", showlegend=False, hoverinfo="skip"
    )
    for side, name in enumerate(Example._fields):
        x, y = points[side::2].T.tolist()
        figure.add_scatter(
            x=x,
            y=y,
            text=words[side::2],
            name=name,
            mode="markers+text",
            textposition="top center",
            textfont_size=10,
        )
    figure.update_xaxes(title="factor 1").update_yaxes(title="factor 2")
    return lb.Figure.plot(
        "The first two factors", figure, "Parallel lines mean that the pairs share a step."
    )
