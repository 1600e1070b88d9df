"""The headline study."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_fars import crossfit, reading, structure
from lens_fars.alignment import profile
from lens_fars.crossfit import accuracy, at, best_by_others, choose_by_others
from lens_fars.maps import draw_maps
from lens_fars.reading import Pooling
from lens_fars.structure import Templates
from lens_fars.studies.base import FormStudy, published
from lens_fars.subspaces import FARS, FORM, RANDOM, VARIANCE, Finder, find_subspace, finders

WHOLE = "whole space"
CIRCULAR = "FARS, in-sample (the paper's routine)"
UNCENTRED = "whole space, uncentred (the paper's routine)"
SWEPT_RANKS = (1, 2, 3, 5, 7, 10, 13, 17, 25, 40)

ByLayer = Mapping[int, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Fars(FormStudy):
    """Find the subspace that holds a reasoning concept in any form, and test it on unseen forms."""

    pooling: Pooling = "last"
    """The last token's activation, or the mean of all but the first."""
    suffix: str = ""
    """Added to every text, so that they all end in the same token."""
    draws: int = 10_000
    """Permutations for RSA in the whole space."""
    refits: int = 99
    """Permutations for RSA inside the subspace, which is fitted anew to each."""

    default_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    presets: ClassVar[lb.Presets] = {"tiny": {"draws": 20, "refits": 2}}

    def check(self) -> None:
        self.require(draws=1, refits=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        texts, prompts = self.texts, self.texts.prompts(lens, self.suffix)
        xs = reading.read(lens, prompts, range(lens.shape.n_layers), self.pooling)
        spaces: dict[str, Finder | None] = {**self.finders(), WHOLE: None}
        fars, templates = self.finders()[FARS], Templates.of(texts)
        right = {name: [accuracy(x, texts, f) for x in xs.values()] for name, f in spaces.items()}
        layer = int(np.mean(right[FARS], axis=1).argmax())
        chosen = {name: best_by_others(scores, texts.concepts) for name, scores in right.items()}
        ngrams = reading.character_ngrams(texts.table.text)
        baselines = self._baselines(lens, prompts, ngrams)

        distances = {
            n: [templates.distances(x, spaces[n]) for x in xs.values()] for n in (FARS, WHOLE)
        }
        rsa, circular = self._rsa(xs, templates, distances), self._circular_accuracy(xs)
        tested = sorted({layer, *reading.spaced_layers(lens, 2)})
        refitted = templates.refitted([xs[n] for n in tested], fars, self.refits, self.seed)
        hidden = self._hidden_forms(xs, spaces, choose_by_others(right[FARS], texts.concepts))
        labels = templates.concepts, templates.forms
        ceilings = {"concept": lb.rsa_ceiling(*labels), "form": lb.rsa_ceiling(*labels[::-1])}
        by_layer = xr.DataArray(
            [*(np.mean(scores, axis=1) for scores in right.values()), circular],
            {"space": [*right, CIRCULAR], "layer": list(xs)},
        )
        by_rank, cka = self._by_rank(xs[layer]), self._cka(xs)
        here = rsa.sel(layer=layer)
        return lb.Result(
            title="A format-agnostic reasoning subspace",
            summary=f"{self.describe()} The subspace has rank {self.chosen_rank}. In the claims, "
            f"each concept's layer is chosen on the other concepts. Layer {layer} is best overall, "
            "and is the one that is drawn and saved.",
            claims=lb.judge(
                self._evidence(chosen, baselines, templates, distances, hidden), self.seed
            ),
            metrics={
                "cross_form_accuracy": chosen[FARS].mean(),
                "whole_space_accuracy": chosen[WHOLE].mean(),
                "in_sample_accuracy": circular[layer],
                "concept_rsa": here.sel(by="concept", space=FARS),
                "whole_space_concept_rsa": here.sel(by="concept", space=WHOLE),
                "concept_rsa_beyond_ngrams": templates.beyond(
                    distances[FARS][layer], templates.distances(ngrams, None)
                ),
                "rsa_ceiling": ceilings["concept"],
                "form_rsa": here.sel(by="form", space=FARS),
                "form_accuracy": 1 - hidden[FARS].mean(),
                "layer": layer,
                "rank": self.chosen_rank,
            },
            arrays={
                "accuracy": by_layer,
                "rsa": rsa,
                "cka": cka,
                "by_rank": by_rank,
                "profile": profile(xs[layer], texts, self.chosen_rank),
            },
            tables={
                f"RSA at layer {layer}": here.to_pandas().T.assign(
                    **{f"p, {by}": here.p.sel(by=by).to_series() for by in ("concept", "form")}
                ),
                "Concept RSA in FARS, against refits to permuted concepts": pd.DataFrame(
                    {
                        "RSA": refitted.observed,
                        "permuted": refitted.null.mean(0),
                        "p": refitted.p_corrected,
                    },
                    pd.Index(tested, name="layer"),
                ),
                f"CKA at layer {layer}": cka.sel(layer=layer).to_pandas(),
                "Cross-form accuracy by concept": pd.DataFrame(chosen | baselines)
                .groupby(texts.table.concept.to_numpy(), sort=False)
                .mean(),
            },
            figures=[
                *draw_maps(xs[layer], texts, fars, layer),
                *_line_figures(by_layer, rsa, ceilings, cka, by_rank),
                self._pair_figure(xs[layer], fars),
            ],
            objects={"subspace": find_subspace(lens, xs[layer], texts, layer, self.chosen_rank)},
            provenance=texts.digest(),
        )

    def _hidden_forms(
        self, xs: ByLayer, spaces: Mapping[str, Finder | None], layers: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Where a probe for the form errs, at each text's own layer."""
        used, place = np.unique(layers, return_inverse=True)
        return {
            name: 1 - at([crossfit.form_accuracy(xs[n], self.texts, find) for n in used], place)
            for name, find in spaces.items()
        }

    def _baselines(
        self, lens: lb.Lens, prompts: list[lb.Prompt], ngrams: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each at its best: with or without FARS and, for the untrained model, at any layer."""
        with lens.untrained(self.seed):
            untrained = reading.read(lens, prompts, range(lens.shape.n_layers), self.pooling)
        sources = {
            "character n-grams": [ngrams],
            "mean embeddings": [reading.mean_embeddings(lens, prompts)],
            "untrained model": list(untrained.values()),
        }
        texts, spaces = self.texts, (self.finders()[FARS], None)
        return {
            name: best_by_others(
                [accuracy(x, texts, f) for x in xs for f in spaces], texts.concepts
            )
            for name, xs in sources.items()
        } | {"a guess": np.full(len(texts), 1 / len(texts.concept_names))}

    def _rsa(
        self, xs: ByLayer, templates: Templates, distances: Mapping[str, list[np.ndarray]]
    ) -> xr.DataArray:
        """(by, space, layer), with the p-values that need no refit, corrected across layers."""
        tests = [
            test(np.array(distances[WHOLE]), self.draws, self.seed)
            for test in (templates.by_concept, templates.by_form)
        ]
        form = templates.by_form(np.array(distances[FARS]), self.draws, self.seed)
        inside = [
            lb.rsa(distances[FARS], templates.concepts, groups=templates.forms),
            form.observed,
        ]
        paper = [
            np.transpose([structure.paper_rsa(x, self.texts, find) for x in xs.values()])
            for find in (self.finders()[FARS], None)
        ]
        values = np.stack([inside, [test.observed for test in tests], *paper], axis=1)
        p = np.full_like(values, np.nan)
        p[:, 1], p[1, 0] = [test.p_corrected for test in tests], form.p_corrected
        axes = {
            "by": ["concept", "form"],
            "space": [FARS, WHOLE, CIRCULAR, UNCENTRED],
            "layer": list(xs),
        }
        return xr.DataArray(values, axes).assign_coords(p=(list(axes), p))

    def _circular_accuracy(self, xs: ByLayer) -> list[float]:
        find = self.finders()[FARS]
        return [
            np.nanmean(crossfit.transfer(x, self.texts, find, circular=True)) for x in xs.values()
        ]

    def _by_rank(self, x: np.ndarray) -> xr.DataArray:
        most = len(self.texts.concept_names) - 1
        ranks = sorted({min(rank, most) for rank in SWEPT_RANKS} | {self.chosen_rank})
        names = [FARS, VARIANCE, RANDOM]
        scores = [
            [accuracy(x, self.texts, finders(rank, self.seed)[name]).mean() for rank in ranks]
            for name in names
        ]
        return xr.DataArray(scores, {"space": names, "rank": ranks})

    def _cka(self, xs: ByLayer) -> xr.DataArray:
        kinds = {"debiased": True, "the paper's": False}
        tables = [
            pd.DataFrame([structure.cka_by_group(x, self.texts, debiased=d) for x in xs.values()])
            for d in kinds.values()
        ]
        axes = {"estimate": list(kinds), "layer": list(xs), "pairs": list(tables[0])}
        return xr.DataArray(tables, axes)

    def _pair_figure(self, x: np.ndarray, find: Finder) -> lb.Figure:
        texts = self.texts
        table = pd.DataFrame(crossfit.transfer(x, texts, find)).groupby(texts.forms).mean()
        axes = {"tested on": list(texts.form_names), "fitted to": list(texts.form_names)}
        caption = "Cross-fitted accuracy inside FARS, at the best layer."
        values = xr.DataArray(table.to_numpy(), axes)
        return lb.Figure.heatmap("From each form to each other", values, caption, label="accuracy")

    def _evidence(
        self,
        chosen: Mapping[str, np.ndarray],
        baselines: Mapping[str, np.ndarray],
        templates: Templates,
        distances: Mapping[str, list[np.ndarray]],
        hidden: Mapping[str, np.ndarray],
    ) -> list[lb.Evidence]:
        concepts, parts = self.texts.concepts, {}
        for name, by_layer in distances.items():
            scores, units = zip(*map(templates.rsa_parts, by_layer), strict=True)
            parts[name] = best_by_others(scores, units[0])
        named: dict[str, Any] = {
            "rung": "decodable",
            "measure": "cross-form accuracy",
            "min_margin": 0.05,
        }
        return [
            lb.Evidence(
                statement="FARS names the concept in a form that it has never seen.",
                values=chosen[FARS],
                controls=baselines,
                units=concepts,
                published=published(0.63, "GPT-2 XL", "nearest centroid, layer 22"),
                **named,
            ),
            lb.Evidence(
                statement="It does so better than other subspaces of its rank.",
                values=chosen[FARS],
                controls={name: v for name, v in chosen.items() if name not in (FARS, WHOLE)},
                units=concepts,
                **named,
            ),
            lb.Evidence(
                statement="It amplifies the concepts' structure.",
                rung="decodable",
                measure="concept RSA",
                values=parts[FARS],
                controls={WHOLE: parts[WHOLE]},
                units=units[0],
                min_margin=0.02,
                published=published(0.279, "GPT-2 XL", "in-sample"),
            ),
            lb.Evidence(
                statement="It suppresses the form.",
                rung="decodable",
                measure="errors of a probe for the form",
                values=hidden[FARS],
                controls={name: v for name, v in hidden.items() if name not in (FARS, FORM)},
                units=concepts,
                min_margin=0.05,
            ),
        ]


def _line_figures(
    by_layer: xr.DataArray,
    rsa: xr.DataArray,
    ceilings: Mapping[str, float],
    cka: xr.DataArray,
    by_rank: xr.DataArray,
) -> list[lb.Figure]:
    def with_ceiling(by: str) -> xr.DataArray:
        lines = rsa.sel(by=by).reset_coords(drop=True)
        top = xr.full_like(lines[:1], ceilings[by]).assign_coords(space=["ceiling"])
        return xr.concat([lines, top], "space")

    dashed = [CIRCULAR, UNCENTRED, "ceiling"]
    return [
        lb.Figure.lines(
            "Naming the concept across forms",
            by_layer,
            "A probe is fitted to one form and tested on another. The paper's routine fits its "
            "subspace to the test texts too, and scores highly on pure noise.",
            label="accuracy",
            dashed=dashed,
        ),
        lb.Figure.lines(
            "Concept RSA",
            with_ceiling("concept"),
            "Ours compares only texts of different forms and instances. The paper's counts every "
            "pair, so one template's near copies raise it.",
            label="Spearman's ρ",
            dashed=dashed,
        ),
        lb.Figure.lines(
            "Form RSA",
            with_ceiling("form"),
            "Ours compares only texts of different concepts.",
            label="Spearman's ρ",
            dashed=dashed,
        ),
        lb.Figure.lines(
            "CKA between forms",
            cka.sel(estimate="debiased").T,
            "Debiased, so that unrelated activations score 0. The paper's estimate is in the "
            "table.",
            label="CKA",
        ),
        lb.Figure.lines("Accuracy by rank", by_rank, "At the best layer.", label="accuracy"),
    ]
