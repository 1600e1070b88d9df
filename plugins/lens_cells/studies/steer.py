"""Can the model be made to read another cell?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr

import lens_binding as lb
from lens_cells.attributes import band
from lens_cells.quiz import SMALLEST_MARGIN, Answers, Quiz
from lens_cells.steering import Steering, fit_steering
from lens_cells.stimuli.discourse import digest
from lens_cells.studies.base import ABLE_MODEL, QuizStudy, check_depth, published

PAPER = {
    "relation": published(0.35, "the lowest of 0.35 to 0.75"),
    "entity": published(0.05, "the lowest of 0.05 to 0.35"),
}
BARS = (
    "original, before",
    "original, steered",
    "expected, before",
    "expected, steered",
    "expected, random direction",
)


@dataclass(frozen=True, kw_only=True)
class Steer(QuizStudy):
    """Shift the relation or entity index by one, and see whether the answer follows."""

    from_relation: int = 1
    """The relation index that is asked about, and steered to the next."""
    n_fit: int = 40
    """How many cases fit the vectors."""
    n_validation: int = 12
    """How many choose the layers and the scale."""
    n_test: int = 54
    rank: int = 5
    depths: tuple[float, ...] = (0.25, 0.45, 0.65)
    """Where the bands of layers to try begin, as shares of the model's depth."""
    band: float = 0.25
    """How deep each band is."""
    scales: tuple[float, ...] = (0.25, 0.5, 1.0)
    """The scales to try. The edits add up over a band's layers."""
    draws: int = 2
    """How many random directions each control averages."""

    default_model: ClassVar[str] = ABLE_MODEL
    presets: ClassVar[dict[str, dict[str, Any]]] = {"full": {}}

    def check(self) -> None:
        self.require(from_relation=1, n_fit=2, n_validation=1, n_test=1, rank=1, draws=1)
        check_depth(*self.depths)
        check_depth(self.band)
        super().check()
        if self.from_relation >= self.relations or not self.scales:
            raise lb.LensError(
                f"Give a from_relation below {self.relations}, and one or more scales."
            )

    def run(self, lens: lb.Lens) -> lb.Result:
        splits = self.splits(self.n_fit, self.n_validation, self.n_test)
        entities = max(len(discourse.entities) for discourse in splits[0])
        # An analogy's example takes up the first entity.
        entity = 1 if entities == 2 and self.query == "direct" else 2
        indices = ["relation", "entity"] if entity < entities else ["relation"]
        cells = itertools.repeat((entity, self.from_relation))
        train, validation, test = (
            Quiz.of(lens, part, self.query, cells, rivals=indices) for part in splits
        )
        bands = [band(lens, depth, depth + self.band) for depth in self.depths]
        fitted = fit_steering(lens, train.cases, indices, sorted(set().union(*bands)), self.rank)
        chosen, search = self._choose(lens, validation, fitted, bands)

        variants = [
            variant.recipes(test.cases)
            for steering in chosen
            for variant in (steering, *(steering.control(self.seed + n) for n in range(self.draws)))
        ]
        answers = test.ask(lens, variants)
        scores = self._scores(answers, chosen)
        claims, competence = answers.judge(_evidence(scores, search, chosen, test.units), self.seed)
        means = scores.mean("case")
        table = means.to_pandas().rename_axis(columns=None)
        table.insert(0, "scale", [steering.scale for steering in chosen])
        table.insert(0, "layers", [f"{s.layers[0]}–{s.layers[-1]}" for s in chosen])
        return lb.Result(
            title="Steering between cells",
            summary=f"{competence}\nA test case:\n{test.cases[0].prompt[-600:]}",
            claims=claims,
            metrics={
                "clean_accuracy": claims[0].value,
                **{
                    f"{s.index}_at_{s.place.replace(' ', '_')}": means.sel(
                        steering=_name(s), measure="expected, steered"
                    )
                    for s in chosen
                },
            },
            arrays={"scores": scores, "validation": search},
            tables={"Mean probabilities on the test cases": table},
            figures=[
                _bars(table),
                lb.Figure.heatmap(
                    "The search on validation cases",
                    search,
                    "The expected answer's mean probability. The best of each row is tested.",
                    label="probability",
                    marked=list(enumerate(search.values.argmax(1).tolist())),
                ),
            ],
            objects={_name(steering): steering for steering in chosen},
            provenance=digest(*splits),
        )

    def _choose(
        self, lens: lb.Lens, quiz: Quiz, fitted: Sequence[Steering], bands: Sequence[Sequence[int]]
    ) -> tuple[list[Steering], xr.DataArray]:
        settings = list(dict.fromkeys(itertools.product(map(tuple, bands), self.scales)))
        tried = [[steering.using(*setting) for setting in settings] for steering in fitted]
        answers = quiz.ask(
            lens, [steering.recipes(quiz.cases) for row in tried for steering in row]
        )
        expected = [
            answers.probability(steering.index)[:, 1:].mean(0).reshape(len(fitted), -1)[row]
            for row, steering in enumerate(fitted)
        ]
        labels = [f"{layers[0]}–{layers[-1]} × {scale:g}" for layers, scale in settings]
        search = xr.DataArray(
            expected, {"steering": list(map(_name, fitted)), "layers × scale": labels}
        )
        return [row[best] for row, best in zip(tried, np.argmax(expected, 1), strict=True)], search

    def _scores(self, answers: Answers, chosen: Sequence[Steering]) -> xr.DataArray:
        rows = []
        for number, steering in enumerate(chosen):
            steered = 1 + number * (1 + self.draws)
            original, expected = answers.probability(), answers.probability(steering.index)
            bars = [*(p[:, variant] for p in (original, expected) for variant in (0, steered))]
            bars.append(expected[:, steered + 1 :][:, : self.draws].mean(1))
            others = answers.bystanders(steering.index), answers.is_top(steering.index)
            rows.append([*bars, *(values[:, steered] for values in others)])
        measures = [*BARS, "bystanders, steered", "expected is top"]
        axes = {"steering": list(map(_name, chosen)), "measure": measures}
        return xr.DataArray(np.array(rows), axes, (*axes, "case"))


