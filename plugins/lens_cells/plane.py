"""The plane in which one layer's attributes move as their two indices change."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import lens_binding as lb
from lens_cells.attributes import Attributes


@lb.storable
@dataclass(frozen=True, eq=False)
class Plane(lb.Saved):
    """Fitted from cells to activations. Inverting a weak decoder would ask for enormous edits."""

    subspace: lb.Subspace
    encoder: lb.Probe
    """(entity, relation) to the typical activation there."""

    @classmethod
    def fit(cls, lens: lb.Lens, attributes: Attributes, layer: int) -> "Plane":
        h = attributes.activations[layer]
        encoder = lb.ridge(attributes.cells, h, penalty=1e-3)
        return cls(
            lb.Subspace(encoder.weights.T, lb.residual(layer), lens.name, h.mean(0)), encoder
        )

    def move_to(
        self, point: Sequence[float | int], at: lb.Positions, strength: float | int = 1
    ) -> lb.Recipe:
        """Within the plane, put these tokens where an attribute of that (entity, relation) lies."""
        return self.subspace.swap(self.encoder(torch.tensor(point)), at, strength)
