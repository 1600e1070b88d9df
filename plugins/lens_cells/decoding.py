"""Decode cells from activations, and from everything else that might give them away."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Shaped
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import Attributes
from lens_cells.stimuli.discourse import INDICES

SMALLEST_MARGIN = 0.05  # of R²
PLACE_FEATURES = {"token position": [0], "attribute count": [1], "position and count": [0, 1]}
LOWEST_DRAWN = -0.25  # an overfitted decoder can fall far below zero on new words
LEAF_SIZES = (1, 4, 16, 64, 256, 10**9)

Cells = Shaped[Tensor, "token 2"]


def spread(cells: Cells) -> Float[Tensor, "token 2"]:
    """Each token's squared distance from the mean, in units of the variance."""
    squares = (cells - cells.float().mean(0)) ** 2
    return squares / squares.mean(0)


def explained(
    predicted: Float[Tensor, "*fit token 2"], cells: Cells
) -> Float[Tensor, "*fit token 2"]:
    """Each token's part in R², which is the mean of these."""
    return spread(cells) - (predicted - cells) ** 2 / cells.float().var(0, correction=0)


def r2(predicted: Float[Tensor, "*fit token 2"], cells: Cells) -> Float[Tensor, "*fit 2"]:
    return explained(predicted, cells).mean(-2)


def check_varied(*parts: Attributes) -> None:
    for column, index in enumerate(INDICES):
        if any(len(part.cells[:, column].unique()) < 2 for part in parts):
            raise lb.LensError(
                f"In one of the splits, every attribute has the same {index} index. Give more "
                "discourses that have two or more entities and relations."
            )


@dataclass(frozen=True)
class Decoders:
    """A PLS decoder for every layer and rank, and the one that the validation split chooses."""

    fits: Mapping[int, lb.Components]
    validation: xr.DataArray
    """R², as (layer, rank, index)."""

    @classmethod
    def fit(cls, train: Attributes, validation: Attributes, ranks: int) -> "Decoders":
        check_varied(train, validation)
        fits = {
            layer: lb.pls(activations, train.cells, ranks, standardise=True)
            for layer, activations in train.activations.items()
        }
        return cls(fits, _by_layer_and_rank(fits, validation, ranks))

    def score(self, attributes: Attributes) -> xr.DataArray:
        return _by_layer_and_rank(self.fits, attributes, self.validation.sizes["rank"])

    @property
    def layer(self) -> int:
        blocks = self.validation.sel(
            layer=[n for n in self.fits if n != lb.EMBEDDING] or [lb.EMBEDDING]
        )
        return int(blocks.mean("index").max("rank").idxmax())

    @property
    def rank(self) -> int:
        return int(self.validation.sel(layer=self.layer).mean("index").idxmax())

    @property
    def probe(self) -> lb.Probe:
        return self.fits[self.layer].probe(self.rank)

    def subspace(self, lens: lb.Lens) -> lb.Subspace:
        return self.fits[self.layer].subspace(lb.residual(self.layer), lens.name, self.rank)

    def predict(self, attributes: Attributes) -> Float[Tensor, "token 2"]:
        return self.probe(attributes.activations[self.layer])

    def predict_from(self, layer: int, attributes: Attributes) -> Float[Tensor, "token 2"]:
        """At the rank that is best for each index in this layer."""
        ranks = self.validation.sel(layer=layer).idxmax("rank").values
        both = [self.fits[layer].probe(int(rank))(attributes.activations[layer]) for rank in ranks]
        return torch.stack([both[0][:, 0], both[1][:, 1]], dim=1)


def from_places(train: Attributes, validation: Attributes, test: Attributes) -> dict[str, Tensor]:
    """What regression trees predict from where a token stands, and nothing else."""

    def best(features: list[int], index: int) -> Tensor:
        x, y = train.places[:, features], train.cells[:, index]
        trees = [
            DecisionTreeRegressor(min_samples_leaf=n, random_state=0).fit(x, y) for n in LEAF_SIZES
        ]
        tree = max(
            trees, key=lambda t: t.score(validation.places[:, features], validation.cells[:, index])
        )
        return torch.tensor(tree.predict(test.places[:, features])).float()

    return {
        name: torch.stack([best(features, 0), best(features, 1)], dim=1)
        for name, features in PLACE_FEATURES.items()
    }


