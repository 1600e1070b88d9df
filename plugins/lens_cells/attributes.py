"""The attribute tokens of some discourses: their cells, places and activations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

import lens_binding as lb
from lens_cells.stimuli.discourse import Discourse


def band(lens: lb.Lens, start: float | int, stop: float | int) -> list[int]:
    """The layers between two shares of the model's depth: one at least."""
    count = lens.shape.n_layers
    first = min(round(start * count), count - 1)
    return list(range(first, max(first + 1, min(round(stop * count), count))))


def at_attributes(discourses: Sequence[Discourse]) -> lb.Positions:
    """The last token of every attribute, in prompts that begin with these discourses."""
    return lb.Each([discourse.at() for discourse in discourses])


@dataclass(frozen=True)
class Attributes:
    cells: Int[Tensor, "token 2"]
    places: Int[np.ndarray, "token 2"]
    """The token's index in its prompt, and how many attributes came before it."""
    units: Sequence[str]
    activations: dict[int, Tensor]
    """(token, d_model), by layer."""

    @classmethod
    def read(
        cls, lens: lb.Lens, discourses: Sequence[Discourse], layers: Sequence[int]
    ) -> "Attributes":
        """One forward pass serves every layer."""
        prompts = lens.tokenise([discourse.prompt for discourse in discourses])
        found = lens.locate(prompts, at_attributes(discourses))
        at = lb.Each([lb.At(tokens) for tokens in found])
        captured = lens.capture(prompts, [lb.residual(layer) for layer in layers], at)
        return cls(
            torch.tensor([fact.cell for discourse in discourses for fact in discourse.facts]),
            np.array([(token, count) for row in found for count, token in enumerate(row)]),
            [discourse.unit for discourse in discourses for _ in discourse.facts],
            dict(zip(layers, captured, strict=True)),
        )

    def among(self, chosen: Bool[Tensor, " token"]) -> "Attributes":
        units = [unit for unit, kept in zip(self.units, chosen, strict=True) if kept]
        activations = {layer: x[chosen] for layer, x in self.activations.items()}
        return Attributes(self.cells[chosen], self.places[chosen.numpy()], units, activations)

    def permuted(self, seed: int) -> "Attributes":
        """A control: the same tokens with their cells shuffled."""
        order = np.random.default_rng(seed).permutation(len(self.cells))
        return replace(self, cells=self.cells[order])

    def subspaces(self, lens: lb.Lens, layers: Sequence[int], rank: int) -> list[lb.Subspace]:
        """For editing, so not standardised: the model's own geometry is the one that is edited."""
        fits = (lb.pls(self.activations[layer], self.cells, rank) for layer in layers)
        return [
            fit.subspace(lb.residual(n), lens.name) for n, fit in zip(layers, fits, strict=True)
        ]
