"""Read, in new text, which entity the model has bound each attribute to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import Attributes, at_attributes
from lens_cells.stimuli.discourse import Discourse

RANKS = (2, 4, 8, 16)
DRAWN = 6


@lb.storable
@dataclass(frozen=True, eq=False)
class Monitor(lb.Saved):
    """A logistic probe for the entity index, inside the PLS subspace of that index."""

    subspace: lb.Subspace
    probe: lb.Probe

    @classmethod
    def fit(
        cls, lens: lb.Lens, train: Attributes, validation: Attributes, layers: Sequence[int]
    ) -> "Monitor":
        """The layer and rank are those with the best validation likelihood."""
        entities, monitors = train.cells[:, 0], []
        for layer in layers:
            h = train.activations[layer]
            fit = lb.pls(h, entities, max(RANKS), standardise=True)
            for rank in RANKS if fit.rank else ():
                subspace = fit.subspace(lb.residual(layer), lens.name, rank)
                monitors.append(
                    (layer, cls(subspace, lb.logistic(subspace.coordinates(h), entities)))
                )

        def likelihood(candidate: tuple[int, Monitor]) -> float:
            layer, monitor = candidate
            p = monitor.probabilities(validation.activations[layer])
            return float(p.gather(1, validation.cells[:, :1] - 1).clamp(min=1e-6).log().mean())

        return max(monitors, key=likelihood)[1]

    def probabilities(
        self, activations: Float[Tensor, "token width"]
    ) -> Float[Tensor, "token entity"]:
        return self.probe(self.subspace.coordinates(activations)).softmax(-1)

    def entities(self, attributes: Attributes, among: int) -> Int[Tensor, " token"]:
        """The likeliest of the first so many entities, for attributes that have been read."""
        [h] = (h for n, h in attributes.activations.items() if lb.residual(n) == self.subspace.site)
        return 1 + self.probabilities(h)[:, :among].argmax(1)

    def read(
        self,
        lens: lb.Lens,
        text: str,
        entities: Sequence[str],
        attributes: Sequence[str | tuple[str, int]],
    ) -> lb.Result:
        """Who has each attribute? One that occurs twice is given as (attribute, start).

        A notebook shows the result as a table and coloured tokens.
        """
        table, figure = self.show(lens, [Discourse.unlabelled(text, entities, attributes)])
        table = table.drop(columns=["discourse", "stated"])
        summary = table.to_string(index=False)
        return lb.Result(
            study="cells.monitor",
            title="Who has what",
            summary=summary,
            figures=[figure],
            tables={"Bindings": table},
        )

    def show(
        self, lens: lb.Lens, discourses: Sequence[Discourse]
    ) -> tuple[pd.DataFrame, lb.Figure]:
        """Every attribute's reading, and the first few discourses as coloured tokens."""
        rows, texts, values = [], [], []
        for number, own in enumerate(self._by_discourse(lens, discourses)):
            discourse = discourses[number]
            names = discourse.entities
            for fact, p in zip(discourse.facts, own, strict=True):
                stated, read = names[fact.cell[0] - 1], names[int(p.argmax())]
                rows.append((number, discourse.attribute(fact), stated, read, float(p.max())))
            if number < DRAWN:
                tokens, [at] = (
                    lens.tokens(discourse.prompt),
                    lens.locate(discourse.prompt, discourse.at()),
                )
                shades = np.zeros((len(names), 1 + len(tokens)))
                shades[:, 1:][:, at] = own.T.numpy()
                texts += [[f"{name} ▸ ", *tokens] for name in names]
                values += list(shades)
        caption = "A line for each entity. The darker an attribute, the likelier it is theirs."
        table = pd.DataFrame(
            rows, columns=["discourse", "attribute", "stated", "read", "probability"]
        )
        return table, lb.Figure.tokens("Who has what", texts, values, caption)

    def _by_discourse(self, lens: lb.Lens, discourses: Sequence[Discourse]) -> list[Tensor]:
        """(attribute, entity) probabilities, among each discourse's own entities."""
        self.subspace.check_model(lens.name)
        most = max((discourse.entities for discourse in discourses), key=len)
        if len(most) > len(self.probe.bias):
            raise lb.LensError(
                f"The monitor knows {len(self.probe.bias)} entities, and a text has {most}. "
                f"Fit one with entities={len(most)}."
            )
        prompts = [discourse.prompt for discourse in discourses]
        p = self.probabilities(lens.capture(prompts, self.subspace.site, at_attributes(discourses)))
        parts = p.split([len(discourse.facts) for discourse in discourses])
        return [
            torch.nn.functional.normalize(part[:, : len(discourse.entities)], p=1, dim=1)
            for discourse, part in zip(discourses, parts, strict=True)
        ]
