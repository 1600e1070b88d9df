"""Recipes that write a change of the board into the model, by way of a probe at each layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_othello.cases import Cases
from lens_othello.probing import CLASSES, SQUARES
from lens_othello.states import States

Table = Float[Tensor, "64 3 3 width"]
"""What to add, for each square, to turn each class into each other."""


def towards_target(probe: lb.RoleProbe) -> Table:
    """The paper's linear edit: the target class's own direction, whatever was there before."""
    unit = F.normalize(probe.weights_.reshape(-1, SQUARES, CLASSES), dim=0).permute(1, 2, 0)
    return unit[:, None].expand(-1, CLASSES, -1, -1)


def rebinding(probe: lb.TPRProbe) -> Table:
    """The paper's TPR edit: the shortest step that adds r (f′ − f)ᵀ to the binding matrix."""
    [roles], [fillers] = probe.roles_, probe.fillers_
    writer = torch.linalg.pinv(probe.reader_.flatten(1), rtol=1e-5)
    bound = torch.einsum("sr,cf->scrf", roles, fillers).flatten(2)
    return _differences(bound @ writer)


def encoding(x: Float[Tensor, "state width"], boards: Int[Tensor, "state 64"]) -> Table:
    """No probe: how the activations differ, on average, for boards that differ in one square."""
    present = F.one_hot(boards.long(), CLASSES).flatten(1).float()
    present -= present.mean(0)
    spread = torch.linalg.pinv((present.T @ present).double(), rtol=1e-6).float()
    return _differences((spread @ (present.T @ x)).view(SQUARES, CLASSES, -1))


@lb.storable
@dataclass(frozen=True, eq=False)
class BoardEditor(lb.Saved):
    tables: Mapping[int, Tensor]
    """A `Table` for each layer."""
    spreads: Mapping[int, float]
    """Each layer's typical distance from its mean activation: the length of a step of scale 1."""

    @classmethod
    def of(cls, states: States, table: Callable[[Tensor], Tensor]) -> "BoardEditor":
        """`table` makes one layer's from its activations."""
        layers = states.activations.items()
        spreads = {layer: x.var(0).sum().sqrt().item() for layer, x in layers}
        return cls({layer: table(x) for layer, x in layers}, spreads)

    def steps(self, cases: Cases, emphasis: Any = None) -> Float[Tensor, "layer case width"]:
        """`emphasis` has a weight for each of a case's squares. By default they are equal."""
        shares = torch.ones(1) if emphasis is None else torch.as_tensor(emphasis).float()
        cells = cases.squares, cases.sources, cases.targets
        sums = {n: (table[cells] * shares[:, None]).sum(1) for n, table in self.tables.items()}
        return torch.stack([self.spreads[n] * F.normalize(step, dim=1) for n, step in sums.items()])

    def recipes(self, steps: Tensor, scale: float | int, first_layer: int = 0) -> list[lb.Recipe]:
        """Add the steps at each case's last move, in every layer from the first."""
        return [
            lb.Recipe(lb.residual(layer), lb.Last(), lb.Add(step, scale))
            for layer, step in zip(self.tables, steps, strict=True)
            if layer >= first_layer
        ]


def _differences(vectors: Float[Tensor, "64 3 width"]) -> Table:
    return vectors[:, None, :] - vectors[:, :, None]
