"""The texts that are edited, each in a subspace that never saw its form or its instance."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_fars.reading import Vectors, read
from lens_fars.subspaces import Finder
from lens_fars.texts import Texts

NO_EDIT = "no edit"
CACHED_ROWS = 8  # of logits: so many stay in a CPU's cache while they are scored

Steps = Float[np.ndarray, "..."]
"""(…, target, width)"""


@dataclass(frozen=True)
class Targets:
    """The first fold of instances. The others are what the subspaces are fitted to."""

    texts: Texts
    prompts: Sequence[lb.Prompt]
    activations: Mapping[int, np.ndarray]
    """Of all the texts' last tokens, by layer."""
    rows: Int[np.ndarray, " target"]
    log_p: Float[Tensor, "target vocab"]
    """Of the token after each target, unedited."""

    @classmethod
    def read(
        cls, lens: lb.Lens, texts: Texts, prompts: Sequence[lb.Prompt], layers: Sequence[int]
    ) -> "Targets":
        last, rows = lens.shape.n_layers - 1, np.flatnonzero(texts.folds == 0)
        found = read(lens, prompts, {*layers, last})
        log_p = lens.unembed(torch.from_numpy(found[last][rows])).log_softmax(-1)
        return cls(texts, prompts, {layer: found[layer] for layer in layers}, rows, log_p)

    @property
    def labels(self) -> Texts:
        return self.texts[self.rows]

    def own(self, layer: int) -> Vectors:
        return self.activations[layer][self.rows]

    def projector(self, layer: int, find: Finder) -> Callable[[np.ndarray], np.ndarray]:
        """Takes a vector for each target to its part in that target's subspace."""
        texts, x, bases = self.texts, self.activations[layer], {}
        for form in np.unique(texts.forms[self.rows]):
            fit = (texts.folds != 0) & (texts.forms != form)
            bases[form] = find(x[fit], texts.concepts[fit], texts.forms[fit])

        def inside(steps: np.ndarray) -> np.ndarray:
            parts = np.empty_like(steps)
            for form, basis in bases.items():
                chosen = texts.forms[self.rows] == form
                parts[..., chosen, :] = steps[..., chosen, :] @ basis @ basis.T
            return parts

        return inside

    def scan(
        self,
        lens: lb.Lens,
        steps: Mapping[int, Mapping[str, np.ndarray]],
        metric: Callable[[Tensor, Tensor], Tensor],
    ) -> xr.DataArray:
        """Add each layer's each (donor, target, width) steps at the last token, one at a time."""

        def in_pieces(logits: Tensor, examples: Tensor) -> Tensor:
            size = CACHED_ROWS if logits.is_cpu else len(logits)
            return torch.cat(list(map(metric, logits.split(size), examples.split(size))))

        variants: list[Any] = [
            lb.Recipe(lb.residual(layer), lb.Last(), lb.Add(step)) if step.any() else []
            for layer, edits in steps.items()
            for by_donor in edits.values()
            for step in by_donor
        ]
        prompts, edits = [self.prompts[row] for row in self.rows], list(next(iter(steps.values())))
        values = lens.scan(prompts, variants, metric=in_pieces).values
        shaped = values.reshape(len(prompts), len(steps), len(edits), -1, values.shape[-1])
        axes = ("target", "layer", "edit", "donor", "value")
        return xr.DataArray(shaped, {"layer": list(steps), "edit": edits}, axes)


def lead(logits: Float[Tensor, "row vocab"], pairs: Int[Tensor, "row 2"]) -> Float[Tensor, " row"]:
    """How far each row's first token is ahead of its second."""
    first, second = logits.gather(1, pairs.to(logits.device)).unbind(1)
    return first - second


def as_long_as(steps: Steps, real: Steps) -> Steps:
    """A control keeps its directions, and moves each target as far as the real edit does."""
    lengths, wanted = (np.linalg.norm(s, axis=-1, keepdims=True) for s in (steps, real))
    return steps * wanted / lengths.clip(min=1e-20)
