"""The rank sweep."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import plotly.graph_objects as go
import xarray as xr
from torch import Tensor

import lens_binding as lb
from lens_othello import factorising
from lens_othello.probing import SQUARES, Fitter
from lens_othello.states import States
from lens_othello.studies.base import TINY, OneLayerStudy, digest, published

TPR = "bilinear TPR"
SVDS = ["SVD", "centred SVD"]
OTHERS = ["NMF", "PCA, refitted", "low rank, fitted"]


@dataclass(frozen=True, kw_only=True)
class Ranks(OneLayerStudy):
    """Shrink the board probe as a tensor product, and in five other ways at the same sizes."""

    ranks: tuple[int, ...] = (8, 16, 32, 64)
    """Role ranks to try, besides role_rank."""

    presets: ClassVar[lb.Presets] = {
        "full": {"n_train": 4000, "n_test": 1000, "ranks": (8, 16, 24, 32, 40, 56, 64)},
        "tiny": TINY | {"ranks": (8,)},
    }

    def check(self) -> None:
        if not set(self.ranks) <= set(range(1, SQUARES + 1)):
            raise lb.LensError(f"ranks is {self.ranks}. Give whole numbers from 1 to {SQUARES}.")
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        train, layer, linear = self.probe_layer(lens)
        test, chosen = States.read(lens, self.test_games, [layer]), self.rank_for(lens)
        sizes, accuracy = {}, {}
        for rank in sorted({*self.ranks, chosen}):
            sizes[rank], probes = self._at_one_size(self.fitter(lens), train, layer, linear, rank)
            accuracy[rank] = {name: test.accuracy(probe, layer) for name, probe in probes.items()}
        means = pd.DataFrame(accuracy).T.map(lambda values: values.mean().item())
        means.index.name, whole = "role rank", test.accuracy(linear, layer).mean().item()

        def beats(statement: str, rivals: list[str], **more: Any) -> lb.Evidence:
            return lb.Evidence(
                statement=f"At {sizes[chosen]:,} parameters, the tensor product {statement}.",
                rung="decodable",
                measure="squares right",
                values=accuracy[chosen][TPR],
                controls={name: accuracy[chosen][name] for name in rivals},
                units=test.units,
                min_margin=0.01,
                **more,
            )

        paper = published(0.99, "Lee, Viégas and Wattenberg; 0.85 for the SVD")
        evidence = [
            beats("beats a truncated SVD of the linear probe", SVDS, published=paper),
            beats("beats other factorisations, fitted ones too", OTHERS),
        ]
        return lb.Result(
            title="Othello: how small can the probe be?",
            summary=f"{self.describe()} At layer {layer}, the linear probe has "
            f"{linear.n_parameters:,} parameters.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "linear_accuracy": whole,
                "tpr_accuracy": means.loc[chosen, TPR],
                "svd_accuracy": means.loc[chosen, "SVD"],
                "centred_svd_accuracy": means.loc[chosen, "centred SVD"],
                "layer": layer,
                "role_rank": chosen,
            },
            arrays={"accuracy": xr.DataArray(means, dims=("role_rank", "probe"))},
            tables={"Squares right, %": (100 * means).assign(parameters=pd.Series(sizes))},
            figures=[_figure(means, list(sizes.values()), linear.n_parameters, whole)],
            provenance=digest(test.games),
        )

    def _at_one_size(
        self, fitter: Fitter, train: States, layer: int, linear: lb.LinearProbe, role_rank: int
    ) -> tuple[int, dict[str, lb.RoleProbe]]:
        x: Tensor = train.activations[layer]
        tpr = fitter.tpr(x, train.boards, role_rank)
        plain, centred = (
            factorising.rank_within(tpr.n_parameters, x.shape[1], centred=c) for c in (False, True)
        )
        probes = [
            factorising.svd(linear, x, plain, centred=False),
            factorising.svd(linear, x, centred, centred=True),
            factorising.nmf(linear, x, plain, self.seed),
            factorising.pca(fitter, x, train.boards, centred),
            fitter.linear(x, train.boards, centred),
        ]
        return tpr.n_parameters, dict(zip([TPR, *SVDS, *OTHERS], [tpr, *probes], strict=True))


def _figure(means: pd.DataFrame, sizes: list[int], full_size: int, whole: float) -> lb.Figure:
    figure = go.Figure(layout={"height": 420})
    for name, values in means.items():
        figure.add_scatter(x=sizes, y=values.tolist(), name=name, mode="lines+markers")
    figure.add_scatter(
        x=[full_size], y=[whole], name="linear probe", mode="markers", marker_size=12
    )
    return lb.Figure.plot(
        "Accuracy by size",
        figure.update_xaxes(title="parameters").update_yaxes(title="squares right"),
        "SVD and NMF factorise the linear probe's weights, with no refitting. Each rival has the "
        "highest rank that fits in the tensor product's size.",
    )
