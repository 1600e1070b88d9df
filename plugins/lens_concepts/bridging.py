"""The bridge subspace (Song et al.): what previous-token heads write, induction heads read."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_concepts.scores import predictions

Basis = Float[Tensor, "d_model rank"]


def written_by(lens: lb.Lens, head: lb.Head, rank: int) -> Basis:
    """The top output directions of its OV matrix."""
    return _top_of_product(_matrix(lens, "v", head), _matrix(lens, "o", head), rank)


def read_by(lens: lb.Lens, head: lb.Head, rank: int) -> Basis:
    """The top key directions of its QK matrix."""
    return _top_of_product(_matrix(lens, "q", head), _matrix(lens, "k", head).T, rank)


def bridge(
    lens: lb.Lens, writers: Sequence[lb.Head], readers: Sequence[lb.Head], rank: int
) -> lb.Subspace:
    """The directions that these heads' subspaces share most. It lies before the first reader."""
    bases = [
        *(written_by(lens, h, rank) for h in writers),
        *(read_by(lens, h, rank) for h in readers),
    ]
    pooled = torch.linalg.svd(torch.cat(bases, 1), full_matrices=False).U[:, :rank]
    return lb.Subspace(pooled, lb.Site("resid_pre", min(readers)[0]), lens.name)


def without_in_keys(lens: lb.Lens, subspace: lb.Subspace, layers: Iterable[int]) -> lb.WeightEdit:
    """These layers' keys no longer read the subspace."""
    basis = subspace.basis
    return lb.WeightEdit(
        [(("k", n), -basis, basis.T @ lens.weights["k", n]) for n in layers], lens.name
    )


def only_in_keys(lens: lb.Lens, subspace: lb.Subspace, layers: Sequence[int]) -> lb.WeightEdit:
    """These layers' keys read nothing else."""
    nothing = lb.WeightEdit([(("k", n), -lens.weights["k", n]) for n in layers], lens.name)
    return nothing - without_in_keys(lens, subspace, layers)


def copying_accuracy(lens: lb.Lens, sequences: np.ndarray) -> Float[np.ndarray, " sequence"]:
    """On `lb.repeating_tokens`, from the second token of the repeat."""
    found = predictions(lens, sequences.tolist())
    return np.array([float(own.is_top[len(own.is_top) // 2 + 1 :].float().mean()) for own in found])


def _matrix(lens: lb.Lens, letter: str, head: lb.Head) -> Tensor:
    weights = lens.weights[letter, head[0]]
    return weights[head[1] * len(weights) // lens.shape.n_heads]


def _top_of_product(left: Tensor, right: Tensor, rank: int) -> Basis:
    """The first right singular vectors of a thin product, which is never formed."""
    return torch.linalg.svd(torch.linalg.qr(left).R @ right, full_matrices=False).Vh[:rank].T
