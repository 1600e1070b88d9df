"""Interventions."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_othello import editing, pictures
from lens_othello.cases import Cases, check_long_enough
from lens_othello.editing import BoardEditor
from lens_othello.studies.base import BoardStudy, digest

MOST_SQUARES = 4
EMPHASES = np.arange(1, 11) / 10  # the paper's ten weights for each square, over the largest
FIXED, UNEDITED = "edited", "no edit"
CONTROLS = (UNEDITED, "random directions", "another case's edit")
BEST = "best for each case (uses the answer)"


@dataclass(frozen=True, kw_only=True)
class Edit(BoardStudy):
    """Write a changed board into the model, and see whether its moves follow."""

    n_test: int = 1000
    """How many games the cases come from."""
    cases: int = 250
    """How many test cases there are for each number of squares, from one to four."""
    n_validation: int = 100
    """As many validation cases, for each number of squares, choose the scale and first layer."""
    scales: tuple[float, ...] = (0.03, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
    """A step's length, as a share of the layer's typical distance from its mean."""
    emphases: int = 4
    """How many weightings of the squares the best-for-each-case figure tries, at every scale."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"full": {"cases": 1000, "n_train": 3000}}

    def check(self) -> None:
        self.require(cases=1, emphases=1)
        if not self.scales or not all(0 < scale < np.inf for scale in self.scales):
            raise lb.LensError(f"scales is {self.scales}. Give one or more positive numbers.")
        super().check()
        check_long_enough(self.test_games)

    def run(self, lens: lb.Lens) -> lb.Result:
        editors, games = self._editors(lens), self.test_games
        parts, settings, drawn = [], {}, {}
        for n in range(1, MOST_SQUARES + 1):
            validation = Cases.draw(self.validation_games(), self.n_validation, n, [self.seed, n])
            test = drawn[n] = Cases.draw(games, self.cases, n, [self.seed, n])
            errors = {}
            for name, editor in editors.items():
                settings[name, n] = self._choose(lens, editor, validation)
                errors[name] = self._test(lens, editor, test, *settings[name, n])
            labels = {
                "squares": ("case", [n] * len(test)),
                "game": ("case", test.games.transcripts()),
            }
            parts.append(xr.Dataset(errors).to_dataarray("editor").assign_coords(labels))
        errors_by_case = xr.concat(parts, "case")
        means = errors_by_case.groupby("squares").mean()
        overall = errors_by_case.mean("case")

        shown = {"Unedited": lens.logits(drawn[2].prompts)}
        for name in ("linear", "TPR"):
            recipes = editors[name].recipes(editors[name].steps(drawn[2]), *settings[name, 2])
            shown[f"After the {name} edit"] = lens.logits(drawn[2].prompts, under=recipes)
        return lb.Result(
            title="Othello: editing the board",
            summary=f"{self.describe()} In each of {errors_by_case.sizes['case']:,} cases, "
            "one to four discs are flipped or removed. An error is a move that the model offers "
            "and the changed board forbids, or the reverse.",
            claims=lb.judge([_evidence(errors_by_case, name) for name in editors], self.seed),
            metrics={
                "unedited_error": overall.sel(editor="linear", run=UNEDITED),
                "linear_error": overall.sel(editor="linear", run=FIXED),
                "tpr_error": overall.sel(editor="TPR", run=FIXED),
                "solved_error": overall.sel(editor="solved linear", run=FIXED),
            },
            arrays={"errors": errors_by_case},
            tables={"Errors a case": _table(errors_by_case, settings)},
            figures=[pictures.draw_edit(drawn[2], shown), _figure(means)],
            objects=editors,
            provenance=digest(games),
        )

    def _editors(self, lens: lb.Lens) -> dict[str, BoardEditor]:
        train = self.training_states(lens, range(lens.shape.n_layers))
        layers, rank = train.activations.items(), self.rank_for(lens)
        spreads = {layer: x.var(0).sum().sqrt().item() for layer, x in layers}
        linear = {layer: self.fitter(lens).linear(x, train.boards) for layer, x in layers}
        tpr = {layer: self.fitter(lens).tpr(x, train.boards, rank) for layer, x in layers}
        tables = {
            "linear": {layer: editing.towards_target(probe) for layer, probe in linear.items()},
            "TPR": {layer: editing.rebinding(probe) for layer, probe in tpr.items()},
            "encoding": {layer: editing.encoding(x, train.boards) for layer, x in layers},
            "solved linear": {layer: editing.solving(probe) for layer, probe in linear.items()},
        }
        return {name: BoardEditor(by_layer, spreads) for name, by_layer in tables.items()}

    def _choose(self, lens: lb.Lens, editor: BoardEditor, cases: Cases) -> tuple[float, int]:
        """The scale and first layer with the fewest errors."""
        steps, settings = editor.steps(cases), list(product(self.scales, editor.tables))
        errors = cases.errors(lens, [editor.recipes(steps, *setting) for setting in settings])
        return settings[errors.mean(0).argmin()]

    def _test(
        self, lens: lb.Lens, editor: BoardEditor, cases: Cases, scale: float, first_layer: int
    ) -> xr.DataArray:
        steps, n = editor.steps(cases), cases.squares.shape[1]
        rivals = [steps, 0 * steps, lb.rotate_randomly(steps, self.seed), steps.roll(1, dims=1)]
        drawn = np.random.default_rng(self.seed).choice(EMPHASES, (self.emphases - 1, n))
        emphases = np.unique([np.ones(n), *(drawn / drawn.max(1, keepdims=True))], axis=0)
        tried = product((editor.steps(cases, emphasis) for emphasis in emphases), self.scales)
        variants = [*((rival, scale) for rival in rivals), *tried]
        errors = cases.errors(lens, [editor.recipes(*variant, first_layer) for variant in variants])
        fixed, best = errors[:, : len(rivals)], errors[:, len(rivals) :].min(1)
        runs = {"run": [FIXED, *CONTROLS, BEST]}
        return xr.DataArray(np.column_stack([fixed, best]), runs, ("case", "run"))


