"""Three ways to steer by pairs of texts: a concept vector, a few heads, or every layer at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_concepts.scores import TOKENS_AT_ONCE, parted
from lens_concepts.tables import read_contrasts

Sides = Float[Tensor, "2 contrast *feature"]
"""The positive texts' activations, and the negative ones'."""


@lb.storable
@dataclass(frozen=True, eq=False, repr=False)
class Step(lb.Edit):
    subspace: lb.Subspace
    length: float | int
    keeps_norm: bool = False

    def apply(self, current: Tensor, values: Any) -> Tensor:
        moved = current + self.length * self.subspace.basis[:, 0].to(current)
        return (
            F.normalize(moved, dim=-1) * current.norm(dim=-1, keepdim=True)
            if self.keeps_norm
            else moved
        )


@lb.storable
@dataclass(frozen=True, eq=False)
class Steering(lb.Saved):
    """Steps along some directions, at every token and at each one that is generated."""

    directions: Sequence[lb.Subspace]
    lengths: Sequence[float]
    keeps_norm: bool = False

    def recipes(self, scale: float | int = 1, at: lb.Positions | None = None) -> list[lb.Recipe]:
        return [
            lb.Recipe(
                direction.site, at or lb.Every(), Step(direction, scale * length, self.keeps_norm)
            )
            for direction, length in zip(self.directions, self.lengths, strict=True)
        ]

    def scaled(self, scale: float | int) -> "Steering":
        return replace(self, lengths=[scale * length for length in self.lengths])

    def random(self, seed: int = 0) -> "Steering":
        """A control: other directions, with the same lengths and the same angles between them."""
        turned = (replace(d, basis=lb.rotate_randomly(d.basis.T, seed).T) for d in self.directions)
        return replace(self, directions=list(turned))

    def compare(
        self, lens: lb.Lens, prompts: Sequence[str], *, tokens: int = 20, seed: int = 0
    ) -> pd.DataFrame:
        """Generations side by side, all sampled with the same random numbers."""
        table = {"prompt": list(prompts)}
        for name, scale in {"against": -1, "unsteered": 0, "steered": 1}.items():
            table[name] = lens.generate(
                prompts,
                under=self.recipes(scale),
                max_new_tokens=tokens,
                temperature=0.7,
                seed=seed,
            )
        return pd.DataFrame(table)


def read_sides(
    lens: lb.Lens, contrasts: Any, sites: Sequence[lb.Site], *, last: bool = False
) -> list[Sides]:
    """At each site: the mean over the tokens from where two texts part, or else the last token."""
    texts = [
        (stem, stem + end) for stem, *ends in map(parted, read_contrasts(contrasts)) for end in ends
    ]
    spans, parts = (lb.Span(len(stem), len(text), last) for stem, text in texts), []
    for prompts in lens.in_parts((text for _, text in texts), TOKENS_AT_ONCE):
        chosen = lb.Each([next(spans) for _ in prompts])
        counts = list(map(len, lens.locate(prompts, chosen)))
        captured = lens.capture(prompts, sites, chosen)
        parts.append([torch.stack([own.mean(0) for own in x.split(counts)]) for x in captured])
    return [
        torch.cat(own).unflatten(0, (-1, 2)).transpose(0, 1) for own in zip(*parts, strict=True)
    ]


def concept_vectors(lens: lb.Lens, contrasts: Any, layers: Iterable[int]) -> dict[int, Steering]:
    """The mean difference between positive and negative texts, for each layer on its own."""
    sites = {layer: lb.residual(layer) for layer in layers}
    sides = read_sides(lens, contrasts, list(sites.values()))
    return {
        layer: _along(lens, {site: (positive - negative).mean(0)})
        for (layer, site), (positive, negative) in zip(sites.items(), sides, strict=True)
    }


def in_context_vector(lens: lb.Lens, contrasts: Any) -> Steering:
    """Liu et al.: the first principal direction of the last tokens' differences at all layers."""
    sites = list(map(lb.residual, range(lens.shape.n_layers)))
    positive, negative = torch.cat(read_sides(lens, contrasts, sites, last=True), 2)
    differences = positive - negative
    axis = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    steps = ((differences @ axis).mean() * axis).view(len(sites), -1) / len(sites)
    return replace(_along(lens, dict(zip(sites, steps, strict=True))), keeps_norm=True)


@dataclass(frozen=True)
class HeadProbes:
    """Inference-time intervention (Li et al.): which heads tell the sides apart, and how."""

    accuracy: Float[np.ndarray, "layer head"]
    """The mean probability of the right side on validation, where a hard count would often tie."""
    steps: Float[Tensor, "layer head d_head"]
    """Along the difference of the class means, and one standard deviation long."""

    @classmethod
    def fit(cls, lens: lb.Lens, training: Any, validation: Any) -> "HeadProbes":
        sites = [lb.Site("z", layer) for layer in range(lens.shape.n_layers)]
        seen, new = (torch.stack(read_sides(lens, own, sites), 2) for own in (training, validation))
        accuracy = np.empty(seen.shape[2:4])
        for head in np.ndindex(accuracy.shape):
            x, fresh = (sides[:, :, *head].flatten(0, 1) for sides in (seen, new))
            probe = lb.logistic(x, np.repeat([1, 0], len(x) // 2))
            odds = probe(fresh).diff(dim=1).view(2, -1) * torch.tensor([[1], [-1]])
            accuracy[head] = odds.sigmoid().mean()
        directions = F.normalize((seen[0] - seen[1]).mean(0), dim=-1)
        return cls(accuracy, directions * (seen * directions).sum(-1, keepdim=True).std((0, 1)))

    def ranked(self) -> list[lb.Head]:
        return sorted(np.ndindex(self.accuracy.shape), key=lambda head: -self.accuracy[head])

    def steering(self, lens: lb.Lens, heads: Iterable[lb.Head]) -> Steering:
        return _along(lens, {lb.Site("z", *head): self.steps[head] for head in heads})


def _along(lens: lb.Lens, steps: dict[lb.Site, Tensor]) -> Steering:
    moving = {site: step for site, step in steps.items() if step.any()}
    directions = [lb.Subspace(step, site, lens.name) for site, step in moving.items()]
    return Steering(directions, [float(step.norm()) for step in moving.values()])
