"""The gap between declarative and procedural forms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import lens_binding as lb
from lens_fars import patching
from lens_fars.crossfit import at, choose_by_others, transfer
from lens_fars.patching import FULL
from lens_fars.reading import read
from lens_fars.studies.base import EditStudy
from lens_fars.subspaces import centroids
from lens_fars.targets import Targets
from lens_fars.texts import Texts

AS_WRITTEN, SUFFIXED, POOLED = "as written", "shared suffix", "mean pooling"
OVERLAP, ACCURACY = "overlap after full replacement", "cross-form accuracy"


@dataclass(frozen=True, kw_only=True)
class Gap(EditStudy):
    """Ask whether prose is nearer to mathematics than to code, or only ends in the same token."""

    source: str = "english"
    declarative: str = "math"
    procedural: str = "python"
    suffix: str = "\n\nDone."
    """Added to every text, so that they all end alike."""
    top: int = 10
    """How many of the likeliest next tokens are compared."""

    def check(self) -> None:
        self.require(top=1)
        super().check()
        if not self.suffix:
            raise lb.LensError("The suffix is empty. Give some text for every form to end in.")
        self._three_forms()

    def unused(self) -> list[str]:
        return [*super().unused(), "rank"]

    def _three_forms(self) -> tuple[Texts, list[int]]:
        """The problems that are stated in all three forms, and those forms' numbers."""
        texts = self.texts
        forms = texts.form_numbers([self.source, self.declarative, self.procedural])
        found = np.array(
            [texts.find(texts.concepts, [f] * len(texts), texts.instances) for f in forms]
        )
        kept = texts[(found >= 0).all(0) & np.isin(texts.forms, forms)]
        if len(set(forms)) < 3 or len(set(kept.folds)) < 2 or 0 not in kept.folds:
            raise lb.LensError(
                "Give three different forms, in each of which the same instances are stated."
            )
        return kept, forms

    def run(self, lens: lb.Lens) -> lb.Result:
        (texts, forms), layers = self._three_forms(), self.edited_layers(lens)
        scores = {}
        for condition, suffix in {AS_WRITTEN: "", SUFFIXED: self.suffix}.items():
            targets = Targets.read(lens, texts, texts.prompts(lens, suffix), layers)
            scores[OVERLAP, condition] = self._overlap(lens, targets, forms)
            scores[ACCURACY, condition] = _accuracy(
                list(targets.activations.values()), texts, forms
            )
        pooled = read(lens, texts.prompts(lens), layers, "mean")
        scores[ACCURACY, POOLED] = _accuracy(list(pooled.values()), texts, forms)

        names = self.declarative, self.procedural
        evidence = [
            lb.Evidence(
                statement=f"From {self.source}, {names[0]} is nearer than {names[1]}: {condition}.",
                rung="causal" if measure == OVERLAP else "decodable",
                measure=measure,
                values=table[forms[1]],
                controls={names[1]: table[forms[2]]},
                units=table.index,
                min_margin=0.05,
            )
            for (measure, condition), table in scores.items()
        ]
        means = pd.DataFrame({", ".join(key): table.mean() for key, table in scores.items()}).T
        means = means[forms[1:]].set_axis(names, axis=1)
        gaps = means.iloc[:, 0] - means.iloc[:, 1]
        return lb.Result(
            title="The declarative–procedural gap",
            summary="Prose and mathematics tend to end in a full stop, and code does not. If a gap "
            "closes under a shared suffix, the last token made it. The paper reports an overlap "
            "three to four times higher for mathematics.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "overlap_gap": gaps[f"{OVERLAP}, {AS_WRITTEN}"],
                "suffixed_overlap_gap": gaps[f"{OVERLAP}, {SUFFIXED}"],
            },
            tables={f"From {self.source}": means.assign(gap=gaps)},
            provenance=texts.digest(),
        )

    def _overlap(self, lens: lb.Lens, targets: Targets, forms: list[int]) -> pd.DataFrame:
        """(concept, form), averaged over the layers."""

        def replaced(layer: int, donors: np.ndarray) -> dict[str, np.ndarray]:
            return {FULL: targets.own(layer)[donors] - targets.own(layer)}

        sources, top = np.full((1, len(targets.rows)), forms[0]), min(self.top, lens.shape.d_vocab)
        overlap = patching.across_forms(lens, targets, sources, replaced, top).overlap
        return _by_concept(overlap.mean(["layer", "edit", "donor"]).values, targets.labels)


def _accuracy(xs: list[np.ndarray], texts: Texts, forms: list[int]) -> pd.DataFrame:
    """Of a probe on the whole space, at the layer that is best for the other concepts.

    Each form's mean is taken out, or the offset between forms would leave both at chance.
    """
    tested = texts.forms != forms[0]
    place = np.unique(texts.forms, return_inverse=True)[1]
    centred = (x - centroids(x, texts.forms)[place] for x in xs)
    right = [transfer(x, texts, None)[tested, forms[0]] for x in centred]
    return _by_concept(at(right, choose_by_others(right, texts.concepts[tested])), texts[tested])


def _by_concept(values: np.ndarray, texts: Texts) -> pd.DataFrame:
    return pd.Series(values).groupby([texts.concepts, texts.forms]).mean().unstack()
