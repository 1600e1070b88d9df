"""Move an attribute about the plane of cells, and watch the model recall it or not."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import plotly.graph_objects as go
import torch
import xarray as xr

import lens_binding as lb
from lens_cells.attributes import Attributes, band
from lens_cells.decoding import check_varied
from lens_cells.plane import Plane
from lens_cells.quiz import SMALLEST_MARGIN, Answers, Quiz
from lens_cells.stimuli.discourse import INDICES, Cell, digest
from lens_cells.studies.base import QuizStudy, check_depth


@dataclass(frozen=True, kw_only=True)
class Landscape(QuizStudy):
    """Map how the model's answer depends on where its attribute lies in the plane of cells."""

    n_fit: int = 60
    """How many discourses fit the plane."""
    samples: int = 2
    """How many test discourses to give each cell."""
    resolution: int = 3
    """Points from one cell to the next. The map runs a cell past the grid on every side."""
    depth: tuple[float, float] = (0.31, 0.63)
    """The band of layers to edit, as shares of the model's depth."""
    strength: float = 1.0
    """How much of the way to each point to move. The paper's −0.4 moves away from it."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n_fit": 6, "samples": 1, "resolution": 1}}

    def check(self) -> None:
        self.require(n_fit=2, samples=1, resolution=1)
        check_depth(*self.depth)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        pool, test = self.pools(self.n_fit, self.samples * self.entities * self.relations)
        train = pool[: self.n_fit]
        cells = sorted({fact.cell for discourse in train for fact in discourse.facts})
        quiz = self.quiz(lens, test, self.samples * len(cells))
        cells = sorted({*cells, *(case.cell for case in quiz.cases)})
        read = Attributes.read(lens, train, band(lens, *self.depth))
        check_varied(read)
        planes = [Plane.fit(lens, read, layer) for layer in read.activations]
        spans = lb.Each([case.discourse.at([case.cell]) for case in quiz.cases])
        at = lb.Each([lb.At(tokens) for tokens in lens.locate(quiz.prompts, spans)])

        ticks = {
            index: (np.arange((size + 1) * self.resolution + 1) / self.resolution).tolist()
            for index, size in zip(INDICES, np.max(cells, axis=0), strict=True)
        }
        moves = {
            p: [plane.move_to(p, at, self.strength) for plane in planes]
            for p in itertools.product(*ticks.values())
        }
        controls = {
            ("random", cell): self._control(lens, quiz, moves[cell], number)
            for number, cell in enumerate(cells)
        }
        answers = quiz.ask(lens, [*moves.items(), *controls.items()])
        landscape = xr.DataArray(
            [[answers.probability((e, r)) for r in ticks["relation"]] for e in ticks["entity"]],
            ticks,
            (*INDICES, "case"),
        ).assign_coords(
            cell=("case", [f"e{e} r{r}" for e, r in (case.cell for case in quiz.cases)]),
            unedited=("case", answers.probability()),
        )
        note = f"{len(moves)} points, at layers {min(read.activations)} to {max(read.activations)}."
        verdicts = self.verdicts(answers, [_own_cell_is_best(answers, cells)], note)
        able, own_cell = verdicts["claims"]
        change = (landscape - landscape.unedited).groupby("cell").mean().transpose("cell", ...)
        return lb.Result(
            title="The logit landscape",
            **verdicts,
            metrics={"clean_accuracy": able.value, "own_cell_advantage": own_cell.value},
            arrays={"landscape": landscape.transpose("case", ...)},
            figures=[_map(change), *(_slices(change, index) for index in INDICES)],
            objects={"planes": planes},
            provenance=digest(train, quiz.discourses),
        )

    def _control(
        self, lens: lb.Lens, quiz: Quiz, move: list[lb.Recipe], number: int
    ) -> list[lb.Recipe]:
        direction = lb.rotate_randomly(torch.ones(lens.shape.d_model), self.seed + number)
        pushes = [lb.Recipe(recipe.site, recipe.at, lb.Add(direction)) for recipe in move]
        return lens.match_norms(quiz.prompts, move, [pushes])[0]


def _own_cell_is_best(answers: Answers, cells: Sequence[Cell]) -> lb.Evidence:
    own = np.array([[cell == case.cell for cell in cells] for case in answers.quiz.cases])

    def advantage(labels: Iterable[Hashable]) -> np.ndarray:
        probability = np.stack([answers.probability(label) for label in labels], axis=1)
        return probability[own] - probability.mean(1, where=~own)

    return lb.Evidence(
        statement="An attribute is recalled better from its own cell than from the others.",
        rung="writable",
        measure="probability at its own cell, less the mean at the others",
        values=advantage(cells),
        controls={
            "norm-matched random moves": advantage(("random", cell) for cell in cells),
            "no difference": np.zeros(len(own)),
        },
        units=answers.quiz.units,
        min_margin=SMALLEST_MARGIN,
    )


def _map(change: xr.DataArray) -> lb.Figure:
    """Each cell is centred on its own mean, so that the easiest does not win everywhere."""
    relative = change - change.mean(INDICES)
    heat = go.Heatmap(
        z=relative.max("cell").values.tolist(),
        text=relative.idxmax("cell").values.tolist(),
        texttemplate="%{text}",
        textfont_size=9,
        colorscale="Blues",
        colorbar={"title": {"text": "probability", "side": "right"}, "thickness": 12},
        x=change.relation.values.tolist(),
        y=change.entity.values.tolist(),
    )
    figure = go.Figure(heat, {"height": 520})
    figure.update_xaxes(title="relation coordinate").update_yaxes(title="entity coordinate")
    return lb.Figure.plot(
        "Which cell each point favours",
        figure,
        "Each cell's attribute is moved to each point, and asked for. A point shows the cell whose "
        "answer it raises most above that cell's mean over the map, and by how much.",
    )


def _slices(change: xr.DataArray, index: str) -> lb.Figure:
    along = INDICES.index(index)
    cells = np.array([[int(part[1:]) for part in name.split()] for name in change.cell.values])
    through = change.sel({INDICES[1 - along]: xr.DataArray(cells[:, 1 - along], dims="cell")})
    labelled = through.assign_coords(own=("cell", [f"{index} {n}" for n in cells[:, along]]))
    return lb.Figure.lines(
        f"Slices along the {index} direction",
        labelled.groupby("own").mean().transpose("own", index),
        "The change in an answer's probability as its attribute moves along a line through its own "
        "cell. If the model reads this coordinate, each curve peaks at its own index.",
        label="change in probability",
    )
