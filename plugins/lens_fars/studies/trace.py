"""Which heads write the concept subspace, and which read it?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import lens_binding as lb
from lens_fars.questions import Questions, check_questions
from lens_fars.reading import read
from lens_fars.studies.base import FormStudy
from lens_fars.subspaces import find_subspace


@dataclass(frozen=True, kw_only=True)
class Trace(lb.TraceStudy, FormStudy):
    """Trace FARS to the heads that write it and read it, where an answer is due."""

    layer: int | None = None
    """By default the middle one."""

    presets: ClassVar[lb.Presets] = {"tiny": {"top": 2, "draws": 1}}

    def check(self) -> None:
        super().check()
        check_questions(self.texts)

    def run(self, lens: lb.Lens) -> lb.Result:
        texts, questions = self.texts, Questions.of(lens, self.texts)
        layer = (lens.shape.n_layers - 1) // 2 if self.layer is None else self.layer
        fit = np.flatnonzero(texts.folds != 0)
        x = read(lens, [questions.prompts[row] for row in fit], [layer])[layer]
        return self.confirm(
            lens,
            find_subspace(lens, x, texts[fit], layer, self.chosen_rank),
            self._across_concepts(questions, fold=1),
            self._across_concepts(questions, fold=0),
            name="FARS",
            note=f"{self.describe()} Each question's last token is compared with that of another "
            "concept in another form.",
        )

    def _across_concepts(self, questions: Questions, fold: int) -> lb.Aligned:
        texts, rng, answers = (
            self.texts,
            np.random.default_rng(self.seed),
            questions.answers.numpy(),
        )
        rows = []
        for own in np.flatnonzero(texts.folds == fold):
            labels = texts.concepts, texts.forms, answers
            unlike = np.all([each != each[own] for each in labels], 0) & (texts.folds == fold)
            if unlike.any():
                other = rng.choice(np.flatnonzero(unlike))
                prompts = [questions.prompts[row].ids for row in (other, own)]
                rows.append((*prompts, answers[other], answers[own], texts.concepts[own]))
        if not rows:
            raise lb.LensError("No two questions differ in concept, form and answer. Add some.")
        return lb.Aligned(lb.Pairs(*zip(*rows, strict=True)), lb.Last(), lb.Last())