def _evidence(errors: xr.DataArray, editor: str) -> lb.Evidence:
    errors = errors.sel(editor=editor)
    unedited = errors.sel(run=UNEDITED, drop=True)
    removed = unedited - errors
    return lb.Evidence(
        statement=f"The {editor} edit makes the model play on the changed board.",
        rung="writable",
        measure="share of the unedited model's errors removed",
        values=removed.sel(run=FIXED),
        controls={name: removed.sel(run=name) for name in CONTROLS},
        denominator=unedited,
        units=errors.game,
        min_margin=0.1,
    )


def _table(errors: xr.DataArray, settings: Mapping[tuple[str, int], Any]) -> pd.DataFrame:
    rows = []
    for (editor, n), (scale, first_layer) in sorted(settings.items()):
        chosen = errors.sel(editor=editor, case=errors.squares == n)
        setting = {"edit": editor, "squares": n, "scale": scale, "first layer": first_layer}
        exact = {"cases with no error": (chosen.sel(run=FIXED) == 0).mean().item()}
        rows.append(setting | chosen.mean("case").to_series().to_dict() | exact)
    return pd.DataFrame(rows)


def _figure(means: xr.DataArray) -> lb.Figure:
    lines = {str(name): means.sel(editor=name, run=FIXED) for name in means.editor.values}
    controls = {name: means.sel(run=name).min("editor") for name in CONTROLS}
    series = xr.Dataset({n: line.reset_coords(drop=True) for n, line in (lines | controls).items()})
    return lb.Figure.lines(
        "Errors by the number of squares",
        series.to_dataarray("edit"),
        "The scale and first layer are fixed on validation cases. Each control is shown at its "
        "best among the three edits.",
        label="errors a case",
        dashed=CONTROLS,
    )
