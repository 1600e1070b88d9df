"""RSA and CKA: whether texts lie together by concept or by form.

A concept in one form is a template, whose instances are near copies. So RSA is over templates,
and the distance between two is the mean over their texts of different instances.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd
import scipy.stats
from jaxtyping import Float, Int

import lens_binding as lb
from lens_fars.crossfit import held_out_pairs
from lens_fars.reading import Vectors
from lens_fars.subspaces import Finder, project
from lens_fars.texts import Texts

Distances = Float[np.ndarray, "template template"]

MOST_PAPER_ROWS = 600  # the paper's routine ranks every pair of texts
PAIR_GROUPS = {
    "linguistic": {"english", "chinese", "french"},
    "symbolic": {"english", "python", "math"},
    "structural": {"english", "steps"},
}


@dataclass(frozen=True)
class Templates:
    texts: Texts
    of_text: Int[np.ndarray, " text"]
    concepts: Int[np.ndarray, " template"]
    forms: Int[np.ndarray, " template"]

    @classmethod
    def of(cls, texts: Texts) -> "Templates":
        labels, of_text = np.unique([texts.concepts, texts.forms], axis=1, return_inverse=True)
        return cls(texts, of_text.ravel(), *labels)

    def distances(self, x: Vectors, find: Finder | None) -> Distances:
        """Cosine distances, each in a subspace that has seen neither text's form or instance."""
        sums, counts = np.zeros((2, len(self.concepts), len(self.concepts)))
        for fit, one, other in held_out_pairs(self.texts):
            z = project(x, self.texts, fit, find)
            (rows, a, m), (columns, b, n) = (self._directions(z, side) for side in (one, other))
            sums[np.ix_(rows, columns)] += a @ b.T
            counts[np.ix_(rows, columns)] += np.outer(m, n)
        sums, counts = sums + sums.T, counts + counts.T
        typical = np.full_like(
            sums, sums.sum() / counts.sum()
        )  # for two with one fold between them
        return 1 - np.divide(sums, counts, out=typical, where=counts > 0)

    def _directions(self, z: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The templates among these rows, the sum of each one's unit vectors, and their number."""
        present = np.unique(self.of_text[rows])
        members = (self.of_text[rows] == present[:, None]).astype(z.dtype)
        unit = z[rows] / np.linalg.norm(z[rows], axis=1, keepdims=True).clip(min=1e-20)
        return present, members @ unit, members.sum(1)

    def by_concept(self, distances: np.ndarray, draws: int, seed: int) -> lb.PermutationTest:
        return lb.rsa_test(distances, self.concepts, groups=self.forms, draws=draws, seed=seed)

    def by_form(self, distances: np.ndarray, draws: int, seed: int) -> lb.PermutationTest:
        return lb.rsa_test(distances, self.forms, groups=self.concepts, draws=draws, seed=seed)

    def refitted(
        self, xs: list[np.ndarray], find: Finder, draws: int, seed: int
    ) -> lb.PermutationTest:
        """Concept RSA in the subspace, which is fitted anew to every shuffle of the labels."""

        def statistic(concepts: np.ndarray) -> np.ndarray:
            texts = replace(self.texts, concepts=concepts[self.of_text])
            distances = [replace(self, texts=texts).distances(x, find) for x in xs]
            return lb.rsa(distances, concepts, groups=self.forms)

        return lb.permutation_test(
            statistic, self.concepts, within=self.forms, draws=draws, seed=seed
        )

    def rsa_parts(self, distances: Distances) -> tuple[np.ndarray, np.ndarray]:
        """For each pair that shares a concept: its part in concept RSA, and that concept."""
        first, second = np.nonzero(self.forms[:, None] < self.forms)
        same = self.concepts[first] == self.concepts[second]
        ranks = scipy.stats.rankdata(distances[first, second])
        closeness = (ranks.mean() - ranks[same]) / (ranks.std() or 1)
        return closeness * np.sqrt(same.sum() / (~same).sum()), self.concepts[first[same]]

    def beyond(self, distances: Distances, lexical: Distances) -> float:
        """Concept RSA with the lexical distances partialled out."""
        both, words = lb.rsa([distances, lexical], self.concepts, groups=self.forms)
        shared = lb.rsa(distances, lexical, groups=self.forms)
        return float((both - shared * words) / np.sqrt((1 - shared**2) * (1 - words**2)))


def paper_rsa(x: Vectors, texts: Texts, find: Finder | None) -> tuple[float, float]:
    """By concept and by form, over all pairs: uncentred, or in a subspace fitted to these texts."""
    z = x if find is None else project(x, texts, np.ones(len(x), bool), find)
    rows = np.random.default_rng(0).permutation(len(x))[:MOST_PAPER_ROWS]
    distances = lb.cosine_distances(z[rows])
    return lb.rsa(distances, texts.concepts[rows]), lb.rsa(distances, texts.forms[rows])


def cka_by_group(x: Vectors, texts: Texts, *, debiased: bool) -> dict[str, float]:
    """The mean CKA of pairs of forms, on the problems that both state."""
    scores = {}
    for one, other in combinations(range(len(texts.form_names)), 2):
        rows = np.flatnonzero(texts.forms == one)[:MOST_PAPER_ROWS]
        twins = texts.find(texts.concepts[rows], [other] * len(rows), texts.instances[rows])
        rows, twins = rows[twins >= 0], twins[twins >= 0]
        pair = frozenset(texts.form_names[form].casefold() for form in (one, other))
        scores[pair] = lb.cka(x[rows], x[twins], debiased=debiased) if len(rows) > 3 else np.nan
    groups = {
        name: [s for p, s in scores.items() if p <= forms] for name, forms in PAIR_GROUPS.items()
    }
    named = groups | {"all pairs": list(scores.values())}
    return {name: float(pd.Series(values).mean()) for name, values in named.items() if values}
