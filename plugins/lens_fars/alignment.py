"""Whether two models arrange the concepts alike, beyond what any two clusterings share."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import scipy.stats
import xarray as xr
from jaxtyping import Float

import lens_binding as lb
from lens_fars.reading import character_ngrams
from lens_fars.subspaces import centroids, finders, project
from lens_fars.texts import FOLDS, LABELS, Texts

FEWEST_CONCEPTS = 6


def profile(x: Float[np.ndarray, "text width"], texts: Texts, rank: int) -> xr.DataArray:
    """Every text's coordinates in the subspace: all that a comparison needs of a model."""
    z = project(x, texts, np.ones(len(x), bool), finders(rank)["FARS"])
    labels = {name: ("text", texts.table[name].to_numpy(str)) for name in LABELS}
    return xr.DataArray(z, labels, ("text", "direction"))


@dataclass(frozen=True)
class Alignment:
    texts: Texts
    draws: int
    seed: int

    def compare(
        self, profiles: Mapping[str, xr.DataArray]
    ) -> tuple[pd.DataFrame, list[lb.Evidence]]:
        points = {name: self._in_order(values) for name, values in profiles.items()}
        rank = min(z.shape[1] for z in points.values())
        spelling = profile(character_ngrams(self.texts.table.text), self.texts, rank).values
        rows, evidence = {}, []
        for (one, a), (other, b) in combinations(points.items(), 2):
            rows[f"{one} and {other}"] = self._scores(a, b)
            evidence.append(self._evidence(f"{one} and {other}", a, b, spelling))
        rows |= {f"{name} and n-grams": self._scores(z, spelling) for name, z in points.items()}
        return pd.DataFrame.from_dict(rows, "index"), evidence

    def _in_order(self, values: xr.DataArray) -> np.ndarray:
        keys = pd.MultiIndex.from_arrays([values[name].values for name in LABELS])
        return values.values[keys.get_indexer(pd.MultiIndex.from_frame(self.texts.table[LABELS]))]

    def _distances(self, z: np.ndarray) -> np.ndarray:
        return lb.cosine_distances(centroids(z, self.texts.concepts))

    def _scores(self, a: np.ndarray, b: np.ndarray) -> dict[str, float]:
        texts = self.texts

        def correlations(partners: np.ndarray) -> list[float]:
            """In-sample and on held-out concepts, with a's concepts paired to b's `partners`."""
            twins = texts.find(partners[texts.concepts], texts.forms, texts.instances)
            x, y, groups = a[twins >= 0], b[twins[twins >= 0]], texts.concepts[twins >= 0] % FOLDS
            splits = [
                (groups >= 0, groups >= 0),
                *((groups != g, groups == g) for g in range(FOLDS)),
            ]
            means = [lb.cca(x[f], y[f]).correlations(x[t], y[t]).mean() for f, t in splits]
            return [means[0], np.mean(means[1:])]

        concepts = np.arange(len(texts.concept_names))
        cca = lb.permutation_test(correlations, concepts, draws=self.draws, seed=self.seed)
        rsa = lb.rsa_test(self._distances(a), self._distances(b), seed=self.seed)
        return {
            "CCA, in-sample": cca.observed[0],
            "the same, concepts permuted": cca.null[:, 0].mean(),
            "p, in-sample": cca.p[0],
            "CCA, held-out concepts": cca.observed[1],
            "held-out, concepts permuted": cca.null[:, 1].mean(),
            "p, held-out": cca.p[1],
            "centroid RSA": float(rsa.observed),
            "p, RSA": float(rsa.p),
        }

    def _evidence(
        self, pair: str, a: np.ndarray, b: np.ndarray, spelling: np.ndarray
    ) -> lb.Evidence:
        first, second, lexical = map(self._distances, (a, b, spelling))
        random = np.random.default_rng(self.seed)
        orders = (random.permutation(len(first)) for _ in range(self.draws))
        shuffled = [_agreement(first, second[np.ix_(order, order)]) for order in orders]
        return lb.Evidence(
            statement=f"{pair} arrange the concepts alike, beyond what spelling explains.",
            rung="decodable",
            measure="rank correlation of a concept's distances to the others",
            values=_agreement(first, second),
            controls={
                "concepts permuted": np.mean(shuffled, axis=0),
                "the first and n-grams": _agreement(first, lexical),
                "the second and n-grams": _agreement(second, lexical),
            },
            units=range(len(first)),
            min_margin=0.1,
        )


def _agreement(one: np.ndarray, other: np.ndarray) -> Float[np.ndarray, " concept"]:
    others = ~np.eye(len(one), dtype=bool)
    a, b = (scipy.stats.rankdata(d[others].reshape(len(d), -1), axis=1) for d in (one, other))
    return scipy.stats.pearsonr(a, b, axis=1).statistic
