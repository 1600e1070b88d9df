"""Across models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr

import lens_binding as lb
from lens_fars import reading
from lens_fars.alignment import FEWEST_CONCEPTS, Alignment, profile
from lens_fars.crossfit import accuracy
from lens_fars.reading import Pooling
from lens_fars.studies.base import FormStudy
from lens_fars.subspaces import FARS


@dataclass(frozen=True, kw_only=True)
class Models(FormStudy):
    """Compare this model's subspace with those in other models' saved `fars` runs."""

    runs: Sequence[str] = ()
    """The folders of `fars` runs on the same texts. Their models are not loaded."""
    pooling: Pooling = "last"
    draws: int = 999
    """How many times whole concepts are permuted."""

    presets: ClassVar[lb.Presets] = {"tiny": {"draws": 20}}

    def check(self) -> None:
        self.require(draws=1)
        super().check()
        if len(self.texts.concept_names) < FEWEST_CONCEPTS:
            raise lb.LensError(f"Comparing models needs {FEWEST_CONCEPTS} concepts. Add more.")
        self._saved()

    def _saved(self) -> list[tuple[str, xr.DataArray]]:
        if not self.runs or isinstance(self.runs, str):
            raise lb.LensError(
                "Run `fars` on each other model first, and give the list of their folders as runs."
            )
        return [self._profile_in(os.fspath(folder)) for folder in self.runs]

    def _profile_in(self, folder: str) -> tuple[str, xr.DataArray]:
        run = lb.load(folder)
        if run.study != "fars" or not self.texts.digest().items() <= run.provenance.items():
            raise lb.LensError(
                f"{folder} is not a `fars` run on these texts. Give both studies the same data, or "
                "the same seed and instances."
            )
        if run.params["pooling"] != self.pooling or run.params["suffix"]:
            raise lb.LensError(f"{folder} has a suffix or another pooling. Read the models alike.")
        return run.provenance["model"], run.arrays["profile"]

    def run(self, lens: lb.Lens) -> lb.Result:
        texts, find = self.texts, self.finders()[FARS]
        xs = reading.read(lens, texts.prompts(lens), range(lens.shape.n_layers), self.pooling)
        best = max(xs.values(), key=lambda x: accuracy(x, texts, find).mean())
        profiles: dict[str, Any] = {}
        for model, values in [(lens.name, profile(best, texts, self.chosen_rank)), *self._saved()]:
            name = model.rstrip("/").rpartition("/")[2]
            profiles[f"{name} ({len(profiles) + 1})" if name in profiles else name] = values
        table, evidence = Alignment(texts, self.draws, self.seed).compare(profiles)
        pairs = table.iloc[: len(evidence)]
        return lb.Result(
            title="The subspace across models",
            summary=f"{self.describe()} Each model is read at its best layer. Any two clusterings "
            "of the same texts have a high in-sample CCA, so the null permutes whole concepts. The "
            "paper reports a CCA above 0.79 and a centroid RSA of 0.77 to 0.94.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "cca": np.mean(pairs["CCA, in-sample"]),
                "permuted_cca": np.mean(pairs["the same, concepts permuted"]),
                "held_out_cca": np.mean(pairs["CCA, held-out concepts"]),
                "centroid_rsa": np.mean(pairs["centroid RSA"]),
            },
            tables={"Each pair, and each model with character n-grams": table},
            provenance=texts.digest(),
        )
