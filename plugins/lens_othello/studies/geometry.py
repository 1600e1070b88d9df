"""The geometry of the square embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_othello import layout, pictures
from lens_othello.probing import CLASSES, SQUARES, square_directions
from lens_othello.states import States
from lens_othello.studies.base import OneLayerStudy, digest, published

MODEL, SHUFFLED = "model", "shuffled squares"
FITTED, RANDOM, FREE = "as fitted", "random gauge", "gauge-free"
PICTURED_MOVE = 15

Roles = Mapping[str, list[Tensor]]
"""The square embeddings that each seed gave, for the model and for each control."""


@dataclass(frozen=True, kw_only=True)
class Geometry(OneLayerStudy):
    """Ask whether the square embeddings hold the board's layout, and what put it there."""

    repeats: int = 10
    """How many probes to fit for the model and for each control, each with its own seed and its
    own half of the games. They are the claims' units."""
    n_test: int = 200

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"full": {"n_train": 3000}}

    def check(self) -> None:
        self.require(repeats=2)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        train, layer, linear = self.probe_layer(lens)
        test, rank = States.read(lens, self.test_games(), [layer]), self.rank_for(lens)
        x, width = train.activations[layer], lens.shape.d_model
        with lens.untrained(self.seed):
            untrained = self.training_states(lens, [layer]).activations[layer]
        independent = _independent(train.boards, self.seed)
        sources = {
            MODEL: (x, train.boards),
            "untrained model": (untrained, train.boards),
            "random codes of real boards": (_coded(train.boards, width, self.seed), train.boards),
            "independent squares": (_coded(independent, width, self.seed), independent),
        }
        probes = {name: self._repeat(*source, train, rank) for name, source in sources.items()}
        roles = {name: [probe.roles_[0] for probe in fits] for name, fits in probes.items()}
        roles[SHUFFLED] = [layout.shuffled(r, seed) for seed, r in enumerate(roles[MODEL])]
        r2, first = _gap_r2(roles), probes[MODEL][0]
        trilinear = {n: self.fitter.tpr(x, train.boards, (n, 8)) for n in (8, 6)}
        moment = min(PICTURED_MOVE, (test.where[0] == 0).sum() - 1)
        colours = square_directions(linear).diff(dim=-1)[..., -1].T
        return lb.Result(
            title="Othello: the geometry of the squares",
            summary=f"{self.describe(test.games)} Layer {layer}, role rank {rank}. The claims' "
            "units are refits of the probe, so they say nothing of other models.",
            claims=lb.judge(_evidence(r2), self.seed),
            metrics={
                "gap_r2": r2.sel(source=MODEL, gauge=FITTED).mean(),
                "gauge_free_gap_r2": r2.sel(source=MODEL, gauge=FREE).mean(),
                "linear_gap_r2": layout.gap_r2(colours),
                "adjacent_share": np.mean([layout.neighbours(r)["adjacent"] for r in roles[MODEL]]),
                "seed_agreement": _agreement(roles[MODEL]),
                "tpr_accuracy": test.accuracy(first, layer).mean(),
                "layer": layer,
            },
            arrays={"gap_r2": r2, "gaps": layout.gap_table(roles[MODEL][0])},
            tables={
                "Gap R² in each gauge": r2.mean("repeat")
                .to_pandas()
                .assign(
                    **{"agreement between seeds": [_agreement(fits) for fits in roles.values()]}
                ),
                "What a square's nearest embeddings are": _neighbours(roles),
                "The trilinear probes' singular values": _spectra(trilinear, test, layer),
            },
            figures=[
                lb.Figure.heatmap(
                    "Mean cosine by the gap between two squares",
                    layout.gap_table(roles[MODEL][0]),
                    "The square embeddings of the first seed, as fitted.",
                    label="cosine",
                ),
                pictures.draw_isomap(roles[MODEL][0]),
                pictures.draw_binding(first, test.activations[layer][moment], test.boards[moment]),
                _grams(trilinear),
            ],
            objects={"bilinear": first, "trilinear": trilinear[8]},
            provenance=digest(test.games),
        )

    def _repeat(self, x: Tensor, boards: Tensor, train: States, rank: int) -> list[lb.TPRProbe]:
        probes = []
        for seed in range(self.seed * self.repeats, (self.seed + 1) * self.repeats):
            half = lb.split(train.where[0], [1, 1], seed)[0]
            probes.append(replace(self.fitter, seed=seed).tpr(x[half], boards[half], rank))
        return probes


