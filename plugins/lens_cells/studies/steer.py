"""Can the model be made to read another cell?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import plotly.graph_objects as go
import xarray as xr

import lens_binding as lb
from lens_cells.attributes import band
from lens_cells.quiz import SMALLEST_MARGIN, Answers, Quiz
from lens_cells.steering import QUERY, Steering, fit_steering
from lens_cells.stimuli.discourse import digest
from lens_cells.studies.base import ABLE_MODEL, QuizStudy, check_depth, published

PAPER = {
    "relation": published(0.35, "the lowest of 0.35 to 0.75"),
    "entity": published(0.05, "the lowest of 0.05 to 0.35"),
}
SETTING = "layers × scale"
COLOURS = {
    "original, before": "#e8b4ab",
    "original, steered": "#c2412d",
    "expected, before": "#a9c3e6",
    "expected, steered": "#2563b0",
    "expected, random direction": "#98a2b0",
}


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
    presets: ClassVar[lb.Presets] = {
        "tiny": {
            "n_fit": 4,
            "n_validation": 1,
            "n_test": 2,
            "rank": 2,
            "depths": (0.45,),
            "scales": (1.0,),
            "draws": 1,
        }
    }

    def check(self) -> None:
        self.require(from_relation=1, n_fit=2, n_validation=1, n_test=1, rank=1, draws=1)
        check_depth(*self.depths)
        check_depth(self.band)
        super().check()
        if not self.scales or (self.data is None and self.from_relation >= self.relations):
            raise lb.LensError(
                f"Give a from_relation below {self.relations}, and one or more scales."
            )

    def run(self, lens: lb.Lens) -> lb.Result:
        sizes = self.n_fit, self.n_validation, self.n_test
        pools = self.pools(*sizes)
        entities = max(len(discourse.entities) for discourse in pools[0])
        # An analogy's example takes up the first entity.
        entity = 1 if entities == 2 and self.query == "direct" else 2
        indices = ["relation", "entity"] if entity < entities else ["relation"]
        train, validation, test = (
            self.quiz(lens, pool, size, cell=(entity, self.from_relation), rivals=indices)
            for pool, size in zip(pools, sizes, strict=True)
        )
        bands = [band(lens, depth, depth + self.band) for depth in self.depths]
        fitted = fit_steering(lens, train.cases, indices, sorted(set().union(*bands)), self.rank)
        chosen, search = self._choose(lens, validation, fitted, bands)

        seeds = range(self.seed, self.seed + self.draws)
        steered = [(s.name, s.recipes(test.cases)) for s in chosen]
        controls = [
            ((s.name, "random"), s.control(n).recipes(test.cases)) for s in chosen for n in seeds
        ]
        answers = test.ask(lens, steered + controls)
        scores = xr.concat([_scores(answers, steering) for steering in chosen], "steering")
        table = scores.mean("case").to_pandas().rename_axis(columns=None)
        table.insert(0, "scale", [steering.scale for steering in chosen])
        table.insert(0, "layers", [f"{s.layers[0]}–{s.layers[-1]}" for s in chosen])
        verdicts = self.verdicts(
            answers, _evidence(scores, search, chosen, test.units), self._note(train)
        )
        return lb.Result(
            title="Steering between cells",
            **verdicts,
            metrics={
                "clean_accuracy": verdicts["claims"][0].value,
                **{_metric(s): table.loc[s.name, "expected, steered"] for s in chosen},
            },
            arrays={"scores": scores, "validation": search},
            tables={"Mean probabilities on the test cases": table},
            figures=[_bars(table), _search(search)],
            objects={steering.name: steering for steering in chosen},
            provenance=digest(train.discourses, validation.discourses, test.discourses),
        )

    def _choose(
        self, lens: lb.Lens, quiz: Quiz, fitted: Sequence[Steering], bands: Sequence[Sequence[int]]
    ) -> tuple[list[Steering], xr.DataArray]:
        settings = {
            f"{layers[0]}–{layers[-1]} × {scale:g}": (layers, scale)
            for layers, scale in itertools.product(bands, self.scales)
        }
        tried = {(s.name, label): s.using(*settings[label]) for s in fitted for label in settings}
        answers = quiz.ask(lens, [(key, s.recipes(quiz.cases)) for key, s in tried.items()])
        search = xr.DataArray(
            [
                [answers.probability((s.name, label), s.index).mean() for label in settings]
                for s in fitted
            ],
            {"steering": [steering.name for steering in fitted], SETTING: list(settings)},
        )
        return [tried[best] for best in search.idxmax(SETTING).to_series().items()], search

    def _note(self, train: Quiz) -> str:
        note = f"Relation {self.from_relation} is steered to {self.from_relation + 1}."
        if len({discourse.relations for discourse in train.discourses}) == 1:
            note += " The relations' order is fixed, so its vectors may carry their meaning too."
        return note


def _metric(steering: Steering) -> str:
    return "_".join(word for word in steering.name.replace(",", "").split() if word != "the")


def _scores(answers: Answers, steering: Steering) -> xr.DataArray:
    name, index = steering.name, steering.index
    rows = {
        "original, before": answers.probability(),
        "original, steered": answers.probability(name),
        "expected, before": answers.probability(None, index),
        "expected, steered": answers.probability(name, index),
        "expected, random direction": answers.probability((name, "random"), index),
        "bystanders, steered": answers.bystanders(name, index),
        "expected is top": answers.is_top(name, index),
    }
    return xr.DataArray(
        list(rows.values()), {"measure": list(rows), "steering": name}, ("measure", "case")
    )


def _evidence(
    scores: xr.DataArray, search: xr.DataArray, chosen: Sequence[Steering], units: Sequence[str]
) -> list[lb.Evidence]:
    def expected_beats(steering: Steering, outcome: str, controls: dict[str, str]) -> lb.Evidence:
        row = scores.sel(steering=steering.name)
        as_published = steering.place == QUERY and steering.projected
        return lb.Evidence(
            statement=f"Steering the {steering.name}: {outcome}.",
            rung="writable",
            measure="probability of the expected answer",
            values=row.sel(measure="expected, steered"),
            controls={name: row.sel(measure=measure) for name, measure in controls.items()},
            units=units,
            min_margin=SMALLEST_MARGIN,
            published=PAPER[steering.index] if as_published else None,
        )

    controls = {
        "no edit": "expected, before",
        "random direction": "expected, random direction",
        "other attributes in line": "bystanders, steered",
    }
    evidence = [expected_beats(s, "the next cell's answer rises", controls) for s in chosen]
    overtaking = {"original answer": "original, steered", **controls}
    for _, group in itertools.groupby(chosen, lambda steering: steering.index):
        best = max(group, key=lambda steering: float(search.sel(steering=steering.name).max()))
        evidence.append(expected_beats(best, "it overtakes the original answer", overtaking))
    return evidence


def _bars(table: pd.DataFrame) -> lb.Figure:
    figure = go.Figure(layout={"height": 160 + 60 * len(table)})
    for name, colour in COLOURS.items():
        figure.add_bar(
            y=list(table.index),
            x=table[name].tolist(),
            orientation="h",
            name=name,
            marker_color=colour,
        )
    return lb.Figure.plot(
        "The original answer and the expected one",
        figure.update_xaxes(title="probability").update_yaxes(autorange="reversed"),
        "Means over the test cases. Steering works where dark blue outgrows the other bars.",
    )


def _search(search: xr.DataArray) -> lb.Figure:
    return lb.Figure.heatmap(
        "The search on validation cases",
        search,
        "The expected answer's mean probability. The best of each row is tested.",
        label="probability",
        marked=list(enumerate(search.values.argmax(1).tolist())),
    )
