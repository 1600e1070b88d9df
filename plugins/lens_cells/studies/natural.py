"""Binding cells in text that nobody wrote for the purpose."""

from dataclasses import dataclass, replace
from typing import ClassVar

import lens_binding as lb
from lens_cells import grid
from lens_cells.attributes import Attributes, band
from lens_cells.decoding import Decoding
from lens_cells.perturbation import Perturbation
from lens_cells.quiz import Quiz
from lens_cells.stimuli.discourse import digest
from lens_cells.stimuli.files import read_discourses
from lens_cells.studies.base import SMALL_MODEL, check_depth

SHARES = (3, 1, 3)


@dataclass(frozen=True, kw_only=True)
class Natural(lb.Study):
    """Decode and perturb binding cells in natural documents, such as Re-DocRED's."""

    data: lb.Data = None
    """Required: a Re-DocRED file, or a table of facts as for `cells`."""
    skip_unclear: bool = False
    """Leave out attributes that are missing from their text or occur twice, and do not refuse."""
    ranks: int = 16
    """The highest rank to try."""
    depth: tuple[float, float] = (0.31, 0.63)
    """The band of layers to edit, as shares of the model's depth."""
    strengths: tuple[float, ...] = (0.5,)
    draws: int = 1
    """How many subspaces each control averages."""

    default_model: ClassVar[str] = SMALL_MODEL
    presets: ClassVar[lb.Presets] = {"tiny": {"ranks": 2}}

    def check(self) -> None:
        self.require(ranks=1, draws=1)
        check_depth(*self.depth)
        if self.data is None:
            raise lb.LensError(
                "This study needs documents. Give a Re-DocRED file as data (--data)."
            )
        documents = read_discourses(self.data, skip_unclear=self.skip_unclear)
        lb.split([document.unit for document in documents], SHARES)

    def run(self, lens: lb.Lens) -> lb.Result:
        documents = read_discourses(self.data, skip_unclear=self.skip_unclear)
        splits = lb.split_rows(documents, SHARES, self.seed, [own.unit for own in documents])
        # In prose, "is" leads to "a" or "the" more often than to an answer.
        with_choice = [document for document in splits[-1] if len(document.facts) > 1]
        quiz = replace(Quiz.of(lens, with_choice, "direct", seed=self.seed), forced_choice=True)
        layers = range(lb.EMBEDDING, lens.shape.n_layers)
        train, validation, test = (Attributes.read(lens, part, layers) for part in splits)
        decoding = Decoding.run(train, validation, test, self.ranks, self.seed)
        perturbation = Perturbation.run(
            lens,
            train,
            quiz,
            layers=band(lens, *self.depth),
            rank=decoding.decoders.rank,
            strengths=self.strengths,
            draws=self.draws,
            seed=self.seed,
        )
        claims, competence = perturbation.answers.judge(
            [*decoding.evidence(), *perturbation.evidence()], self.seed
        )
        case = quiz.cases[0]
        return lb.Result(
            title="Binding cells in natural text",
            summary=f"{sum(len(d.facts) for d in documents)} attributes in {len(documents)} "
            f"documents. {competence} One ends:\n…{case.prompt[-300:]} →{case.answer}",
            claims=claims,
            metrics={**decoding.metrics(), "clean_accuracy": claims[0].value},
            arrays={"by_layer": decoding.by_layer, "scores": perturbation.scores()},
            tables={"The answer under each edit": perturbation.table()},
            figures=[
                decoding.layer_figure(),
                grid.grid_figure(decoding.predicted, test.cells),
                *perturbation.figures(),
            ],
            objects={
                "subspace": decoding.decoders.subspace(lens),
                "probe": decoding.decoders.probe,
            },
            provenance=digest(*splits),
        )
