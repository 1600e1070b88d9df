"""A vector for each text: from the model, and from what needs no model."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from sklearn.feature_extraction.text import TfidfVectorizer

import lens_binding as lb

Pooling = Literal["last", "mean"]
Vectors = Float[np.ndarray, "text width"]

NGRAMS = 3000


def spaced_layers(lens: lb.Lens, count: int) -> list[int]:
    """The middles of so many equal bands of the model's depth."""
    return sorted({int((band + 0.5) * lens.shape.n_layers / count) for band in range(count)})


def read(
    lens: lb.Lens, prompts: Sequence[lb.Prompt], layers: Iterable[int], pooling: Pooling = "last"
) -> dict[int, np.ndarray]:
    """One pass serves every layer."""
    sites = {layer: lb.residual(layer) for layer in layers}
    return dict(zip(sites, _pooled(lens, prompts, list(sites.values()), pooling), strict=True))


def mean_embeddings(lens: lb.Lens, prompts: Sequence[lb.Prompt]) -> Vectors:
    return _pooled(lens, prompts, [lb.Site("resid_pre", 0)], "mean")[0]


def character_ngrams(texts: Iterable[str]) -> Vectors:
    counter = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), max_features=NGRAMS)
    return counter.fit_transform(texts).astype(np.float32).toarray()


def _pooled(
    lens: lb.Lens, prompts: Sequence[lb.Prompt], sites: list[lb.Site], pooling: Pooling
) -> list[np.ndarray]:
    if pooling == "last":
        return [values.numpy() for values in lens.capture(prompts, sites, lb.Last())]
    parts = []
    for part, captured in lens.stream(prompts, sites):
        by_site = (values.split(list(map(len, part))) for values in captured)
        parts.append([torch.stack(list(map(_mean_after_first, texts))) for texts in by_site])
    return [torch.cat(means).numpy() for means in zip(*parts, strict=True)]


def _mean_after_first(tokens: Float[torch.Tensor, "token width"]) -> Float[torch.Tensor, " width"]:
    """The first token's activation is a huge outlier, and the same whatever follows."""
    return tokens[1:].mean(0) if len(tokens) > 1 else tokens[0]
