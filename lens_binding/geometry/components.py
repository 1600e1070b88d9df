"""PLS, PCA and ICA. Each gives uncorrelated scores, so one fit holds the decoder of every rank."""

import warnings
from dataclasses import dataclass
from typing import Any

import ikpls.numpy
import numpy as np
import torch
from jaxtyping import Float
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from lens_binding.errors import LensError
from lens_binding.geometry.probes import Probe, as_rows, as_tensor
from lens_binding.recipes.files import Saved
from lens_binding.recipes.site import Site
from lens_binding.recipes.subspace import Subspace
from lens_binding.serialise import storable

NEGLIGIBLE = 1e-6  # of the data's spread: a component below this is rounding


@storable
@dataclass(frozen=True, eq=False)
class Components(Saved):
    """Directions in order of importance. There are fewer than asked for if the data has fewer."""

    mean: Float[Tensor, " width"]
    directions: Float[Tensor, "width rank"]
    loadings: Float[Tensor, "rank target"]
    """What a unit of each score adds to the targets."""
    target_mean: Float[Tensor, " target"]

    @property
    def rank(self) -> int:
        return self.directions.shape[1]

    def scores(self, activations: Any) -> Float[Tensor, "token rank"]:
        return (torch.as_tensor(activations).to(self.mean) - self.mean) @ self.directions

    def predict_by_rank(self, activations: Any, ranks: int) -> Float[Tensor, "rank token target"]:
        """What the first 1, 2, … `ranks` components predict."""
        parts = self.scores(activations).T[:, :, None] * self.loadings[:, None]
        parts = torch.nn.functional.pad(parts, (0, 0, 0, 0, 0, ranks - self.rank))
        return self.target_mean + parts.cumsum(0)

    def probe(self, rank: int | None = None) -> Probe:
        weights = self.directions[:, :rank] @ self.loadings[:rank]
        return Probe(weights, self.target_mean - self.mean @ weights)

    def subspace(self, site: Site, model: str | None = None, rank: int | None = None) -> Subspace:
        """All that `probe(rank)` looks at."""
        if not self.rank:
            raise LensError(f"No direction at {site} varies with the targets. Try another layer.")
        unit = torch.nn.functional.normalize(self.directions[:, :rank], dim=0)
        return Subspace(unit, site, model, self.mean)


def pls(activations: Any, targets: Any, rank: int, *, standardise: bool = False) -> Components:
    """Partial least squares: the directions that covary most with the targets."""
    x, y = as_rows(activations, targets)
    fit = ikpls.numpy.PLS(scale_X=standardise, scale_Y=standardise)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of running out of rank
        fit.fit(x, y, _possible(rank, x))
    directions = fit.R[:, : fit.max_stable_components]
    return _regress(x, y, directions / fit.X_std.T if standardise else directions)


def pca(activations: Any, rank: int, targets: Any = None, *, seed: int = 0) -> Components:
    """The directions of most variance. Targets, if given, are regressed on them afterwards."""
    x, y = as_rows(activations, targets)
    return _regress(x, y, PCA(_possible(rank, x), random_state=seed).fit(x).components_.T)


def ica(activations: Any, rank: int, targets: Any = None, *, seed: int = 0) -> Components:
    """The least Gaussian directions among the first principal ones, the most predictive first."""
    x, y = as_rows(activations, targets)
    principal = pca(x, rank, seed=seed).directions.double().numpy()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        # Gaussian directions have no best rotation, so the search among them need not settle.
        fit = FastICA(random_state=seed).fit(x @ principal)
    directions = principal @ fit.components_.T
    usefulness = _regress(x, y, directions).loadings.norm(dim=1).numpy()
    return _regress(x, y, directions[:, np.argsort(-usefulness, kind="stable")])


def _possible(rank: int, x: np.ndarray) -> int:
    if rank < 1:
        raise LensError(f"The rank is {rank}. Give 1 or more.")
    return min(rank, len(x) - 1, x.shape[1])


def _regress(x: np.ndarray, y: np.ndarray, directions: np.ndarray) -> Components:
    centred = x - x.mean(0)
    scores = centred @ directions
    sizes = np.linalg.norm(scores, axis=0)
    real = sizes > NEGLIGIBLE * np.linalg.norm(centred) * np.linalg.norm(directions, axis=0)
    loadings = scores[:, real].T @ (y - y.mean(0)) / sizes[real, None] ** 2
    return Components(*map(as_tensor, (x.mean(0), directions[:, real], loadings, y.mean(0))))
