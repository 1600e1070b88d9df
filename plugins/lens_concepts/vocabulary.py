"""Reading vectors as words: through the unembedding, by their principal factors, and by analogy."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_concepts.scores import LOGITS_AT_ONCE


def promoted(
    lens: lb.Lens, vectors: Float[Tensor, "vector d_model"]
) -> Float[Tensor, "vector vocab"]:
    """The logits that each vector adds. The biases, which favour common words, are left out."""
    logits = lens.unembed(F.pad(vectors, (0, 0, 0, 1)))
    return logits[:-1].sub_(logits[-1])


def top_token_ids(lens: lb.Lens, vectors: Any, top: int = 10) -> Int[Tensor, "vector top"]:
    parts = torch.atleast_2d(torch.as_tensor(vectors)).float().split(LOGITS_AT_ONCE)
    return torch.cat(
        [promoted(lens, part).topk(min(top, lens.shape.d_vocab)).indices for part in parts]
    )


def top_tokens(lens: lb.Lens, vectors: Any, top: int = 10) -> list[list[str]]:
    """The tokens that each residual vector promotes most."""
    return [
        [lens.decode([id_]) for id_ in row] for row in top_token_ids(lens, vectors, top).tolist()
    ]


def listed(tokens: Sequence[str]) -> str:
    return " ".join(map(repr, tokens))


def direction_table(lens: lb.Lens, directions: Tensor, names: Sequence[Any]) -> pd.DataFrame:
    towards, away = (map(listed, top_tokens(lens, sign * directions, 8)) for sign in (1, -1))
    return pd.DataFrame({"direction": names, "towards": towards, "away from": away})


def word_id(lens: lb.Lens, word: str) -> int | None:
    """The word's token in running text, if it has just one."""
    [ids] = lens.answer_ids("and", [f" {word}"])
    return ids[0] if len(ids) == 1 else None


def word_vectors(lens: lb.Lens, words: Sequence[str], layer: int) -> Float[Tensor, "word d_model"]:
    """The mean of each one's embeddings or, after a block, its last token's activation."""
    if layer == lb.EMBEDDING:
        embeddings, found = (
            lens.weights["embed"],
            (lens.answer_ids("and", [f" {w}"]) for w in words),
        )
        return torch.stack([embeddings[list(ids)].mean(0) for [ids] in found])
    # A first token is an outlier, so another word comes before.
    return lens.capture([f"and {word}" for word in words], lb.residual(layer), lb.Last())


def factors(
    lens: lb.Lens, words: Sequence[str], layer: int = lb.EMBEDDING, rank: int = 4
) -> lb.Subspace:
    """The principal components of these words, or longer texts."""
    return lb.pca(word_vectors(lens, words, layer), rank).subspace(lb.residual(layer), lens.name)


def nearest(
    embeddings: Tensor, points: Tensor, excluded: Tensor, top: int = 1
) -> Int[Tensor, "point top"]:
    """The tokens that are nearest by cosine, but for each point's excluded ones."""
    lengths = embeddings.norm(dim=1).clamp(min=1e-12)
    parts = zip(points.split(LOGITS_AT_ONCE), excluded.split(LOGITS_AT_ONCE), strict=True)
    return torch.cat(
        [
            (x @ embeddings.T / lengths).scatter_(1, ids, -torch.inf).topk(top).indices
            for x, ids in parts
        ]
    )


def analogy(lens: lb.Lens, a: str, b: str, c: str, top: int = 5) -> list[str]:
    """a is to b as c is to what? The tokens nearest to b − a + c, other than those three."""
    ids = [word_id(lens, word) for word in (a, b, c)]
    if None in ids:
        raise lb.LensError(
            f"{(a, b, c)[ids.index(None)]!r} is several tokens. Choose another word."
        )
    embeddings, query = lens.weights["embed"], torch.tensor([ids])
    first, second, third = F.normalize(embeddings[query.T], dim=-1)
    return [
        lens.decode([id_])
        for id_ in nearest(embeddings, second - first + third, query, top)[0].tolist()
    ]
