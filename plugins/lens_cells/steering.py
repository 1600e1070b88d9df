"""Vectors that move a question, or an attribute, one cell along an index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import einops
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import at_attributes
from lens_cells.stimuli.case import Case
from lens_cells.stimuli.discourse import INDICES, Cell

PLACES = CONTEXT, QUERY, LAST = "context attribute", "query token", "last token"


@lb.storable
@dataclass(frozen=True, eq=False)
class Steering(lb.Saved):
    """In the context, the answer's attribute and its rival's are moved into each other's cells."""

    index: str
    place: str
    projected: bool
    """Whether the vectors are confined to the subspace in which attributes carry this index."""
    layers: Sequence[int]
    vectors: Float[Tensor, "layer token d_model"]
    scale: float | int = 1.0

    @property
    def name(self) -> str:
        return f"{self.index} at the {self.place}{', in the subspace' * self.projected}"

    def recipes(self, cases: Sequence[Case]) -> list[lb.Recipe]:
        at = lb.Each([_tokens(c, self.index, self.place, c.rival(self.index)) for c in cases])
        return [
            lb.Recipe(lb.residual(layer), at, lb.Add(vectors.repeat(len(cases), 1), self.scale))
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
    """For each index and place: the mean change when the cases move one cell on.

    A moved case has the same answer, so the vectors can carry an index and not that word. The last
    token has no projected form: a PLS refitted there would have the mean change as its first
    component, and so would leave it as it is.
    """
    discourses = [case.discourse for case in cases]
    cells = torch.tensor([fact.cell for discourse in discourses for fact in discourse.facts])
    at = {
        key: at
        for i in indices
        for key, at in _places(cases, i, [c.rival(i) for c in cases]).items()
    }
    before = _read(lens, cases, at | {("every", "attribute"): at_attributes(discourses)}, layers)
    found = []
    for index in indices:
        moved = [_moved(case, index) for case in cases]
        after = _read(lens, moved, _places(moved, index, [case.cell for case in cases]), layers)
        subspaces = [
            lb.pls(h, cells[:, INDICES.index(index)], rank).subspace(lb.residual(layer))
            for layer, h in zip(layers, before["every", "attribute"], strict=True)
        ]
        for place in PLACES:
            changes = after[index, place] - before[index, place]
            whole = einops.reduce(changes, "l (case t) d -> l t d", "mean", case=len(cases))
            if place != LAST:
                inside = torch.stack(list(map(lb.Subspace.project, subspaces, whole)))
                found.append(Steering(index, place, True, list(layers), inside))
            found.append(Steering(index, place, False, list(layers), whole))
    return found


def _moved(case: Case, index: str) -> Case:
    other = case.counterfactual(index)
    return replace(other, discourse=other.discourse.with_attributes_swapped(case.cell, other.cell))


def _tokens(case: Case, index: str, place: str, rival: Cell) -> lb.Positions:
    if place == CONTEXT:
        return case.discourse.at([case.cell, rival])
    return case.query_token(index) if place == QUERY else lb.Last()


def _places(
    cases: Sequence[Case], index: str, rivals: Sequence[Cell]
) -> dict[tuple[str, str], lb.Positions]:
    pairs = list(zip(cases, rivals, strict=True))
    return {
        (index, place): lb.Each([_tokens(case, index, place, rival) for case, rival in pairs])
        for place in PLACES
    }


def _read(
    lens: lb.Lens,
    cases: Sequence[Case],
    places: dict[tuple[str, str], lb.Positions],
    layers: Sequence[int],
) -> dict[tuple[str, str], Tensor]:
    """(layer, token, d_model) at each place, from one pass."""
    reads = [lb.Recipe(lb.residual(layer), at) for at in places.values() for layer in layers]
    captured = iter(lens.capture([case.prompt for case in cases], reads))
    return {key: torch.stack([next(captured) for _ in layers]) for key in places}
