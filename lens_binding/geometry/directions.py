"""Comparing directions, and turning them into controls."""

from typing import Any

import numpy as np
import scipy.fft
import scipy.linalg
import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.errors import LensError


def principal_angles(a: Any, b: Any) -> Float[np.ndarray, " angle"]:
    """In degrees, smallest first, between two subspaces or (width, rank) bases."""
    first, second = (np.asarray(getattr(s, "basis", s), dtype=np.float64) for s in (a, b))
    if len(first) != len(second):
        raise LensError(
            f"The subspaces are {len(first)} and {len(second)} wide, so no angle lies between them."
        )
    return np.degrees(scipy.linalg.subspace_angles(first, second))[::-1].copy()


def rotate_randomly(
    vectors: Float[Tensor, "*vector width"], seed: int = 0
) -> Float[Tensor, "*vector width"]:
    """A control for steering vectors: other directions, with every length and angle kept.

    Vectors that add up over layers still do, which independent random ones would not. Random
    signs, shuffles and cosine transforms mix the axes without a width × width matrix.
    """
    random, turned = np.random.default_rng(seed), vectors.double().numpy(force=True)
    width = turned.shape[-1]
    for _ in range(3):
        flipped = turned[..., random.permutation(width)] * random.choice([-1, 1], width)
        turned = scipy.fft.dct(flipped, norm="ortho")
    return torch.from_numpy(turned).to(vectors)
