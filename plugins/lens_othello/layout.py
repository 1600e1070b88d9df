"""How far a vector for each square reflects where the squares are."""

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Float
from sklearn.manifold import Isomap
from torch import Tensor

from lens_othello.games import PLAYABLE

Vectors = Float[Tensor, "64 rank"]

ROW_GAPS, COLUMN_GAPS = (abs(axis[:, None] - axis) for axis in np.divmod(np.arange(64), 8))
PAIRS = np.triu_indices(64, 1)
GAPS = (8 * ROW_GAPS + COLUMN_GAPS)[PAIRS]
RELATIONS = {  # the first that holds names a pair
    "adjacent": np.maximum(ROW_GAPS, COLUMN_GAPS) == 1,
    "same row": ROW_GAPS == 0,
    "same column": COLUMN_GAPS == 0,
    "diagonal": ROW_GAPS == COLUMN_GAPS,
    "unrelated": np.ones((64, 64), bool),
}


def gram(vectors: Float[Tensor, "vector rank"]) -> Float[np.ndarray, "vector vector"]:
    unit = F.normalize(vectors.double(), dim=1)
    return (unit @ unit.T).numpy()


def neighbours(vectors: Vectors) -> dict[str, float]:
    """How each square is related to those most like it, taking as many as it has neighbours."""
    similar = gram(vectors) - 3 * np.eye(64)
    counts = RELATIONS["adjacent"].sum(1, keepdims=True)
    shares = ((-similar).argsort(1).argsort(1) < counts) / counts
    relation = np.stack(list(RELATIONS.values())).argmax(0)
    return {name: float(shares[relation == n].sum() / 64) for n, name in enumerate(RELATIONS)}


def gap_table(vectors: Vectors) -> xr.DataArray:
    """The mean cosine of the squares that lie so many rows and columns apart."""
    with np.errstate(invalid="ignore"):  # no pair has a gap of (0, 0)
        means = np.bincount(GAPS, gram(vectors)[PAIRS]) / np.bincount(GAPS)
    return xr.DataArray(means.reshape(8, 8), {"row gap": range(8), "column gap": range(8)})


def gap_r2(vectors: Vectors) -> float:
    """The share of the cosines' variance that the gap table explains. Chance gives 0.03."""
    cosines = gram(vectors)[PAIRS]
    return float(1 - (cosines - gap_table(vectors).values.ravel()[GAPS]).var() / cosines.var())


def isomap(vectors: Vectors) -> Float[np.ndarray, "60 3"]:
    """The squares outside the centre, which can be empty."""
    embedder = Isomap(n_neighbors=16, n_components=3, eigen_solver="dense")
    return embedder.fit_transform(vectors[PLAYABLE].double().numpy())


def shuffled(vectors: Vectors, seed: int) -> Vectors:
    return vectors[np.random.default_rng(seed).permutation(64)]


def in_random_gauge(roles: Vectors, seed: int) -> Vectors:
    """R G, for a random G. The binding matrix can undo G, so the probe's logits do not change."""
    rank = roles.shape[1]
    return roles @ torch.randn(rank, rank, generator=torch.Generator().manual_seed(seed))


def gauge_free(roles: Vectors) -> Vectors:
    """Orthonormal columns. Their rows' cosines are the same in every gauge."""
    return torch.linalg.qr(roles.double()).Q
