"""Which heads carry a cell's attribute to the last token?"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_cells.quiz import SMALLEST_MARGIN, Quiz
from lens_cells.stimuli.discourse import digest
from lens_cells.studies.base import ABLE_MODEL, QuizStudy

TOP = "top heads"
DRAWN = 8
SMALLEST_GAP = 0.1  # in logits: keeps scores finite where the counterfactual changes nothing

Sets = list[tuple[tuple[str, int], list[lb.Head]]]
"""Sets of heads, each labelled with its kind and size."""


@dataclass(frozen=True, kw_only=True)
class Heads(QuizStudy):
    """Rank heads by patching them at the last token, and knock them out against random heads."""

    index: Literal["relation", "entity"] = "relation"
    """Along which the counterfactual moves the answer."""
    n_fit: int = 16
    """How many cases rank the heads."""
    n_test: int = 54
    top: int = 32
    """How many heads the claims are about: at most a quarter of the model's."""
    draws: int = 3
    """How many random sets each control averages."""

    default_model: ClassVar[str] = ABLE_MODEL
    presets: ClassVar[lb.Presets] = {"tiny": {"n_fit": 2, "n_test": 2, "top": 2, "draws": 1}}

    def check(self) -> None:
        self.require(n_fit=1, n_test=1, top=1, draws=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        if lens.shape.n_layers * lens.shape.n_heads < 2:
            raise lb.LensError(
                "This model has one head, which leaves no control. Use a larger one."
            )
        pools, sizes = self.pools(self.n_fit, self.n_test), (self.n_fit, self.n_test)
        discovery, test = (
            self.quiz(lens, pool, size, rivals=[self.index])
            for pool, size in zip(pools, sizes, strict=True)
        )
        effect = self._rank(lens, discovery)
        ranked = sorted(np.ndindex(effect.shape), key=lambda head: -effect.values[head])
        count = max(1, min(self.top, len(ranked) // 4))
        top, sets = ranked[:count], self._sets(ranked, count)

        used = {head for _, heads in sets for head in heads}
        typical = lb.read_heads(lens, discovery.prompts, used, lb.Last())
        donors = lb.read_heads(lens, self._counterfactuals(test), used, lb.Last())
        patches = [(("in", *key), lb.patch_heads(h, donors, lb.Last())) for key, h in sets]
        ablations = [
            (("out", *key), lb.mean_ablate_heads(h, typical, lb.Last())) for key, h in sets
        ]
        answers = test.ask(lens, patches + ablations)
        patched = _by_size(sets, "in", partial(answers.probability, rival=self.index))
        knocked_out = _by_size(sets, "out", answers.probability)
        accuracy = _by_size(sets, "out", answers.is_top)

        evidence = [
            _against_random(
                f"Patching the top {count} heads brings the counterfactual's answer.",
                "probability gained",
                patched,
                test,
            ),
            _against_random(
                f"Knocking those {count} out weakens the answer.",
                "probability lost",
                -knocked_out,
                test,
            ),
        ]
        names, scores = list(map(lb.head_name, top)), [float(effect.values[head]) for head in top]
        left = accuracy.sel(heads=count).mean("case")
        return lb.Result(
            title="The heads that read a cell",
            **self.verdicts(answers, evidence, f"Top heads: {', '.join(names[:DRAWN])}."),
            metrics={
                "clean_accuracy": answers.is_top().mean(),
                "knocked_out_accuracy": left.sel(kind=TOP),
                "random_knocked_out_accuracy": left.drop_sel(kind=TOP).min(),
            },
            arrays={
                "effect": effect,
                "patched": patched,
                "knocked_out": knocked_out,
                "accuracy": accuracy,
            },
            tables={"Top heads": pd.DataFrame({"head": names, "score": scores})},
            figures=[
                _head_map(effect, top),
                _curves("Knocking heads out", accuracy, "accuracy"),
                _curves("Patching heads in", patched, "probability of the counterfactual's answer"),
                lb.draw_attention(lens, test.prompts[0], top[:DRAWN]),
            ],
            objects={"top_heads": top},
            provenance=digest(discovery.discourses, test.discourses),
        )

    def _sets(self, ranked: list[lb.Head], count: int) -> Sets:
        """The best 1, 2, 4, … heads, and random sets like them from outside the best `count`."""
        sets: Sets = []
        for size in sorted({count, *(2**n for n in range(count.bit_length()))}):
            others = lb.random_heads(ranked[:size], sorted(ranked[count:]), self.draws, self.seed)
            for kind, drawn in {TOP: [ranked[:size]], **others}.items():
                sets += [((kind, size), heads) for heads in drawn]
        return sets

    def _counterfactuals(self, quiz: Quiz) -> list[str]:
        return [case.counterfactual(self.index).prompt for case in quiz.cases]

    def _rank(self, lens: lb.Lens, quiz: Quiz) -> xr.DataArray:
        """(patched − clean) / (counterfactual − clean), in the two answers' logit difference."""
        prompts = [case.prompt for case in quiz.cases]
        pairs = lb.Pairs(
            self._counterfactuals(quiz),
            prompts,
            quiz.tokens(self.index),
            quiz.tokens(),
            align="end",
        )
        sweep = lens.sweep(pairs, at=lb.Last())
        gap = float((lens.score(pairs.clean, pairs.answer, pairs.foil) - sweep.baseline).mean())
        return (sweep - sweep.baseline).mean("example") / max(gap, SMALLEST_GAP)


def _by_size(sets: Sets, edit: str, measure: Callable[[Hashable], np.ndarray]) -> xr.DataArray:
    """(kind, heads, case), where no heads is the unedited run."""
    kinds = list(dict.fromkeys(kind for (kind, _), _ in sets))
    sizes = sorted({size for (_, size), _ in sets})
    table = [[measure(None), *(measure((edit, kind, size)) for size in sizes)] for kind in kinds]
    return xr.DataArray(table, {"kind": kinds, "heads": [0, *sizes]}, ("kind", "heads", "case"))


def _against_random(statement: str, measure: str, scores: xr.DataArray, quiz: Quiz) -> lb.Evidence:
    change = scores.isel(heads=-1) - scores.isel(heads=0)
    by_kind = dict(zip(change.kind.values.tolist(), change, strict=True))
    return lb.Evidence(
        statement=statement,
        rung="causal",
        measure=measure,
        values=by_kind.pop(TOP),
        controls=by_kind,
        units=quiz.units,
        min_margin=SMALLEST_MARGIN,
    )


def _head_map(effect: xr.DataArray, top: list[lb.Head]) -> lb.Figure:
    caption = (
        "The share of the counterfactual's change in logit difference that one head, patched at "
        "the last token, brings about. The top heads are ringed."
    )
    return lb.Figure.heatmap("Head map", effect, caption, label="score", marked=top)


def _curves(title: str, scores: xr.DataArray, label: str) -> lb.Figure:
    caption = "At the last token of the test cases, best head first."
    controls = scores.kind.values[1:].tolist()
    return lb.Figure.lines(title, scores.mean("case"), caption, label=label, dashed=controls)
