"""Permutation tests, corrected for testing many things at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from lens_binding.errors import LensError
from lens_binding.evidence.splits import unit_indices
from lens_binding.geometry.similarity import rsa

TIE = 1e-9


@dataclass(frozen=True)
class PermutationTest:
    observed: Float[np.ndarray, "*test"]
    null: Float[np.ndarray, "draw *test"]

    @property
    def p(self) -> Any:
        """How often shuffled labels do at least as well."""
        return self._as_large(self.null)

    @property
    def p_corrected(self) -> Any:
        """The same against each shuffle's best test, which bounds the family-wise error rate."""
        return self._as_large(self.null.max(tuple(range(1, self.null.ndim)), keepdims=True))

    def _as_large(self, null: np.ndarray) -> Any:
        return (1 + (null >= self.observed - TIE).sum(0)) / (1 + len(null))


def permutation_test(
    statistic: Callable[[np.ndarray], Any],
    labels: Any,
    *,
    within: Iterable[Any] | None = None,
    draws: int = 999,
    seed: int = 0,
) -> PermutationTest:
    """`statistic(labels)` gives one number, or an array on one scale, where larger is stronger.

    Rows change labels only `within` their group, if groups are given.
    """
    labels = np.asarray(labels)
    orders = _shuffles(len(labels), within, draws, seed)
    observed = np.asarray(statistic(labels), dtype=np.float64)
    null = np.array([statistic(labels[order]) for order in orders], dtype=np.float64)
    if not (np.isfinite(observed).all() and np.isfinite(null).all()):
        raise LensError("The statistic is not always finite. Define it for every labelling.")
    return PermutationTest(observed, null)


def rsa_test(
    distances: Any, target: Any, *, groups: Any = None, draws: int = 10_000, seed: int = 0
) -> PermutationTest:
    """`rsa`, against shuffles of the items within their groups. Nothing is ranked twice."""
    orders = [np.arange(len(target)), *_shuffles(len(target), groups, draws, seed)]
    correlations = rsa(distances, target, groups=groups, orders=orders)
    return PermutationTest(np.asarray(correlations[0]), correlations[1:])


def _shuffles(n: int, within: Iterable[Any] | None, draws: int, seed: int) -> Iterator[np.ndarray]:
    groups = np.zeros(n) if within is None else unit_indices(within)
    if draws < 1 or len(groups) != n:
        raise LensError("Give one or more draws, and a group for each label.")
    random, places = np.random.default_rng(seed), np.argsort(np.argsort(groups, kind="stable"))
    return (np.argsort(groups + random.random(n))[places] for _ in range(draws))