def _coded(boards: Int[Tensor, "state 64"], width: int, seed: int) -> Float[Tensor, "state width"]:
    """What a model would hold if it gave each square's each class a random vector, and summed."""
    codes = torch.randn(SQUARES * CLASSES, width, generator=torch.Generator().manual_seed(seed))
    return F.embedding_bag(boards.long() + CLASSES * torch.arange(SQUARES), codes, mode="sum")


def _independent(boards: Int[Tensor, "state 64"], seed: int) -> Int[Tensor, "state 64"]:
    """Each square keeps its frequencies, and loses its ties to the others."""
    return torch.from_numpy(np.random.default_rng(seed).permuted(boards.numpy(), axis=0))


def _gap_r2(roles: Roles) -> xr.DataArray:
    values = [
        [
            [layout.gap_r2(v) for v in (r, layout.in_random_gauge(r, seed), layout.gauge_free(r))]
            for seed, r in enumerate(fits)
        ]
        for fits in roles.values()
    ]
    axes = {"source": list(roles), "gauge": [FITTED, RANDOM, FREE]}
    return xr.DataArray(values, axes, ("source", "repeat", "gauge"))


def _evidence(r2: xr.DataArray) -> list[lb.Evidence]:
    def claim(statement: str, gauge: str, controls: list[str], **more: Any) -> lb.Evidence:
        return lb.Evidence(
            statement=statement,
            rung="decodable",
            measure=f"gap R², {gauge}",
            values=r2.sel(source=MODEL, gauge=gauge),
            controls={name: r2.sel(source=name, gauge=gauge) for name in controls},
            units=range(r2.sizes["repeat"]),
            min_margin=0.05,
            **more,
        )

    no_layout = [SHUFFLED, "independent squares"]
    no_training = ["random codes of real boards", "untrained model"]
    paper = published(0.54, "Lee, Viégas and Wattenberg; 0.24 for random codes")
    return [
        claim("The square embeddings reflect the board's layout.", FITTED, no_layout),
        claim(
            "They do so more than the boards alone would cause.",
            FITTED,
            no_training,
            published=paper,
        ),
        claim("The layout is there whatever the probe's gauge.", FREE, no_layout),
        claim("So is the excess over what the boards alone would cause.", FREE, no_training),
    ]


def _agreement(fits: list[Tensor]) -> float:
    """The mean correlation between two seeds' cosines of all the pairs of squares."""
    correlations = np.corrcoef([layout.gram(roles)[layout.PAIRS] for roles in fits])
    return float(correlations[np.triu_indices(len(fits), 1)].mean())


def _neighbours(roles: Roles) -> pd.DataFrame:
    shares = {
        name: pd.DataFrame(map(layout.neighbours, fits)).mean() for name, fits in roles.items()
    }
    return pd.DataFrame(shares).T


def _axes(trilinear: Mapping[int, lb.TPRProbe]) -> dict[str, Tensor]:
    (rows, columns), (fewer, _) = (probe.roles_ for probe in trilinear.values())
    return {"rows, rank 8": rows, "columns, rank 8": columns, "rows, rank 6": fewer}


def _spectra(trilinear: Mapping[int, lb.TPRProbe], test: States, layer: int) -> pd.DataFrame:
    unit = {name: F.normalize(vectors, dim=1) for name, vectors in _axes(trilinear).items()}
    values = {name: torch.linalg.svdvals(vectors).tolist() for name, vectors in unit.items()}
    table = pd.DataFrame.from_dict(values, "index", columns=[f"σ{n}" for n in range(1, 9)])
    return table.assign(
        accuracy=[test.accuracy(trilinear[n], layer).mean().item() for n in (8, 8, 6)]
    )


def _grams(trilinear: Mapping[int, lb.TPRProbe]) -> lb.Figure:
    axes = _axes(trilinear)
    centred = {f"{name}, centred": vectors - vectors.mean(0) for name, vectors in axes.items()}
    return pictures.draw_maps(
        "Cosines among the trilinear probes' rows and columns",
        {name: layout.gram(vectors) for name, vectors in (axes | centred).items()},
        "At rank 8 any independent embeddings give the same probe, so the optimiser alone decides "
        "these angles.",
        board=False,
    )
