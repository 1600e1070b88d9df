"""Naming cells that the probe was not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Bool, Int
from scipy.sparse.csgraph import connected_components
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import Attributes
from lens_cells.decoding import Decoders, check_varied, from_places
from lens_cells.stimuli.discourse import digest
from lens_cells.stimuli.generator import Variant
from lens_cells.studies.base import DiscourseStudy, three_ways

TRILINEAR, ADDITIVE, FREE = "trilinear", "additive", "free per cell"
PENALTIES = (1.0, 0.1, 0.01, 0.001)
PLS_RANKS = 24

Grid = tuple[int, int]


@dataclass(frozen=True)
class CellProbe:
    kind: str
    penalty: float
    rank: int | None = None

    def fitted(self, x: Tensor, cells: Tensor, grid: Grid, steps: int, seed: int) -> lb.RoleProbe:
        if self.kind == ADDITIVE:  # a softmax over sums is one softmax for each index
            return lb.LinearProbe(penalty=self.penalty, steps=steps, seed=seed).fit(x, cells - 1)
        probe = lb.LinearProbe() if self.rank is None else lb.TPRProbe((), (self.rank,) * 2)
        probe.set_params(penalty=self.penalty, steps=steps, seed=seed)
        return probe.fit(x, (cells[:, 0] - 1) * grid[1] + cells[:, 1] - 1, grid)

    def right(self, probe: lb.RoleProbe, x: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        named = probe.predict(x)
        if self.kind != ADDITIVE:
            named = torch.stack(torch.unravel_index(named, grid), dim=1)
        return (named + 1 == cells).all(1)


@dataclass(frozen=True, kw_only=True)
class Trilinear(DiscourseStudy):
    """Name cells held out from training, with logit(e, r) = uₑᵀ B(h) vᵣ and with simpler probes."""

    variant: Variant = "interleaved"
    filler: int = 1
    n: int = 168
    """How many discourses to generate. A sixth choose the settings; a quarter test them."""
    folds: int = 4
    """Each fold holds out some diagonals of the grid, and each cell is held out once."""
    ranks: tuple[int, ...] = (2, 3, 4)
    """The widths to try for the entity and relation embeddings."""
    steps: int = 150

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 12, "folds": 3, "ranks": (2,), "steps": 5}}

    def check(self) -> None:
        self.require(n=6, folds=3, steps=1)
        if not self.ranks or min(self.ranks) < 1:
            raise lb.LensError(f"ranks is {self.ranks}. Give whole numbers, 1 or more.")
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        splits = self.splits(*three_ways(self.n))
        parts = [Attributes.read(lens, part, range(lens.shape.n_layers)) for part in splits]
        train, validation, test = parts
        check_varied(test)
        fair = self._reachable(train.cells, test.cells)
        layer = Decoders.fit(train, validation, PLS_RANKS).layer
        shapes = [*((TRILINEAR, rank) for rank in self.ranks), (ADDITIVE, None), (FREE, None)]
        candidates = [CellProbe(kind, p, rank) for kind, rank in shapes for p in PENALTIES]
        right = {candidate: self._by_fold(candidate, parts, layer) for candidate in candidates}

        def accuracy(candidate: CellProbe, part: int, unseen: bool) -> Tensor:
            wanted = self._held_out(parts[part].cells) == unseen
            return (right[candidate][part] & wanted).sum(0) / wanted.sum(0)

        def best(kind: str, unseen: bool) -> CellProbe:
            of_kind = [candidate for candidate in candidates if candidate.kind == kind]
            return max(of_kind, key=lambda c: accuracy(c, 1, unseen).mean().item())

        chosen = {kind: best(kind, True) for kind in (TRILINEAR, ADDITIVE, FREE)}
        new = {kind: accuracy(candidate, 2, True)[fair] for kind, candidate in chosen.items()}
        old = {kind: accuracy(best(kind, False), 2, False) for kind in chosen}
        placed, tested = self._from_places(*parts)[fair], test.among(fair)
        table = pd.DataFrame(
            {
                "held-out cells": {kind: values.mean().item() for kind, values in new.items()},
                "trained cells": {kind: values.mean().item() for kind, values in old.items()},
                "penalty": {kind: candidate.penalty for kind, candidate in chosen.items()},
                "rank": {kind: candidate.rank for kind, candidate in chosen.items()},
            }
        )
        return lb.Result(
            title="Binding cells that the probe was not trained on",
            summary=f"At layer {layer}. Each probe chooses among all the cells, on new discourses. "
            "The validation discourses, with all their cells, chose the layer and its settings.",
            claims=lb.judge(_evidence(new, placed, tested), self.seed),
            metrics={
                "trilinear_accuracy": new[TRILINEAR].mean(),
                "additive_accuracy": new[ADDITIVE].mean(),
                "free_accuracy": new[FREE].mean(),
                "layer": layer,
            },
            arrays={
                "right": xr.DataArray(
                    torch.stack(list(new.values())), {"probe": list(new)}, ("probe", "token")
                )
            },
            tables={"Accuracy, and the settings for held-out cells": table},
            figures=[_figure(kind, new[kind], tested.cells) for kind in (TRILINEAR, ADDITIVE)],
            provenance=digest(*splits),
        )

    def _held_out(self, cells: Int[Tensor, "token 2"]) -> Bool[Tensor, "fold token"]:
        return cells.sum(1) % self.folds == torch.arange(self.folds)[:, None]

    def _reachable(self, trained: Tensor, cells: Tensor) -> Bool[Tensor, " token"]:
        """Whether trained cells link each token's entity to its relation."""
        size = 1 + int(max(trained.max(), cells.max()))
        fair = torch.zeros(len(cells), dtype=torch.bool)
        for unseen, asked in zip(self._held_out(trained), self._held_out(cells), strict=True):
            links = np.zeros((2 * size, 2 * size))
            links[trained[~unseen, 0], size + trained[~unseen, 1]] = 1
            groups = torch.from_numpy(connected_components(links, directed=False)[1])
            fair |= asked & (groups[cells[:, 0]] == groups[size + cells[:, 1]])
        if not fair.any():
            raise lb.LensError("No held-out cell follows from the others. Use a larger grid.")
        return fair

    def _from_places(self, train: Attributes, validation: Attributes, test: Attributes) -> Tensor:
        """Whether each token's place names its cell, to a decoder not trained on that cell."""
        right = torch.zeros(len(test.cells), dtype=torch.bool)
        for unseen, asked in zip(*map(self._held_out, (train.cells, test.cells)), strict=True):
            guesses = from_places(train.among(~unseen), validation, test)["position and count"]
            right |= asked & (guesses.round() == test.cells).all(1)
        return right

    def _by_fold(
        self, candidate: CellProbe, parts: Sequence[Attributes], layer: int
    ) -> list[Tensor]:
        """For each part, whether each fold's probe names each token's cell, as (fold, token)."""
        entities, relations = torch.cat([part.cells for part in parts]).amax(0).tolist()
        grid, train = (entities, relations), parts[0]
        scale = train.activations[layer].std(0).clamp(min=1e-6)
        xs = [part.activations[layer] / scale for part in parts]
        probes = [
            candidate.fitted(xs[0][~held], train.cells[~held], grid, self.steps, self.seed)
            for held in self._held_out(train.cells)
        ]
        return [
            torch.stack([candidate.right(probe, x, part.cells, grid) for probe in probes])
            for x, part in zip(xs, parts, strict=True)
        ]


def _evidence(new: Mapping[str, Tensor], placed: Tensor, test: Attributes) -> list[lb.Evidence]:
    guess = np.full(len(placed), 1 / len(test.cells.unique(dim=0)))
    rivals: dict[str, dict[str, Any]] = {
        "names cells that it was not trained on": {
            FREE: new[FREE],
            "a guess": guess,
            "position": placed,
        },
        "does so better than a sum of entity and relation scores": {ADDITIVE: new[ADDITIVE]},
    }
    return [
        lb.Evidence(
            statement=f"The trilinear probe {statement}.",
            rung="decodable",
            measure="accuracy on held-out cells",
            values=new[TRILINEAR],
            controls=controls,
            units=test.units,
            min_margin=0.05,
        )
        for statement, controls in rivals.items()
    ]


def _figure(kind: str, right: Tensor, cells: Tensor) -> lb.Figure:
    table = pd.DataFrame(cells.numpy(), columns=["entity", "relation"]).assign(right=right.numpy())
    means = table.groupby(["entity", "relation"]).right.mean().to_xarray()
    caption = "Each cell's accuracy, under the probe that was not trained on it."
    return lb.Figure.heatmap(f"The {kind} probe", means, caption, label="accuracy", limit=1)