@dataclass(frozen=True)
class Decoding:
    """The chosen decoder and its controls, on the test split."""

    decoders: Decoders
    test: Attributes
    predicted: Tensor
    controls: Mapping[str, Tensor]

    @classmethod
    def run(
        cls, train: Attributes, validation: Attributes, test: Attributes, ranks: int, seed: int
    ) -> "Decoding":
        check_varied(test)
        decoders = Decoders.fit(train, validation, ranks)
        layer, shuffled = decoders.layer, train.permuted(seed).cells
        permuted = lb.pls(train.activations[layer], shuffled, decoders.rank, standardise=True)
        controls = {
            **from_places(train, validation, test),
            "embedding layer": decoders.predict_from(lb.EMBEDDING, test),
            "permuted labels": permuted.probe()(test.activations[layer]),
        }
        return cls(decoders, test, decoders.predict(test), controls)

    def evidence(self, published: lb.Published | None = None) -> list[lb.Evidence]:
        cells = self.test.cells
        return [
            lb.Evidence(
                statement=f"Attribute tokens carry their {index} index, beyond what position "
                "and the embeddings give away.",
                rung="decodable",
                measure="held-out R²",
                values=explained(self.predicted, cells)[:, column],
                controls={n: explained(p, cells)[:, column] for n, p in self.controls.items()},
                denominator=spread(cells)[:, column],
                units=self.test.units,
                min_margin=SMALLEST_MARGIN,
                published=published,
            )
            for column, index in enumerate(INDICES)
        ]

    def metrics(self) -> dict[str, float | int]:
        entity, relation = r2(self.predicted, self.test.cells).tolist()
        chosen = {"layer": self.decoders.layer, "rank": self.decoders.rank}
        return {"entity_r2": entity, "relation_r2": relation, **chosen}

    @cached_property
    def by_layer(self) -> xr.DataArray:
        """(layer, index), each at its own best rank, with p-values corrected across them all."""
        layers = list(self.decoders.fits)
        guesses = torch.stack([self.decoders.predict_from(layer, self.test) for layer in layers])
        unit = torch.nn.functional.normalize(guesses - guesses.mean(1, keepdim=True), dim=1).numpy()

        def correlation(cells: np.ndarray) -> np.ndarray:
            return np.einsum("lti,ti->li", unit, cells) / cells.std(0) / np.sqrt(len(cells))

        test = lb.permutation_test(correlation, self.test.cells.double(), within=self.test.units)
        scores = xr.DataArray(
            r2(guesses, self.test.cells), {"layer": layers, "index": list(INDICES)}
        )
        return scores.assign_coords(p=(scores.dims, test.p_corrected))

    def layer_figure(self) -> lb.Figure:
        scores = self.by_layer.drop_vars("p").T
        places = r2(self.controls["position and count"], self.test.cells).numpy()
        names = [f"{index}, from position" for index in INDICES]
        levels = (0 * scores + places[:, None]).assign_coords(index=names)
        return lb.Figure.lines(
            "Both indices, layer by layer",
            xr.concat([scores, levels], "index").clip(min=LOWEST_DRAWN),
            f"Held-out R² at each layer's best validation rank, cut off at {LOWEST_DRAWN}. "
            "Layer −1 is the embedding. Dashed: a decoder that sees only the token's position and "
            "how many attributes came before it.",
            label="R²",
            dashed=names,
        )


def _by_layer_and_rank(
    fits: Mapping[int, lb.Components], attributes: Attributes, ranks: int
) -> xr.DataArray:
    scores = [
        r2(fit.predict_by_rank(attributes.activations[layer], ranks), attributes.cells)
        for layer, fit in fits.items()
    ]
    axes = {"layer": list(fits), "rank": range(1, ranks + 1), "index": list(INDICES)}
    return xr.DataArray(torch.stack(scores), axes, name="r2")
