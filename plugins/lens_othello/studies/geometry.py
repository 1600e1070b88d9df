"""The geometry of the square embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import xarray as xr
from torch import Tensor

import lens_binding as lb
from lens_othello import layout, pictures, sources
from lens_othello.games import Games
from lens_othello.probing import SQUARES, Fitter, square_directions
from lens_othello.sources import MODEL
from lens_othello.states import States
from lens_othello.studies.base import REPEAT, TINY, OneLayerStudy, digest, published

SHUFFLED = "shuffled squares"
FITTED, RANDOM, FREE = "as fitted", "random gauge", "gauge-free"
PICTURED_MOVE = 15

Roles = Mapping[str, list[Tensor]]
"""The square embeddings that each seed gave, for the model and for each control."""


@dataclass(frozen=True, kw_only=True)
class Geometry(OneLayerStudy):
    """Ask whether the square embeddings hold the board's layout, and what put it there."""

    repeats: int = 10
    """How many probes to fit for the model and for each control. Each repeat has its own games,
    seed, random codes and untrained model. They are the claims' units."""
    n_train: int = 600
    """How many games each probe is fitted to."""
    n_test: int = 200
    steps: int = 200

    presets: ClassVar[lb.Presets] = {"tiny": TINY | {"repeats": 2}}

    def check(self) -> None:
        self.require(repeats=2)
        if self.role_rank == SQUARES:
            raise lb.LensError(
                "At role_rank 64 the gauge alone sets every angle. Give a lower one."
            )
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        train, layer, linear = self.probe_layer(lens)
        test, rank = States.read(lens, self.test_games, [layer]), self.rank_for(lens)
        fitter, x = self.fitter(lens), train.activations[layer]
        noise = sources.matching_noise(fitter, train.boards, x, linear)
        seeds = range(self.seed * self.repeats, (self.seed + 1) * self.repeats)
        repeats = [self._repeat(lens, layer, noise, replace(fitter, seed=seed)) for seed in seeds]
        roles = {name: [fits[name][0].roles_[0] for fits in repeats] for name in repeats[0]}
        accuracy = {name: np.mean([fits[name][1] for fits in repeats]) for name in repeats[0]}
        roles[SHUFFLED] = [layout.shuffled(r, seed) for seed, r in enumerate(roles[MODEL])]
        agreement = {name: _agreement(fits) for name, fits in roles.items()}
        r2, first = _gap_r2(roles), repeats[0][MODEL][0]
        trilinear = {n: fitter.tpr(x, train.boards, (n, 8)) for n in (8, 6)}
        moment = min(PICTURED_MOVE, (test.where[0] == 0).sum() - 1)
        colours = square_directions(linear).diff(dim=-1)[..., -1].T
        more = pd.DataFrame({"agreement between seeds": agreement, "accuracy": accuracy})
        return lb.Result(
            title="Othello: the geometry of the squares",
            summary=f"{self.describe()} Layer {layer}, role rank {rank}. The claims' units are "
            "refits of the probe, so they say nothing of other models.",
            claims=lb.judge(_evidence(r2), self.seed),
            metrics={
                "gap_r2": r2.sel(source=MODEL, gauge=FITTED).mean(),
                "gauge_free_gap_r2": r2.sel(source=MODEL, gauge=FREE).mean(),
                "linear_gap_r2": layout.gap_r2(colours),
                "adjacent_share": np.mean([layout.neighbours(r)["adjacent"] for r in roles[MODEL]]),
                "seed_agreement": agreement[MODEL],
                "tpr_accuracy": test.accuracy(first, layer).mean(),
                "layer": layer,
            },
            arrays={"gap_r2": r2, "gaps": layout.gap_table(roles[MODEL][0])},
            tables={
                "Gap R² in each gauge": r2.mean("repeat").to_pandas().join(more),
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

    def _repeat(
        self, lens: lb.Lens, layer: int, noise: float, fitter: Fitter
    ) -> dict[str, tuple[lb.TPRProbe, float]]:
        """Each source's probe, and its accuracy on games that it was not fitted to."""
        games = Games.random(self.n_train + self.n_validation, [fitter.seed, REPEAT])
        states, fits = States.read(lens, games, [layer]), {}
        seen = torch.from_numpy(states.where[0] < self.n_train)
        for name, (x, boards) in sources.of_boards(lens, states, layer, noise, fitter.seed).items():
            probe = fitter.tpr(x[seen], boards[seen], self.rank_for(lens))
            fits[name] = probe, probe.score(x[~seen], boards[~seen])
        return fits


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

    no_layout = [SHUFFLED, sources.INDEPENDENT]
    no_training = [sources.CODED, sources.NOISY, sources.UNTRAINED]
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