def _name(steering: Steering) -> str:
    return f"{steering.index} at the {steering.place}"


def _evidence(
    scores: xr.DataArray, search: xr.DataArray, chosen: Sequence[Steering], units: Sequence[str]
) -> list[lb.Evidence]:
    def expected_beats(steering: Steering, statement: str, controls: dict[str, str]) -> lb.Evidence:
        row = scores.sel(steering=_name(steering))
        return lb.Evidence(
            statement=f"Steering the {_name(steering)} {statement}",
            rung="writable",
            measure="probability of the expected answer",
            values=row.sel(measure="expected, steered"),
            controls={name: row.sel(measure=measure) for name, measure in controls.items()},
            units=units,
            min_margin=SMALLEST_MARGIN,
            published=PAPER[steering.index] if steering.place == "query token" else None,
        )

    controls = {
        "no edit": "expected, before",
        "random direction": "expected, random direction",
        "other attributes in line": "bystanders, steered",
    }
    evidence = [expected_beats(s, "raises the next cell's answer.", controls) for s in chosen]
    for _, group in itertools.groupby(chosen, lambda steering: steering.index):
        best = max(group, key=lambda steering: float(search.sel(steering=_name(steering)).max()))
        overtaking = {"original answer": "original, steered"}
        evidence.append(expected_beats(best, "puts the expected answer ahead.", overtaking))
    return evidence


def _bars(table: pd.DataFrame) -> lb.Figure:
    colours = ("#e8b4ab", "#c2412d", "#a9c3e6", "#2563b0", "#98a2b0")
    figure = go.Figure(layout={"height": 420}).update_yaxes(title="probability")
    for name, colour in zip(BARS, colours, strict=True):
        figure.add_bar(x=list(table.index), y=table[name].tolist(), name=name, marker_color=colour)
    return lb.Figure.plot(
        "The original answer and the expected one",
        figure,
        "Means over the test cases. Steering works where dark blue rises above the other bars.",
    )
