"""The bridge subspace (Song et al.): what previous-token heads write, induction heads read."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_concepts.editing import through_gain
from lens_concepts.scores import predictions

Basis = Float[Tensor, "d_model rank"]


def written_by(lens: lb.Lens, head: lb.Head, rank: int) -> Basis:
    """The top directions of the residual stream that its OV matrix writes."""
    writing = _matrix(lens, "o", head) * lens.weights.gain("ln1_post", head[0])
    return _top_of_product(_reading(lens, "v", head), writing, rank)


def read_by(lens: lb.Lens, head: lb.Head, rank: int) -> Basis:
    """The top directions of the residual stream that its QK matrix reads at the key."""
    return _top_of_product(_reading(lens, "q", head), _reading(lens, "k", head).T, rank)


def bridge(
    lens: lb.Lens, writers: Sequence[lb.Head], readers: Sequence[lb.Head], rank: int
) -> lb.Subspace:
    """The directions that these heads' subspaces share most. It lies before the readers."""
    bases = [
        *(written_by(lens, h, rank) for h in writers),
        *(read_by(lens, h, rank) for h in readers),
    ]
    site = lb.Site("resid_pre", min(readers)[0] if readers else max(writers)[0] + 1)
    pooled = torch.linalg.svd(torch.cat(bases, 1), full_matrices=False).U[:, :rank]
    return lb.Subspace(pooled, site, lens.name)


def without_in_keys(lens: lb.Lens, subspace: lb.Subspace, layers: Iterable[int]) -> lb.WeightEdit:
    """These layers' keys no longer read the subspace."""
    changes = []
    for layer in layers:
        inside, outside = through_gain(subspace.basis, lens.weights.gain("ln1", layer))
        changes.append((("k", layer), -outside, inside.T @ lens.weights["k", layer]))
    return lb.WeightEdit(changes, lens.name)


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


def _reading(lens: lb.Lens, letter: str, head: lb.Head) -> Tensor:
    return lens.weights.gain("ln1", head[0])[:, None] * _matrix(lens, letter, head)


def _top_of_product(left: Tensor, right: Tensor, rank: int) -> Basis:
    """The first right singular vectors of a thin product, which is never formed."""
    return torch.linalg.svd(torch.linalg.qr(left).R @ right, full_matrices=False).Vh[:rank].T
