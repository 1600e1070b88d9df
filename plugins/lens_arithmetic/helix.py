"""Bases for numbers, and fits that are judged on numbers which they have not seen."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

import lens_binding as lb

FOLDS = 5
Values = Int[np.ndarray, " number"]
Matrix = Float[np.ndarray, "number _width"]


def circles(values: Values, periods: Sequence[float | int]) -> Matrix:
    angles = 2 * np.pi * values[:, None] / np.asarray(periods)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def helix(values: Values, periods: Sequence[int]) -> Matrix:
    return np.column_stack([values / values.max(), circles(values, periods)])


def polynomial(values: Values, degree: int) -> Matrix:
    spread = np.interp(values, (values.min(), values.max()), (-1, 1))
    return np.polynomial.legendre.legvander(spread, degree)[:, 1:]


def fitted(basis: Matrix, x: Matrix, seed: int) -> Matrix:
    """Each number's activation, as a fit to the other folds' numbers makes it from the basis."""
    design, made = np.column_stack([np.ones(len(x)), basis]), np.empty_like(x)
    for seen in _folds(len(x), seed):
        made[~seen] = design[~seen] @ np.linalg.lstsq(design[seen], x[seen], rcond=1e-8)[0]
    return made


def principal(x: Matrix, rank: int, seed: int) -> Matrix:
    """Each number's own activation, in the others' first principal components."""
    made = np.empty_like(x)
    for seen in _folds(len(x), seed):
        mean, axes = x[seen].mean(0), lb.pca(x[seen], rank).directions.numpy()
        made[~seen] = mean + (x[~seen] - mean) @ axes @ axes.T
    return made


def decoded(x: Matrix, targets: Matrix, seed: int) -> Matrix:
    """The other way round: each number's targets, read from its activation."""
    made = np.empty_like(targets)
    for seen in _folds(len(x), seed):
        made[~seen] = lb.ridge(x[seen], targets[seen])(x[~seen]).numpy()
    return made


def explained(made: Matrix, x: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Each number's part in R²'s numerator, and in its denominator."""
    spread = np.square(x - x.mean(0)).sum(1)
    return spread - np.square(x - made).sum(1), spread


def r2(made: Matrix, x: Matrix) -> float:
    part, spread = explained(made, x)
    return float(part.sum() / spread.sum())


def _folds(n: int, seed: int) -> Iterator[np.ndarray]:
    folds = np.random.default_rng(seed).permutation(n) % FOLDS
    return (folds != fold for fold in range(FOLDS))
