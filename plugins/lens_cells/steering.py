"""Vectors that move a question, or an attribute, one cell along an index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import residual
from lens_cells.quiz import Case
from lens_cells.stimuli.discourse import INDICES, Cell

PLACES = ("context attribute", "query token", "last token")


@lb.storable
@dataclass(frozen=True, eq=False)
class Steering(lb.Saved):
    """In the context, the answer's attribute and its rival's are moved into each other's cells."""

    index: str
    place: str
    layers: Sequence[int]
    vectors: Float[Tensor, "layer token d_model"]
    scale: float | int = 1.0

    def recipes(self, cases: Sequence[Case]) -> list[lb.Recipe]:
        at = lb.Each([_tokens(c, self.index, self.place, c.rival(self.index)) for c in cases])
        return [
            lb.Recipe(residual(layer), at, lb.Add(vectors.repeat(len(cases), 1), self.scale))
            for layer, vectors in zip(self.layers, self.vectors, strict=True)
        ]

    def using(self, layers: Sequence[int], scale: float | int) -> "Steering":
        rows = [self.layers.index(layer) for layer in layers]
        return replace(self, layers=list(layers), vectors=self.vectors[rows], scale=scale)

    def control(self, seed: int) -> "Steering":
        """The same lengths at every layer, turned together in a random direction."""
        return replace(self, vectors=lb.rotate_randomly(self.vectors, seed))


def fit_steering(
    lens: lb.Lens,
    cases: Sequence[Case],
    indices: Sequence[str],
    layers: Sequence[int],
    rank: int = 5,
) -> list[Steering]:
    """For each index and place: the mean change when the cases move, inside a PLS subspace.

    A moved case has the same question and the same answer, one cell further on. So the vectors
    can carry an index, and no word.
    """
    rivals = {index: [case.rival(index) for case in cases] for index in indices}
    before = _read(lens, cases, rivals, layers)
    found = []
    for index in indices:
        moved = [_moved(case, index) for case in cases]
        after = _read(lens, moved, {index: [case.cell for case in cases]}, layers)
        start = torch.tensor([case.cell[INDICES.index(index)] for case in cases])
        for place in PLACES:
            both = torch.stack([before[index, place], after[index, place]], dim=1)
            # Before the move and after it, of the answer and then of its rival.
            labels = start[:, None] + torch.tensor([[0, 1], [1, 0]])[:, None, : both.shape[3]]
            vectors = [
                _vector(h, labels, residual(n), rank) for n, h in zip(layers, both, strict=True)
            ]
            found.append(Steering(index, place, list(layers), torch.stack(vectors)))
    return found


def _vector(
    runs: Float[Tensor, "2 case token d_model"],
    labels: Int[Tensor, "2 case token"],
    site: lb.Site,
    rank: int,
) -> Float[Tensor, "token d_model"]:
    fit, change = lb.pls(runs.flatten(0, 2), labels.flatten(), rank), (runs[1] - runs[0]).mean(0)
    return fit.subspace(site).project(change) if fit.rank else 0 * change


def _moved(case: Case, index: str) -> Case:
    other = case.counterfactual(index)
    return replace(other, discourse=other.discourse.with_attributes_swapped(case.cell, other.cell))


def _tokens(case: Case, index: str, place: str, rival: Cell) -> lb.Positions:
    if place == "context attribute":
        return case.discourse.at([case.cell, rival])
    return case.query_token(index) if place == "query token" else lb.Last()


def _read(
    lens: lb.Lens, cases: Sequence[Case], rivals: dict[str, list[Cell]], layers: Sequence[int]
) -> dict[tuple[str, str], Tensor]:
    """(layer, case, token, d_model) for each index and place, from one pass."""
    places = {
        (index, place): lb.Each(
            [_tokens(c, index, place, r) for c, r in zip(cases, cells, strict=True)]
        )
        for index, cells in rivals.items()
        for place in PLACES
    }
    reads = [lb.Recipe(residual(layer), at) for at in places.values() for layer in layers]
    captured = iter(lens.capture([case.prompt for case in cases], reads))
    return {
        key: einops.rearrange(
            [next(captured) for _ in layers], "l (c t) d -> l c t d", c=len(cases)
        )
        for key in places
    }
