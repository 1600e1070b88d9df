"""Whether the cells of held-out tokens lie on a grid."""

import numpy as np
import plotly.graph_objects as go
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb

MAX_DRAWN_INDEX = 8
MAX_DRAWN_POINTS = 3000


def cell_means(
    points: Float[Tensor, "token width"], cells: Int[Tensor, "token 2"]
) -> tuple[Int[Tensor, "cell 2"], Float[Tensor, "cell width"]]:
    distinct, which, counts = cells.unique(dim=0, return_inverse=True, return_counts=True)
    sums = points.new_zeros(len(distinct), points.shape[1]).index_add_(0, which, points)
    return distinct, sums / counts[:, None]


def regularity(decoded: Float[Tensor, "token 2"], cells: Int[Tensor, "token 2"]) -> float:
    """Along the worse axis, the share of the cell means' variance that even steps explain."""
    distinct, means = cell_means(decoded, cells)
    return min(_share(means[:, [axis]], distinct[:, [axis]].numpy()) for axis in (0, 1))


def additivity(points: Float[Tensor, "token width"], cells: Int[Tensor, "token 2"]) -> float:
    """The share that an entity vector plus a relation vector explain. The rest is interaction."""
    distinct, means = cell_means(points, cells)
    return _share(means, np.hstack([np.eye(1 + max(c))[c] for c in distinct.T.tolist()]))


def grid_figure(decoded: Float[Tensor, "token 2"], cells: Int[Tensor, "token 2"]) -> lb.Figure:
    shown = (cells <= MAX_DRAWN_INDEX).all(1).nonzero()[:MAX_DRAWN_POINTS, 0]
    decoded, cells = decoded[shown], cells[shown]
    figure = go.Figure(layout={"height": 520})
    for entity in cells[:, 0].unique().tolist():
        own = cells[:, 0] == entity
        y, x = decoded[own].double().round(decimals=3).T.tolist()
        marker = {"symbol": (cells[own, 1] - 1).tolist(), "size": 6, "opacity": 0.55}
        labels = [f"cell {e}, {r}" for e, r in cells[own].tolist()]
        figure.add_scatter(
            x=x, y=y, mode="markers", marker=marker, text=labels, name=f"entity {entity}"
        )
    distinct, means = cell_means(decoded, cells)
    for axis in (0, 1):
        for value in distinct[:, axis].unique():
            y, x = means[distinct[:, axis] == value].T.tolist()
            figure.add_scatter(
                x=x,
                y=y,
                line={"color": "#1b2430", "width": 1.5},
                showlegend=False,
                hoverinfo="skip",
            )
    figure.update_xaxes(title="decoded relation index").update_yaxes(title="decoded entity index")
    return lb.Figure.plot(
        "The grid",
        figure,
        "Held-out attribute tokens in the decoder's plane. Colour is the true entity and shape the "
        "true relation. The lines join the cells' means.",
    )


def cosine_figure(
    title: str, points: Float[Tensor, "token width"], cells: Int[Tensor, "token 2"]
) -> lb.Figure:
    distinct, means = cell_means(points, cells)
    shown = (distinct <= MAX_DRAWN_INDEX).all(1)
    unit = torch.nn.functional.normalize(means - means.mean(0), dim=1)[shown]
    names = [f"e{entity} r{relation}" for entity, relation in distinct[shown].tolist()]
    return lb.Figure.heatmap(
        title,
        xr.DataArray(unit @ unit.T, {"cell": names, "other cell": names}),
        "Between the centred means of held-out tokens. On a grid, cells that share an entity or a "
        "relation are alike.",
        label="cosine",
        limit=1,
    )


def _share(means: Tensor, features: np.ndarray) -> float:
    centred = (means - means.mean(0)).double().numpy()
    features = features - features.mean(0)
    fitted = features @ np.linalg.lstsq(features, centred, rcond=1e-9)[0]
    return float((fitted**2).sum() / max((centred**2).sum(), 1e-12))
