"""What the tools are judged by: the model's own probabilities, and never a fitted direction."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_concepts.tables import Contrast, read_contrasts

TOKENS_AT_ONCE, LOGITS_AT_ONCE = 2048, 256
LEAD = "Text:"  # for texts that differ from their first word


class Predictions(NamedTuple):
    """Of one text's tokens after the first."""

    log_p: Float[Tensor, " token"]
    is_top: Tensor


def streamed(lens: lb.Lens, texts: Any, site: lb.Site) -> Iterator[tuple[list[lb.Prompt], Tensor]]:
    """A corpus file, or any iterable of prompts, a part at a time with its activations."""
    is_file = isinstance(texts, str | os.PathLike)
    return lens.stream(lb.read_corpus(texts) if is_file else texts, site, tokens=TOKENS_AT_ONCE)


def predictions(lens: lb.Lens, prompts: Any, under: Sequence[lb.Recipe] = ()) -> list[Predictions]:
    """Recipes that have a value for each token need prompts that make one part of `streamed`."""
    found, end = [], lb.residual(lens.shape.n_layers - 1)
    for part, streams in lens.stream(prompts, end, under=under, tokens=TOKENS_AT_ONCE):
        following = torch.tensor([token for p in part for token in (*p.ids[1:], 0)])
        scores = []
        for x, tokens in zip(
            streams.split(LOGITS_AT_ONCE), following.split(LOGITS_AT_ONCE), strict=True
        ):
            log_p = lens.unembed(x).log_softmax(1)
            scores.append((log_p.gather(1, tokens[:, None])[:, 0], log_p.argmax(1) == tokens))
        columns = (torch.cat(c).split([len(p) for p in part]) for c in zip(*scores, strict=True))
        found += [Predictions(log_p[:-1], top[:-1]) for log_p, top in zip(*columns, strict=True)]
    return found


def losses(lens: lb.Lens, prompts: Any, under: Sequence[lb.Recipe] = ()) -> np.ndarray:
    """Each text's mean loss a token, in nats. The exponential of their mean is the perplexity."""
    return np.array([-float(own.log_p.mean()) for own in predictions(lens, prompts, under)])


def preference(
    lens: lb.Lens, contrasts: Any, variants: Sequence[Any] = ((),)
) -> Float[np.ndarray, "contrast variant"]:
    """log p(positive text) − log p(negative text), under each list of recipes."""
    prompts, positives, negatives = zip(*map(parted, read_contrasts(contrasts)), strict=True)
    return lens.scan(prompts, variants, positives, negatives).values


def parted(contrast: Contrast) -> tuple[str, str, str]:
    """The words with which both texts begin, and the rest of each."""
    words = [text.split(" ") for text in contrast]
    shared = 0
    while shared + 1 < min(map(len, words)) and words[0][shared] == words[1][shared]:
        shared += 1
    positive, negative = (" " + " ".join(own[shared:]) for own in words)
    return " ".join(words[0][:shared]) or LEAD, positive, negative


def passages(lens: lb.Lens, n: int, corpus: Any, seed: int, tokens: int = 24) -> list[list[int]]:
    """Ordinary text: distinct passages of three tokens or more."""
    drawn = lb.ordinary_text(lens, n, corpus=corpus, tokens=tokens, seed=seed)
    found = [list(ids) for ids in dict.fromkeys(map(tuple, drawn)) if len(ids) > 2]
    if len(found) < 2:
        raise lb.LensError("The corpus has too little text. Give a passage on each line.")
    return found
