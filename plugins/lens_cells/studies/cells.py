"""The headline study."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import lens_binding as lb
from lens_cells import grid
from lens_cells.attributes import Attributes
from lens_cells.decoding import Decoding, r2
from lens_cells.stimuli.discourse import INDICES, digest
from lens_cells.stimuli.generator import Variant
from lens_cells.studies.base import DiscourseStudy, published, three_ways


@dataclass(frozen=True, kw_only=True)
class Cells(DiscourseStudy):
    """Decode each attribute's entity and relation index, against what position gives away."""

    variant: Variant = "interleaved"
    """plain, shuffled, ablated and separated keep each entity's facts together, so position gives
    the entity away. interleaved mixes them."""
    filler: int = 1
    """How many unrelated sentences to scatter through each discourse."""
    n: int = 168
    """How many discourses to generate. A sixth choose the layer and rank; a quarter test them."""
    ranks: int = 24
    """The highest rank to try."""
    spacing: tuple[float, ...] = (0.0, 1.0, 5.0, 6.0, 15.0, 16.0, 20.0, 21.0)
    """Hand-set values for indices 1, 2, …, to compare with even spacing."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 12, "ranks": 3}}

    def check(self) -> None:
        self.require(n=6, ranks=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        splits, layers = self.splits(*three_ways(self.n)), range(lb.EMBEDDING, lens.shape.n_layers)
        train, validation, test = (Attributes.read(lens, part, layers) for part in splits)
        decoding = Decoding.run(train, validation, test, self.ranks, self.seed)
        decoders, decoded = decoding.decoders, decoding.predicted
        layer, subspace = decoders.layer, decoders.subspace(lens)
        held_out = test.activations[layer]
        inside = subspace.coordinates(held_out)
        by_rank = self._by_rank(train, test, layer)
        return lb.Result(
            title="Binding cells",
            summary=f"The validation split chose layer {layer} and rank {decoders.rank}. A test "
            f"discourse:\n{splits[-1][0].text[:600]}",
            claims=lb.judge(decoding.evidence(published(0.99, "both indices, rank 15")), self.seed),
            metrics={
                **decoding.metrics(),
                "cell_accuracy": (decoded.round() == test.cells).all(1).float().mean(),
                "grid_regularity": grid.regularity(decoded, test.cells),
                "grid_additivity": grid.additivity(inside, test.cells),
            },
            arrays={
                "validation_r2": decoders.validation,
                "test_r2": decoders.score(test),
                "by_layer": decoding.by_layer,
                "by_rank": by_rank,
                "decoded": _by_token(decoded),
                "cells": _by_token(test.cells),
            },
            tables={
                "Decoders and controls": _comparison(decoding, by_rank),
                "Other spacings of the indices": self._spacings(train, test, layer, decoders.rank),
            },
            figures=[
                grid.grid_figure(decoded, test.cells),
                decoding.layer_figure(),
                lb.Figure.lines(
                    "PLS against unsupervised directions",
                    by_rank.mean("index"),
                    f"Held-out R² at layer {layer}, averaged over both indices. ICA rotates PCA's "
                    "directions, so they meet at the highest rank; its best are taken first.",
                    label="R²",
                    dashed=["permuted labels"],
                ),
                lb.Figure.heatmap(
                    "Layer by rank",
                    decoders.validation.mean("index"),
                    "Validation R², averaged over both indices. The choice is ringed.",
                    label="R²",
                    marked=[(layer - lb.EMBEDDING, decoders.rank - 1)],
                    limit=1,
                ),
                grid.cosine_figure("Cosines inside the subspace", inside, test.cells),
                grid.cosine_figure("Cosines in the whole residual stream", held_out, test.cells),
            ],
            objects={"subspace": subspace, "probe": decoders.probe},
            provenance=digest(*splits),
        )

    def _by_rank(self, train: Attributes, test: Attributes, layer: int) -> xr.DataArray:
        x, ranks = train.activations[layer], self.ranks
        scale = x.std(0).clamp(min=1e-6)  # every method gets standardised features
        x, shuffled = x / scale, train.permuted(self.seed).cells
        fits = {
            "PLS": lb.pls(x, train.cells, ranks, standardise=True),
            "PCA": lb.pca(x, ranks, train.cells, seed=self.seed),
            "ICA": lb.ica(x, ranks, train.cells, seed=self.seed),
            "permuted labels": lb.pls(x, shuffled, ranks, standardise=True),
        }
        held_out = test.activations[layer] / scale
        scores = [r2(fit.predict_by_rank(held_out, ranks), test.cells) for fit in fits.values()]
        axes = {"decoder": list(fits), "rank": range(1, ranks + 1), "index": list(INDICES)}
        return xr.DataArray(torch.stack(scores), axes, name="r2")

    def _spacings(self, train: Attributes, test: Attributes, layer: int, rank: int) -> pd.DataFrame:
        largest = int(max(train.cells.max(), test.cells.max()))
        spacings: dict[str, Callable[[Tensor], Tensor]] = {
            "even": torch.Tensor.float,
            "exponential": lambda cells: torch.exp((cells - train.cells.amax(0)).float()),
            "logarithmic": torch.log,
        }
        if largest <= len(self.spacing):
            spacings["hand-set"] = lambda cells: torch.tensor(self.spacing).float()[cells - 1]
        rows = {}
        for name, spaced in spacings.items():
            fit = lb.pls(train.activations[layer], spaced(train.cells), rank, standardise=True)
            rows[name] = r2(fit.probe()(test.activations[layer]), spaced(test.cells)).tolist()
        return _r2_table(rows)


def _comparison(decoding: Decoding, by_rank: xr.DataArray) -> pd.DataFrame:
    methods = by_rank.sel(decoder=["PLS", "PCA", "ICA"], rank=decoding.decoders.rank)
    rows = dict(zip(methods.decoder.values.tolist(), methods.values.tolist(), strict=True))
    controls = {n: r2(p, decoding.test.cells).tolist() for n, p in decoding.controls.items()}
    guesses = {"PLS": decoding.predicted, **decoding.controls}
    regular = {name: grid.regularity(guess, decoding.test.cells) for name, guess in guesses.items()}
    return _r2_table(rows | controls).assign(**{"grid regularity": pd.Series(regular)})


def _r2_table(rows: dict[str, list[float]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(rows, "index", columns=[f"{index} R²" for index in INDICES])


def _by_token(values: Tensor) -> xr.DataArray:
    return xr.DataArray(values, {"index": list(INDICES)}, ("token", "index"))
