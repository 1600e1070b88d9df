"""Heads that are known by where they look in a sequence of random tokens that repeats."""

import numpy as np
import torch
import xarray as xr
from jaxtyping import Int

from lens_binding.lens import Lens
from lens_binding.recipes.positions import At
from lens_binding.recipes.site import Site

KINDS = ("previous token", "duplicate token", "induction")
HELD = 512  # tokens, whose patterns are held for every head


def repeating_tokens(
    lens: Lens, n: int, length: int = 20, seed: int = 0, *, repeated: bool = True
) -> Int[np.ndarray, "example token"]:
    """One random token, and then up to `length` others twice."""
    length = min(length, (lens.shape.n_ctx - 1) // 2, (lens.shape.d_vocab - 1) // 2)
    rng = np.random.default_rng(seed)
    drawn = np.stack([rng.choice(lens.shape.d_vocab, 2 * length + 1, False) for _ in range(n)])
    if repeated:  # the first token is apart, since heads rest their attention on it
        drawn[:, length + 1 :] = drawn[:, 1 : length + 1]
    return drawn


def detect_heads(
    lens: Lens, n: int = 20, length: int = 20, seed: int = 0, *, repeated: bool = True
) -> xr.DataArray:
    """Each head's attention from the second half, as (kind, example, layer, head).

    It goes to the token before, to the same token's first occurrence, or to the one after that.
    For a control, leave the second half not `repeated`.
    """
    drawn = repeating_tokens(lens, n, length, seed, repeated=repeated)
    length = drawn.shape[1] // 2
    queries, rows = torch.arange(length + 1, 2 * length + 1), torch.arange(length)
    keys = torch.stack([queries - 1, queries - length, queries - length + 1])
    sites, parts = [Site("pattern", layer) for layer in range(lens.shape.n_layers)], []
    for _, patterns in lens.stream(drawn.tolist(), sites, At(queries.tolist()), tokens=HELD):
        by_sequence = torch.stack(patterns, 1).unflatten(0, (-1, length))
        parts.append(by_sequence[:, rows, :, :, keys].mean(1))
    scores = torch.cat(parts, 1).numpy()
    axes = dict(zip(("kind", "example", "layer", "head"), map(range, scores.shape), strict=True))
    return xr.DataArray(scores, axes | {"kind": list(KINDS)})
