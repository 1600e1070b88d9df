"""Ordinary text, on which an edit should change little."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lens_binding.errors import LensError
from lens_binding.lens import Lens
from lens_binding.stimuli.table import read_text

OPENINGS = ("The", "In", "It", "We", "After", "Many", "She", "This")

Corpus = str | os.PathLike | Sequence[str]


def read_corpus(corpus: Corpus) -> list[str]:
    """The passages of a UTF-8 file, one a line, or of a list."""
    if isinstance(corpus, str | os.PathLike):
        corpus = read_text(Path(corpus).expanduser()).split("\n")
    if not (passages := [line.strip() for line in corpus if line.strip()]):
        raise LensError("The corpus has no text. Give a passage on each line.")
    return passages


def ordinary_text(
    lens: Lens, n: int, *, corpus: Corpus | None = None, tokens: int = 24, seed: int = 0
) -> list[list[int]]:
    """Up to n prompts of up to so many tokens: from the corpus, or else sampled from the model."""
    tokens = min(tokens, lens.shape.n_ctx // 2)
    if corpus is None:
        openings = np.resize(OPENINGS, n).tolist()
        written = lens.generate(openings, max_new_tokens=tokens - 1, temperature=1, seed=seed)
        passages = [opening + rest for opening, rest in zip(openings, written, strict=True)]
    else:
        passages = read_corpus(corpus)
        passages = [passages[i] for i in np.random.default_rng(seed).permutation(len(passages))[:n]]
    # One character can be four tokens, so this is the most that surely fits the context.
    most = lens.shape.n_ctx // 4 - 1
    return [list(p.ids[:tokens]) for p in lens.tokenise([text[:most] for text in passages])]
