"""How alike two representations of the same items are: RSA, CKA and CCA."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.stats
from jaxtyping import Float

from lens_binding.errors import LensError
from lens_binding.geometry.probes import as_rows

GATHERED_AT_ONCE = 2**20


def cosine_distances(activations: Any) -> Float[np.ndarray, "item item"]:
    x, _ = as_rows(activations)
    unit = x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-30)
    return 1 - unit @ unit.T


def rsa(distances: Any, target: Any, *, groups: Any = None, orders: Any = None) -> Any:
    """Spearman's correlation, over all pairs of items, of (..., item, item) with a target.

    The target is another such matrix, or a label for each item: pairs that share one should be
    close. Pairs inside one of the `groups` are left out. `orders`, as (order, item), gives a
    correlation for each reordering of the items, which must keep every item in its group.
    """
    given = np.asarray(distances, dtype=np.float64)
    n, (first, second), wanted = _pairs(target, groups)
    if given.shape[-2:] != (n, n) or not np.isfinite(given[..., first, second]).all():
        raise LensError(f"Give finite distances of the shape (..., {n}, {n}), not {given.shape}.")
    ranks = _unit_ranks(given.reshape(-1, n, n)[:, first, second])
    if orders is None:
        return (ranks @ wanted).reshape(given.shape[:-2])[()]

    # Ranks sum to zero, so the target's commonest value can be taken from all of it. A target of
    # labels then leaves only the few pairs that share one, and no order needs ranking again.
    weights = wanted - scipy.stats.mode(wanted).mode
    table = np.zeros((n * n, len(ranks)))
    table[first * n + second] = table[second * n + first] = ranks.T
    first, second, weights = (values[weights != 0] for values in (first, second, weights))
    columns = np.asarray(orders, dtype=np.int32).T
    step = max(1, GATHERED_AT_ONCE // max(1, len(weights) * len(ranks)))
    sums = []
    for start in range(0, columns.shape[1], step):
        part = np.ascontiguousarray(columns[:, start : start + step])
        sums.append(np.tensordot(weights, table.take((n * part)[first] + part[second], axis=0), 1))
    return np.concatenate(sums).reshape(-1, *given.shape[:-2])


def rsa_ceiling(target: Any, groups: Any = None) -> float:
    """The most that untied distances can score. Far below 1 for labels, whose pairs mostly tie."""
    wanted = np.sort(_pairs(target, groups)[2])
    return float(wanted @ _unit_ranks(np.arange(len(wanted))))


def cka(a: Any, b: Any, *, debiased: bool = True) -> float:
    """Linear centred kernel alignment. Unless debiased, wide and unrelated data score near 1."""
    pair = as_rows(a, b)
    if debiased and len(pair[0]) < 4:
        raise LensError("Debiased CKA needs four or more rows. Add some.")
    one, other = (_centred_gram(x - x.mean(0), debiased) for x in pair)
    return float((one * other).sum() / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


@dataclass(frozen=True, eq=False)
class Canonical:
    """Pairs of directions along which two representations correlate most, best first."""

    first: Float[np.ndarray, "_width rank"]
    second: Float[np.ndarray, "_width rank"]

    def correlations(self, a: Any, b: Any) -> Float[np.ndarray, " rank"]:
        """On the rows that it was fitted to, these are far above zero by chance."""
        x, y = as_rows(a, b)
        u, v = (x - x.mean(0)) @ self.first, (y - y.mean(0)) @ self.second
        return (u * v).sum(0) / (np.linalg.norm(u, axis=0) * np.linalg.norm(v, axis=0)).clip(1e-30)


def cca(a: Any, b: Any) -> Canonical:
    """Canonical correlation analysis, in closed form."""
    (u, to_u), (v, to_v) = map(_whitened, as_rows(a, b))
    left, _, right = scipy.linalg.svd(u.T @ v, full_matrices=False)
    return Canonical(to_u @ left, to_v @ right.T)


def _pairs(target: Any, groups: Any) -> tuple[int, tuple[np.ndarray, np.ndarray], np.ndarray]:
    """The number of items, the pairs that count, and the target's ranks on them."""
    target = np.asarray(target)
    first, second = np.triu_indices(len(target), 1)
    groups = np.arange(len(target)) if groups is None else np.asarray(groups)
    if groups.shape != target.shape[:1] or target.shape[1:] not in ((), target.shape[:1]):
        raise LensError("Give the target as labels or a square matrix, and a group for each item.")
    apart = groups[first] != groups[second]
    first, second = first[apart], second[apart]
    wanted = target[first] != target[second] if target.ndim == 1 else target[first, second]
    if len(np.unique(wanted)) < 2:
        raise LensError("The target is the same for every pair of items. Give one that varies.")
    return len(target), (first, second), _unit_ranks(wanted)


def _unit_ranks(values: np.ndarray) -> np.ndarray:
    centred = scipy.stats.rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2
    return centred / np.linalg.norm(centred, axis=-1, keepdims=True).clip(min=1e-30)


def _centred_gram(x: np.ndarray, debiased: bool) -> np.ndarray:
    gram, n = x @ x.T, len(x)
    if debiased:  # the U-centring of Székely and Rizzo (2014)
        np.fill_diagonal(gram, 0)
        sums = gram.sum(0) / (n - 2)
        gram += sums.sum() / (n - 1) - sums - sums[:, None]
        np.fill_diagonal(gram, 0)
    return gram


def _whitened(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores, sizes, axes = scipy.linalg.svd(x - x.mean(0), full_matrices=False)
    real = sizes > 1e-6 * sizes[0]
    return scores[:, real], axes[real].T / sizes[real]
