"""Read, in new text, which entity the model has bound each attribute to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import Attributes, residual
from lens_cells.stimuli.discourse import Discourse, Mention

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
                subspace = fit.subspace(residual(layer), lens.name, rank)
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

    def read(
        self, lens: lb.Lens, text: str, entities: Sequence[str], attributes: Sequence[str]
    ) -> lb.Result:
        """Who has each attribute? A notebook shows the result as a table and coloured tokens."""
        if not entities or not attributes:
            raise lb.LensError("Give the text's entities, and one or more attributes to read.")
        # The monitor is never told a fact's entity. These only say which words to look at.
        named = Discourse.of(
            text,
            [Mention(e, "", attributes[0], where="The text") for e in entities],
            skip_unclear=True,
        )
        marked = Discourse.of(
            text, [Mention(entities[0], "", a, where="The text") for a in attributes]
        )
        discourse = Discourse(text, named.entities, marked.relations, marked.facts, text)
        table, figure = self.show(lens, [discourse])
        table = table.drop(columns="stated")
        return lb.Result(
            study="cells.monitor",
            title="Who has what",
            summary=table.drop(columns="discourse").to_string(index=False),
            tables={"Bindings": table},
            figures=[figure],
        )

    def show(
        self, lens: lb.Lens, discourses: Sequence[Discourse]
    ) -> tuple[pd.DataFrame, lb.Figure]:
        """Every attribute's reading, and the first few discourses as coloured tokens."""
        self.subspace.check_model(lens.name)
        known = len(self.probe.bias)
        if crowded := [d for d in discourses if len(d.entities) > known]:
            raise lb.LensError(
                f"The monitor knows {known} entities, and a text has {crowded[0].entities}. "
                f"Fit one with entities={len(crowded[0].entities)}."
            )
        at = lb.Each([discourse.at() for discourse in discourses])
        p = self.probabilities(lens.capture([d.prompt for d in discourses], self.subspace.site, at))
        rows, texts, values = [], [], []
        for number, (discourse, own) in enumerate(
            zip(discourses, p.split([len(d.facts) for d in discourses]), strict=True)
        ):
            names = discourse.entities
            own = torch.nn.functional.normalize(own[:, : len(names)], p=1, dim=1)
            rows += [
                (
                    number,
                    discourse.attribute(fact),
                    names[fact.cell[0] - 1],
                    names[int(row.argmax())],
                    float(row.max()),
                )
                for fact, row in zip(discourse.facts, own, strict=True)
            ]
            for name, column in zip(names, own.T, strict=True) if number < DRAWN else ():
                tokens = lens.tokens(discourse.prompt)
                shades = np.zeros(1 + len(tokens))
                shades[1:][lens.locate(discourse.prompt, discourse.at())[0]] = column.numpy()
                texts.append([f"{name} ▸ ", *tokens])
                values.append(shades)
        caption = "A line for each entity. The darker an attribute, the likelier it is theirs."
        columns = ["discourse", "attribute", "stated", "read", "probability"]
        return pd.DataFrame(rows, columns=columns), lb.Figure.tokens(
            "Who has what", texts, values, caption
        )
