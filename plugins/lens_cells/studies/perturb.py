"""Does recall depend on the cell subspace?"""

from dataclasses import dataclass
from typing import ClassVar

import lens_binding as lb
from lens_cells.attributes import Attributes, band
from lens_cells.perturbation import Perturbation
from lens_cells.stimuli.discourse import digest
from lens_cells.studies.base import ABLE_MODEL, QuizStudy, check_depth


@dataclass(frozen=True, kw_only=True)
class Perturb(QuizStudy):
    """Amplify or ablate the cell subspace, against norm-matched edits in other subspaces."""

    n_fit: int = 48
    """How many discourses fit the subspace."""
    n_test: int = 54
    rank: int = 10
    depth: tuple[float, float] = (0.31, 0.63)
    """The band of layers to edit, as shares of the model's depth."""
    strengths: tuple[float, ...] = (0.25, 0.5)
    """Each gets a claim of its own, as mean ablation does."""
    draws: int = 1
    """How many subspaces each control averages."""

    default_model: ClassVar[str] = ABLE_MODEL
    presets: ClassVar[lb.Presets] = {
        "tiny": {"n_fit": 4, "n_test": 2, "rank": 2, "strengths": (0.5,)}
    }

    def check(self) -> None:
        self.require(n_fit=2, n_test=1, rank=1, draws=1)
        check_depth(*self.depth)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        pool, test = self.pools(self.n_fit, self.n_test)
        train, quiz = pool[: self.n_fit], self.quiz(lens, test, self.n_test)
        layers = band(lens, *self.depth)
        perturbation = Perturbation.run(
            lens,
            Attributes.read(lens, train, layers),
            quiz,
            layers=layers,
            rank=self.rank,
            strengths=self.strengths,
            draws=self.draws,
            seed=self.seed,
        )
        note = f"Layers {layers[0]} to {layers[-1]} are edited."
        verdicts = self.verdicts(perturbation.answers, perturbation.evidence(), note)
        able, ablation, *_ = verdicts["claims"]
        return lb.Result(
            title="Perturbing the binding cells",
            **verdicts,
            metrics={"clean_accuracy": able.value, "ablation_margin": ablation.margin},
            arrays={"scores": perturbation.scores()},
            tables={"The answer under each edit": perturbation.table()},
            figures=perturbation.figures(),
            objects={"subspaces": list(perturbation.subspaces)},
            provenance=digest(train, quiz.discourses),
        )
