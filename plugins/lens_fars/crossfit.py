"""Scores for texts whose form and instance the subspace and the probe have never seen."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

import lens_binding as lb
from lens_fars.reading import Vectors
from lens_fars.subspaces import Finder, project
from lens_fars.texts import FOLDS, Labels, Texts

RIDGE_PENALTY = 0.1
PAPER_RANK = 10

Rows = Bool[np.ndarray, " text"]


def classify(
    train: Float[np.ndarray, "seen width"], labels: Int[np.ndarray, " seen"], test: Vectors
) -> Labels:
    """The paper's probe: a ridge classifier, on features standardised by the training rows."""
    mean, scale = train.mean(0), train.std(0)
    scale = np.where(scale > 1e-6 * scale.max(initial=0), scale, 1)
    x, new = (((rows - mean) / scale).astype(np.float64) for rows in (train, test))
    classes = np.unique(labels)
    shares = (targets := labels[:, None] == classes).mean(0)
    wide = len(x) < x.shape[1]
    gram = x @ x.T if wide else x.T @ x
    gram[np.diag_indices_from(gram)] += RIDGE_PENALTY
    if wide:
        scores = new @ x.T @ np.linalg.solve(gram, targets - shares)
    else:
        scores = new @ np.linalg.solve(gram, x.T @ (targets - shares))
    return classes[(scores + shares).argmax(1)]


def held_out(texts: Texts) -> Iterator[tuple[Rows, Rows]]:
    """The rows to fit and to test: they share no form and no instance."""
    for fold, form in product(range(FOLDS), np.unique(texts.forms)):
        test = (texts.folds == fold) & (texts.forms == form)
        if test.any():
            yield (texts.folds != fold) & (texts.forms != form), test


def in_sample(texts: Texts) -> Iterator[tuple[Rows, Rows]]:
    """The paper's routine, whose subspace has seen the texts that it is tested on."""
    return ((np.ones(len(texts), bool), texts.forms == form) for form in np.unique(texts.forms))


def transfer(
    x: Vectors, texts: Texts, find: Finder | None, *, circular: bool = False
) -> Float[np.ndarray, "text form"]:
    """Whether a probe that is fitted to each other form names each text's concept. Else NaN."""
    right = np.full((len(texts), len(texts.form_names)), np.nan)
    for fit, test in (in_sample if circular else held_out)(texts):
        z = project(x, texts, fit, find)
        for source in np.unique(texts.forms[fit & ~test]):
            train = fit & (texts.forms == source)
            guesses = classify(z[train], texts.concepts[train], z[test])
            right[test, source] = guesses == texts.concepts[test]
    return right


def accuracy(x: Vectors, texts: Texts, find: Finder | None) -> Float[np.ndarray, " text"]:
    return np.nanmean(transfer(x, texts, find), axis=1)


def form_accuracy(x: Vectors, texts: Texts, find: Finder | None) -> Float[np.ndarray, " text"]:
    """Whether a probe names each text's form, having seen neither its concept nor its instance."""
    right = np.zeros(len(texts))
    for fold, group in product(range(FOLDS), repeat=2):
        fit, new = texts.folds != fold, texts.concepts % FOLDS == group
        z, train, test = project(x, texts, fit & ~new, find), fit & ~new, ~fit & new
        right[test] = classify(z[train], texts.forms[train], z[test]) == texts.forms[test]
    return right


def held_out_pairs(texts: Texts) -> Iterator[tuple[Rows, Rows, Rows]]:
    """The rows to fit, and two sets to compare: of different folds, and both new to the fit.

    Two forms are held out even to compare one with itself, or those distances would be less noisy.
    """
    folds, forms = texts.folds, texts.forms
    for one, other in combinations(range(FOLDS), 2):
        for pair in combinations(np.unique(forms), 2):
            inside = (forms == pair[0]) | (forms == pair[1])
            fit = (folds != one) & (folds != other) & ~inside
            yield fit, inside & (folds == one), inside & (folds == other)


def choose_by_others(
    scores: Sequence[np.ndarray] | np.ndarray, concepts: Labels
) -> Int[np.ndarray, " text"]:
    """From (setting, text): for each text, the setting that is best on all the other concepts."""
    totals = np.stack([np.bincount(concepts, row) for row in scores])
    return (totals.sum(1, keepdims=True) - totals).argmax(0)[concepts]


def at(values: Sequence[np.ndarray] | np.ndarray, settings: Int[np.ndarray, " text"]) -> np.ndarray:
    return np.asarray(values)[settings, np.arange(len(settings))]


def best_by_others(scores: Sequence[np.ndarray] | np.ndarray, concepts: Labels) -> np.ndarray:
    return at(scores, choose_by_others(scores, concepts))


def checked_rank(texts: Texts, rank: int | None) -> int:
    """Refuse texts that cannot be split, or a rank that some split's centroids do not span."""
    instances = texts.table.groupby("concept", sort=False).instance.nunique()
    for count, what in [
        (len(texts.concept_names), "concepts"),
        (len(texts.form_names), "forms"),
        (instances.min(), f"instances of {instances.idxmin()!r}"),
    ]:
        if count < FOLDS:
            raise lb.LensError(
                f"Holding some out needs {FOLDS} or more {what}, not {count}. Add more."
            )
    spread = pd.Series(texts.folds).groupby(texts.table.form.to_numpy()).nunique()
    if spread.min() < 2:
        raise lb.LensError(
            f"Every text of the form {spread.idxmin()!r} falls in one fold. Give it more "
            "instances, and number a problem alike in all its forms."
        )
    most = min(len(np.unique(texts.concepts[fit])) for fit, *_ in held_out_pairs(texts)) - 1
    if most < 1:
        raise lb.LensError(
            "With two forms and two thirds of the instances held out, fewer than two concepts are "
            "left. Give more instances in every form."
        )
    if rank is not None and not 1 <= rank <= most:
        raise lb.LensError(
            f"The rank is {rank}, but a split has only {most + 1} concepts, whose centroids span "
            f"{most} directions. Give 1 to {most}."
        )
    return rank or min(PAPER_RANK, most)
