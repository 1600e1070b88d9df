"""Superposition: each activation as a few atoms of an over-complete dictionary."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

import lens_binding as lb

CODED_AT_ONCE = 1024
PENALTY = 0.15  # on the codes, for activations of unit length
DECODER_NAMES = ("W_dec", "decoder.weight")


@lb.storable
@dataclass(frozen=True, eq=False)
class Dictionary(lb.Saved):
    atoms: Float[Tensor, "atom width"]
    """Of unit length."""
    mean: Float[Tensor, " width"]
    site: lb.Site
    model: str | None = None

    def encode(
        self, x: Float[Tensor, "token width"], sparsity: int
    ) -> tuple[Int[Tensor, "token k"], Float[Tensor, "token k"]]:
        """Each token's atoms and their weights, by orthogonal matching pursuit."""
        sparsity = min(sparsity, *self.atoms.shape)
        parts = (
            _pursue(part, self.atoms, sparsity) for part in (x - self.mean).split(CODED_AT_ONCE)
        )
        chosen, weights = map(torch.cat, zip(*parts, strict=True))
        return chosen, weights

    def reconstruct(
        self, x: Float[Tensor, "token width"], sparsity: int
    ) -> Float[Tensor, "token width"]:
        chosen, weights = self.encode(x, sparsity)
        return self.mean + F.embedding_bag(
            chosen, self.atoms, per_sample_weights=weights, mode="sum"
        )

    def subspace(self, atom: int) -> lb.Subspace:
        return lb.Subspace(self.atoms[atom], self.site, self.model, self.mean)


def learn_atoms(
    x: Float[Tensor, "token width"], atoms: int, epochs: int = 2, seed: int = 0
) -> Float[Tensor, "atom width"]:
    unit = F.normalize(x - x.mean(0), dim=1).numpy()
    # Started from examples, since an SVD has no more directions than the space has.
    start = unit[np.random.default_rng(seed).choice(len(x), atoms, replace=atoms > len(x))]
    learner = MiniBatchDictionaryLearning(
        atoms,
        alpha=PENALTY,
        max_iter=epochs,
        fit_algorithm="cd",
        dict_init=start,
        transform_max_iter=20,
        tol=0,
        max_no_improvement=None,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return F.normalize(torch.from_numpy(learner.fit(unit).components_).float(), dim=1)


def read_atoms(decoder: Any, width: int) -> Float[Tensor, "atom width"]:
    """An outside decoder, such as an SAE's: a matrix, or a safetensors file that holds one."""
    if isinstance(decoder, str | os.PathLike):
        try:
            stored = safetensors.torch.load_file(Path(decoder).expanduser())
        except (OSError, safetensors.SafetensorError) as error:
            raise lb.LensError(f"{decoder} is no safetensors file ({error}).") from error
        names = [name for name in stored if name in DECODER_NAMES or len(stored) == 1]
        if not names:
            raise lb.LensError(f"{decoder} has no tensor named {' or '.join(DECODER_NAMES)}.")
        decoder = stored[names[0]].T if names[0] == "decoder.weight" else stored[names[0]]
    matrix = torch.as_tensor(decoder).detach().float().cpu()
    if matrix.ndim != 2 or width not in matrix.shape or not matrix.isfinite().all():
        raise lb.LensError(
            f"The decoder has the shape {tuple(matrix.shape)}. Give finite numbers as (atom, "
            f"{width})."
        )
    return F.normalize(matrix if matrix.shape[1] == width else matrix.T, dim=1)


def _pursue(x: Tensor, atoms: Tensor, sparsity: int) -> tuple[Tensor, Tensor]:
    """For all tokens at once. scikit-learn's takes them one by one."""
    chosen, left = x.new_empty(len(x), 0, dtype=torch.long), x
    for step in range(1, sparsity + 1):
        fits = (left @ atoms.T).abs_().scatter_(1, chosen, -1)
        chosen = torch.cat([chosen, fits.argmax(1, keepdim=True)], 1)
        own = atoms[chosen]
        weights = torch.linalg.solve(own @ own.mT + 1e-6 * torch.eye(step), own @ x[..., None])
        left = x - (weights.mT @ own)[:, 0]
    return chosen, weights[..., 0]
