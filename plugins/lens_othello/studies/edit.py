"""Interventions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import product, starmap
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor

import lens_binding as lb
from lens_othello import editing, pictures
from lens_othello.cases import Cases, check_long_enough
from lens_othello.editing import BoardEditor
from lens_othello.studies.base import TINY, BoardStudy, digest

MOST_SQUARES = 4
EMPHASES = np.arange(1, 11) / 10  # the paper's ten weights for each square, over the largest
FIXED, UNEDITED = "edited", "no edit"
CONTROLS = (UNEDITED, "random directions", "another case's edit")
BEST = "best for each case, as in the paper (uses the answer)"
FLOOR = "no edit, on the true board"


class Setting(NamedTuple):
    scale: float | int
    first_layer: int


@dataclass(frozen=True, kw_only=True)
class Edit(BoardStudy):
    """Write a changed board into the model, and see whether its moves follow."""

    n_test: int = 1000
    """How many games the cases come from."""
    cases: int = 250
    """How many test cases there are for each number of squares, from one to four."""
    n_validation: int = 60
    """As many validation cases, for each number of squares, choose the scale and first layer."""
    scales: tuple[float, ...] = (0.03, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
    """A step's length, as a share of the layer's typical distance from its mean."""
    emphases: int = 4
    """How many weightings of the squares the best-for-each-case figure tries, at every scale."""
    n_train: int = 1000
    steps: int = 150
    penalty: float = 0.01
    """Keeps the probes from directions that read well but are too faint for the model to use."""

    presets: ClassVar[lb.Presets] = {
        "full": {"cases": 1000},
        "tiny": TINY | {"cases": 4, "scales": (0.2,), "emphases": 1},
    }

    def check(self) -> None:
        self.require(cases=1, emphases=1, penalty=1e-9)
        if not self.scales or not all(0 < scale < np.inf for scale in self.scales):
            raise lb.LensError(f"scales is {self.scales}. Give one or more positive numbers.")
        super().check()
        check_long_enough(self.test_games)

    def run(self, lens: lb.Lens) -> lb.Result:
        editors, games = self._editors(lens), self.test_games
        parts, settings, drawn = [], {}, {}
        validation_errors = dict.fromkeys(editors, 0.0)
        for n in range(1, MOST_SQUARES + 1):
            validation = Cases.draw(self.validation_games(), self.n_validation, n, [self.seed, n])
            test = drawn[n] = Cases.draw(games, self.cases, n, [self.seed, n])
            floor, errors = replace(test, after=test.before).errors(lens, [[]]), {}
            for name, editor in editors.items():
                settings[name, n], least = self._choose(lens, editor, validation)
                validation_errors[name] += least
                errors[name] = self._test(lens, editor, test, settings[name, n], floor)
            labels = {
                "squares": ("case", [n] * len(test)),
                "game": ("case", test.games.transcripts()),
            }
            parts.append(xr.Dataset(errors).to_dataarray("editor").assign_coords(labels))
        by_case, best = xr.concat(parts, "case"), min(editors, key=validation_errors.__getitem__)
        overall = by_case.mean("case")
        evidence = [*(_evidence(by_case, name) for name in editors), _halving(by_case, best)]

        shown = {"Unedited": lens.logits(drawn[2].prompts)}
        for name in ("linear", "TPR"):
            recipes = editors[name].recipes(editors[name].steps(drawn[2]), *settings[name, 2])
            shown[f"After the {name} edit"] = lens.logits(drawn[2].prompts, under=recipes)
        return lb.Result(
            title="Othello: editing the board",
            summary=f"{self.describe()} In each of {by_case.sizes['case']:,} cases, one to four "
            "discs are flipped or removed. An error is a move that the model offers and the "
            "changed board forbids, or the reverse. The best-for-each-case figure tries up to "
            f"{self.emphases * len(self.scales)} settings, where the paper tries up to 10ⁿ.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "unedited_error": overall.sel(editor=best, run=UNEDITED),
                **{
                    f"{name.lower()}_error": overall.sel(editor=name, run=FIXED) for name in editors
                },
                "true_board_error": overall.sel(editor=best, run=FLOOR),
            },
            arrays={"errors": by_case},
            tables={"Errors a case": _table(by_case, settings)},
            figures=[
                pictures.draw_edit(drawn[2], shown),
                _figure(by_case.groupby("squares").mean()),
            ],
            objects=editors,
            provenance=digest(games),
        )

    def _editors(self, lens: lb.Lens) -> dict[str, BoardEditor]:
        train = self.training_states(lens, range(lens.shape.n_layers))
        fitter, boards = replace(self.fitter(lens), penalty=self.penalty), train.boards
        methods: dict[str, Callable[[Tensor], Tensor]] = {
            "linear": lambda x: editing.towards_target(fitter.linear(x, boards)),
            "TPR": lambda x: editing.rebinding(fitter.tpr(x, boards, self.rank_for(lens))),
            "encoding": lambda x: editing.encoding(x, boards),
        }
        return {name: BoardEditor.of(train, method) for name, method in methods.items()}

    def _choose(self, lens: lb.Lens, editor: BoardEditor, cases: Cases) -> tuple[Setting, float]:
        """The setting with the fewest errors, and their mean."""
        steps, settings = (
            editor.steps(cases),
            list(starmap(Setting, product(self.scales, editor.tables))),
        )
        errors = cases.errors(lens, [editor.recipes(steps, *s) for s in settings]).mean(0)
        return settings[errors.argmin()], float(errors.min())

    def _test(
        self, lens: lb.Lens, editor: BoardEditor, cases: Cases, setting: Setting, floor: np.ndarray
    ) -> xr.DataArray:
        steps, n = editor.steps(cases), cases.squares.shape[1]
        rivals = [steps, 0 * steps, lb.rotate_randomly(steps, self.seed), steps.roll(1, dims=1)]
        drawn = np.random.default_rng(self.seed).choice(EMPHASES, (self.emphases - 1, n))
        emphases = np.unique([np.ones(n), *(drawn / drawn.max(1, keepdims=True))], axis=0)
        tried = product((editor.steps(cases, emphasis) for emphasis in emphases), self.scales)
        variants = [*((rival, setting.scale) for rival in rivals), *tried]
        errors = cases.errors(lens, [editor.recipes(*v, setting.first_layer) for v in variants])
        fixed, best = errors[:, : len(rivals)], errors[:, len(rivals) :].min(1)
        runs = {"run": [FIXED, *CONTROLS, BEST, FLOOR]}
        return xr.DataArray(np.column_stack([fixed, best, floor]), runs, ("case", "run"))


def _evidence(errors: xr.DataArray, editor: str) -> lb.Evidence:
    errors = errors.sel(editor=editor)
    unedited = errors.sel(run=UNEDITED, drop=True)
    removed = unedited - errors
    return lb.Evidence(
        statement=f"The {editor} edit moves the model's play towards the changed board.",
        rung="writable",
        measure="share of the unedited model's errors removed",
        values=removed.sel(run=FIXED),
        controls={name: removed.sel(run=name) for name in CONTROLS},
        denominator=unedited,
        units=errors.game,
        min_margin=0.1,
    )


def _halving(errors: xr.DataArray, editor: str) -> lb.Evidence:
    evidence = _evidence(errors, editor)
    statement = f"The {editor} edit, which did best on validation, at least halves the errors."
    return replace(
        evidence, statement=statement, controls={"half": evidence.denominator / 2}, min_margin=0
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
    controls = {name: means.sel(run=name).min("editor") for name in (*CONTROLS, FLOOR)}
    series = xr.Dataset({n: line.reset_coords(drop=True) for n, line in (lines | controls).items()})
    return lb.Figure.lines(
        "Errors by the number of squares",
        series.to_dataarray("edit"),
        "The scale and first layer are fixed on validation cases. Each control is shown at its "
        "best among the three edits. The true board shows the errors that the model makes anyway.",
        label="errors a case",
        dashed=list(controls),
    )
