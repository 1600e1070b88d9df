"""Faithfulness curves and their areas, as the MIB benchmark defines them (arXiv 2504.13151)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

import lens_binding as lb

FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def sizes(graph: lb.Graph) -> list[int]:
    """How many edges each fraction short of the whole keeps."""
    return [max(1, int(fraction * graph.edges.sum())) for fraction in FRACTIONS[:-1]]


def curves(graph: lb.Graph, pairs: lb.Pairs, rankings: Mapping[str, Any]) -> xr.DataArray:
    """What each ranking's circuits gain on the corrupt run, as (example, ranking, fraction)."""
    masks = [np.zeros(graph.edges.shape, bool), graph.edges]
    for ranking in rankings.values():
        order = np.argsort(-np.where(graph.edges, ranking, -np.inf), axis=None, kind="stable")
        masks += [order.argsort().reshape(graph.edges.shape) < size for size in sizes(graph)]
    scores = graph.score(pairs, masks).values
    gains = np.empty((len(pairs), len(rankings), len(FRACTIONS)))
    gains[..., :-1] = scores[:, 2:].reshape(len(pairs), len(rankings), -1)
    gains[..., -1] = scores[:, 1:2]
    axes = {"example": range(len(pairs)), "ranking": list(rankings), "fraction": list(FRACTIONS)}
    return xr.DataArray(gains - scores[:, :1, None], axes)


def faithfulness(gains: xr.DataArray) -> xr.DataArray:
    means = gains.mean("example")
    return means / means.sel(fraction=1, drop=True)


def cpr(gains: xr.DataArray) -> xr.DataArray:
    """The circuit performance ratio: the area under the curve."""
    return faithfulness(gains).integrate("fraction")


def cmd(gains: xr.DataArray) -> xr.DataArray:
    """The circuit-model distance: the area between the curve and 1."""
    return abs(faithfulness(gains) - 1).integrate("fraction")
