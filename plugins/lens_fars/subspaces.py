"""The concept subspace and its rivals. A finder takes activations and labels, and gives a basis."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

import lens_binding as lb
from lens_fars.reading import Vectors
from lens_fars.texts import Labels, Texts

Basis = Float[np.ndarray, "width rank"]
Finder = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""(activations, concepts, forms) -> an orthonormal basis."""

FARS, VARIANCE, FORM, RANDOM = "FARS", "variance PCA", "form centroids", "random"
PERMUTED = "permuted labels"


def centroids(x: Vectors, labels: Int[np.ndarray, " text"]) -> Float[np.ndarray, "label width"]:
    members = labels == np.unique(labels)[:, None]
    return (members / members.sum(1, keepdims=True)).astype(x.dtype) @ x


def principal_axes(x: Float[np.ndarray, "row width"], rank: int) -> Basis:
    """Thousands of these are fitted, so each takes the smaller of the two Gram matrices."""
    centred = (x - x.mean(0)).astype(np.float64)
    wide = len(x) < x.shape[1]
    variances, axes = np.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    kept = np.flatnonzero(variances > 1e-10 * variances[-1])[::-1][:rank]
    found = centred.T @ axes[:, kept] / np.sqrt(variances[kept]) if wide else axes[:, kept]
    return found.astype(x.dtype)


def concept_axes(x: Vectors, concepts: Labels, forms: Labels, rank: int) -> Basis:
    """PCA of the concepts' centroids.

    Each form's mean is taken out first. That changes nothing in a balanced design, and elsewhere
    keeps a concept that has more texts in one form from pointing along that form.
    """
    form_means = centroids(x, forms)[np.unique(forms, return_inverse=True)[1]]
    return principal_axes(centroids(x - form_means, concepts), rank)


def finders(rank: int, seed: int = 0) -> dict[str, Finder]:
    """FARS, and the subspaces that it is compared with."""
    random = np.random.default_rng(seed)

    def drawn(x: np.ndarray, *labels: np.ndarray) -> np.ndarray:
        return np.linalg.qr(random.standard_normal((x.shape[1], rank), np.float32)).Q

    return {
        FARS: lambda x, concepts, forms: concept_axes(x, concepts, forms, rank),
        VARIANCE: lambda x, concepts, forms: principal_axes(x, rank),
        FORM: lambda x, concepts, forms: principal_axes(centroids(x, forms), rank),
        PERMUTED: lambda x, concepts, forms: concept_axes(
            x, random.permutation(concepts), forms, rank
        ),
        RANDOM: drawn,
    }


def project(x: Vectors, texts: Texts, fit: np.ndarray, find: Finder | None) -> np.ndarray:
    """Every text's coordinates in what `find` makes of the rows `fit`, or in the full space."""
    seen = x[fit]
    if find is None:
        return x - seen.mean(0)
    basis = find(seen, texts.concepts[fit], texts.forms[fit])
    return x @ basis - seen.mean(0) @ basis


def find_subspace(lens: lb.Lens, x: Vectors, texts: Texts, layer: int, rank: int) -> lb.Subspace:
    """FARS, fitted to all of these texts: for use on others."""
    basis = concept_axes(x, texts.concepts, texts.forms, rank)
    return lb.Subspace(basis, lb.residual(layer), lens.name, x.mean(0))
