"""Concepts and domains that the subspace was not fitted to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

import lens_binding as lb
from lens_fars import reading
from lens_fars.crossfit import accuracy
from lens_fars.reading import Pooling
from lens_fars.structure import Templates
from lens_fars.studies.base import FormStudy
from lens_fars.subspaces import FARS, finders, project

DOMAIN, WHOLE, GUESS = "a whole domain", "whole space", "a guess"
FEWEST_LEFT = 3


@dataclass(frozen=True, kw_only=True)
class Unseen(FormStudy):
    """Ask whether the subspace also separates concepts, and domains, that it was not fitted to."""

    held_out: tuple[int, ...] = ()
    """How many concepts to hold out. By default a sixth, a third and a half of them."""
    repeats: int = 3
    """How many times each concept is held out at each size."""
    pooling: Pooling = "last"

    presets: ClassVar[lb.Presets] = {"tiny": {"repeats": 1}}

    def check(self) -> None:
        self.require(repeats=1)
        super().check()
        self.texts.has("domain")
        count, sizes = len(self.texts.concept_names), self._sizes()
        if not 2 <= min(sizes) <= max(sizes) <= count - FEWEST_LEFT:
            raise lb.LensError(
                f"Cannot hold out {sizes} of {count} concepts. Hold out 2 or more, and leave "
                f"{FEWEST_LEFT} or more."
            )

    def _sizes(self) -> list[int]:
        count = len(self.texts.concept_names)
        return sorted(set(self.held_out) or {max(2, count // parts) for parts in (6, 3, 2)})

    def _splits(self) -> Iterator[tuple[str, np.ndarray]]:
        texts, random = self.texts, np.random.default_rng(self.seed)
        count = len(texts.concept_names)
        for size in self._sizes():
            for _ in range(self.repeats):
                groups = random.permutation(count)[: count - count % size].reshape(-1, size)
                yield from ((f"{size} concepts", group) for group in groups)
        domains = texts.table.groupby("domain").indices if texts.has("domain") else {}
        for group in (np.unique(texts.concepts[rows]) for rows in domains.values()):
            if 2 <= len(group) <= count - FEWEST_LEFT:
                yield DOMAIN, group

    def run(self, lens: lb.Lens) -> lb.Result:
        texts = self.texts
        xs = reading.read(lens, texts.prompts(lens), reading.spaced_layers(lens, 4), self.pooling)
        scores = pd.concat(
            self._score(xs, held).assign(split=kind) for kind, held in self._splits()
        )
        spaces = [*self.finders(), WHOLE, GUESS]
        means = scores.groupby("split", sort=False)[spaces].mean()
        whole_domain = scores.split == DOMAIN
        parts = {"concepts": scores[~whole_domain], "domains": scores[whole_domain]}
        evidence = [
            lb.Evidence(
                statement=f"FARS separates {name} that it never saw, better than other subspaces "
                "do.",
                rung="decodable",
                measure="cross-form accuracy among the held-out concepts",
                values=part[FARS],
                controls={space: part[space] for space in spaces if space not in (FARS, WHOLE)},
                units=part.concept if name == "concepts" else part.group,
                min_margin=0.05,
            )
            for name, part in parts.items()
            if len(part)
        ]
        return lb.Result(
            title="Concepts that the subspace never saw",
            summary=f"{self.describe()} The subspace is fitted to some concepts, which also choose "
            "its layer. Inside it, a probe for the others is fitted to one form and tested on "
            "other forms and instances.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                f"unseen_{n}_accuracy": part[FARS].mean() for n, part in parts.items() if len(part)
            },
            tables={
                "Cross-form accuracy": means,
                "Concept RSA among the held-out": scores.groupby("split", sort=False)[
                    [f"RSA, {space}" for space in spaces[:-1]] + ["RSA ceiling"]
                ].mean(),
            },
            figures=[
                lb.Figure.lines(
                    "Accuracy by what is held out",
                    means.rename_axis(index="held out").to_xarray().to_dataarray("space"),
                    label="accuracy",
                    dashed=[GUESS],
                )
            ],
            provenance=texts.digest(),
        )

    def _score(self, xs: Mapping[int, np.ndarray], held: np.ndarray) -> pd.DataFrame:
        new = np.isin(self.texts.concepts, held)
        seen, unseen = self.texts[~new], self.texts[new]
        spaces = finders(min(self.chosen_rank, len(np.unique(seen.concepts)) - 1), self.seed)
        templates = Templates.of(unseen)
        apart = {"groups": templates.forms}
        columns: dict[str, Any] = {
            "concept": unseen.concepts,
            "group": held.min(),
            GUESS: 1 / len(held),
        }
        for name, find in {**spaces, WHOLE: None}.items():
            fits = [accuracy(x[~new], seen, find).mean() for x in xs.values()]
            x = list(xs.values())[np.argmax(fits)]
            z = project(x, self.texts, ~new, find)[new]
            columns[name] = accuracy(z, unseen, None)
            columns[f"RSA, {name}"] = lb.rsa(
                templates.distances(z, None), templates.concepts, **apart
            )
        return pd.DataFrame(columns | {"RSA ceiling": lb.rsa_ceiling(templates.concepts, **apart)})
