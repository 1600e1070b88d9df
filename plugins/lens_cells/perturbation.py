"""Disturb the cell subspace at every attribute, and other subspaces by exactly as much."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_cells.attributes import Attributes, at_attributes
from lens_cells.quiz import SMALLEST_MARGIN, Answers, Quiz
from lens_cells.stimuli.discourse import Discourse

ABLATION = -1.0
SUBSPACES = ("cell subspace", "random subspace", "permuted-label subspace")


def perturb_cells(
    subspaces: Sequence[lb.Subspace], discourses: Sequence[Discourse], strength: float | int
) -> list[lb.Recipe]:
    """h ← h + strength · hWWᵀ at every attribute. A strength of −1 sets hW to its mean."""
    about = subspaces if strength == ABLATION else [replace(s, origin=None) for s in subspaces]
    return [subspace.amplify(strength, at_attributes(discourses)) for subspace in about]


@dataclass(frozen=True)
class Perturbation:
    subspaces: Sequence[lb.Subspace]
    strengths: Sequence[float | int]
    answers: Answers

    @classmethod
    def run(
        cls,
        lens: lb.Lens,
        train: Attributes,
        quiz: Quiz,
        *,
        layers: Sequence[int],
        rank: int,
        strengths: Sequence[float | int],
        draws: int,
        seed: int,
    ) -> "Perturbation":
        fitted = train.subspaces(lens, layers, rank)
        controls = []
        for draw in range(seed, seed + draws):
            # One seed for all layers, so that the control adds up over them as the edit does.
            controls.append((SUBSPACES[1], [subspace.random(draw) for subspace in fitted]))
            controls.append((SUBSPACES[2], train.permuted(draw).subspaces(lens, layers, rank)))
        every = list(dict.fromkeys([ABLATION, *strengths]))
        variants = []
        for strength in every:
            recipes = perturb_cells(fitted, quiz.discourses, strength)
            others = (perturb_cells(other, quiz.discourses, strength) for _, other in controls)
            matched = lens.match_norms(quiz.prompts, recipes, others)
            variants.append(((SUBSPACES[0], strength), recipes))
            variants += zip(((name, strength) for name, _ in controls), matched, strict=True)
        return cls(fitted, every, quiz.ask(lens, variants))

    def scores(self) -> xr.DataArray:
        """(measure, subspace, strength, case), where strength 0 is the unedited run."""
        measures = {"probability": self.answers.probability, "accuracy": self.answers.is_top}
        strengths = sorted({0.0, *self.strengths})
        table = [
            [[measure((name, s) if s else None) for s in strengths] for name in SUBSPACES]
            for measure in measures.values()
        ]
        axes = {"measure": list(measures), "subspace": list(SUBSPACES), "strength": strengths}
        return xr.DataArray(np.array(table), axes, (*axes, "case"))

    def evidence(self) -> list[lb.Evidence]:
        probability = self.scores().sel(measure="probability")
        lost = probability.sel(strength=0) - probability

        def at(strength: float | int) -> lb.Evidence:
            doing = "Mean-ablating it" if strength == ABLATION else f"Amplifying it by {strength:g}"
            by_subspace = {name: lost.sel(subspace=name, strength=strength) for name in SUBSPACES}
            return lb.Evidence(
                statement=f"Recall depends on the cell subspace. {doing} hurts more than edits of "
                "the same size elsewhere.",
                rung="causal",
                measure="probability of the answer lost",
                values=by_subspace.pop(SUBSPACES[0]),
                controls=by_subspace,
                units=self.answers.quiz.units,
                min_margin=SMALLEST_MARGIN,
            )

        return [at(strength) for strength in self.strengths]

    def table(self) -> pd.DataFrame:
        means = (
            self.scores().mean("case").to_dataset("measure").to_dataframe(["strength", "subspace"])
        )
        return means.reset_index()

    def figures(self) -> list[lb.Figure]:
        means = self.scores().mean("case")
        return [
            lb.Figure.lines(
                f"The answer's {measure} under perturbation",
                means.sel(measure=measure),
                "Strength 0 is the unedited run and −1 is mean ablation. Each control moves every "
                "attribute token, at every layer, exactly as far as the real edit does.",
                label=measure,
                dashed=SUBSPACES[1:],
            )
            for measure in ("accuracy", "probability")
        ]
