"""Which heads carry a cell's attribute to the last token?"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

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

Sets = Mapping[tuple[str, int], Sequence[Sequence[lb.Head]]]
"""For each kind and size, the sets of heads to average."""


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
    presets: ClassVar[dict[str, dict[str, Any]]] = {"full": {}}

    def check(self) -> None:
        self.require(n_fit=1, n_test=1, top=1, draws=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        if lens.shape.n_layers * lens.shape.n_heads < 2:
            raise lb.LensError(
                "This model has one head, which leaves no control. Use a larger one."
            )
        splits = self.splits(self.n_fit, self.n_test)
        discovery, test = (
            Quiz.of(lens, part, self.query, rivals=[self.index], seed=self.seed) for part in splits
        )
        effect = self._rank(lens, discovery)
        ranked = sorted(np.ndindex(effect.shape), key=lambda head: -effect.values[head])
        count = max(1, min(self.top, len(ranked) // 4))
        top, rest = ranked[:count], sorted(ranked[count:])
        sizes = sorted({count, *(2**n for n in range(count.bit_length()))})
        sets = {
            (kind, size): drawn
            for size in sizes
            for kind, drawn in {
                TOP: [top[:size]],
                **lb.random_heads(top[:size], rest, self.draws, self.seed),
            }.items()
        }
        every = [heads for drawn in sets.values() for heads in drawn]
        used = set(itertools.chain(*every))
        typical = lb.read_heads(lens, discovery.prompts, used, lb.Last())
        donors = lb.read_heads(lens, self._counterfactuals(test), used, lb.Last())
        answers = test.ask(
            lens,
            [lb.patch_heads(heads, donors, lb.Last()) for heads in every]
            + [lb.mean_ablate_heads(heads, typical, lb.Last()) for heads in every],
        )
        rival, answer = answers.probability(self.index), answers.probability()
        patched = _by_size(sets, rival[:, : 1 + len(every)])
        ablated = [0, *range(1 + len(every), 1 + 2 * len(every))]
        knocked_out, accuracy = (_by_size(sets, v[:, ablated]) for v in (answer, answers.is_top()))

        def against_random(statement: str, measure: str, scores: xr.DataArray) -> lb.Evidence:
            change = scores.sel(heads=count) - scores.sel(heads=0)
            by_kind = dict(zip(change.kind.values.tolist(), change, strict=True))
            return lb.Evidence(
                statement=statement,
                rung="causal",
                measure=measure,
                values=by_kind.pop(TOP),
                controls=by_kind,
                units=test.units,
                min_margin=SMALLEST_MARGIN,
            )

        evidence = [
            against_random(
                f"Patching the top {count} heads brings the counterfactual's answer.",
                "probability gained",
                patched,
            ),
            against_random(
                f"Knocking those {count} out weakens the answer.", "probability lost", -knocked_out
            ),
        ]
        claims, competence = answers.judge(evidence, self.seed)
        curves = {
            "Knocking heads out": (accuracy, "accuracy"),
            "Patching heads in": (patched, "probability of the counterfactual's answer"),
        }
        names = [lb.head_name(head) for head in top]
        return lb.Result(
            title="The heads that read a cell",
            summary=f"{competence}\nTop heads (layer.head): {', '.join(names[:DRAWN])}",
            claims=claims,
            metrics={
                "clean_accuracy": claims[0].value,
                "knocked_out_accuracy": accuracy.sel(kind=TOP, heads=count).mean(),
                "random_knocked_out_accuracy": accuracy.drop_sel(kind=TOP)
                .sel(heads=count)
                .mean("case")
                .min(),
            },
            arrays={
                "effect": effect,
                "patched": patched,
                "knocked_out": knocked_out,
                "accuracy": accuracy,
            },
            tables={
                "Top heads": pd.DataFrame(
                    {"head": names, "score": [float(effect.values[head]) for head in top]}
                )
            },
            figures=[
                lb.Figure.heatmap(
                    "Head map",
                    effect,
                    "The share of the counterfactual's change in logit difference that one head, "
                    "patched at the last token, brings about. The top heads are ringed.",
                    label="score",
                    marked=top,
                ),
                *(
                    lb.Figure.lines(
                        title,
                        scores.mean("case"),
                        "At the last token of the test cases, best head first.",
                        label=label,
                        dashed=scores.kind.values[1:].tolist(),
                    )
                    for title, (scores, label) in curves.items()
                ),
                lb.draw_attention(lens, test.prompts[0], top[:DRAWN]),
            ],
            objects={"top_heads": top},
            provenance=digest(*splits),
        )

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


def _by_size(sets: Sets, values: np.ndarray) -> xr.DataArray:
    """From (case, unedited and then each set) to (kind, heads, case). No heads is unedited."""
    columns = iter(values.T[1:])
    means = {key: np.mean([next(columns) for _ in drawn], axis=0) for key, drawn in sets.items()}
    kinds, sizes = (list(dict.fromkeys(labels)) for labels in zip(*sets, strict=True))
    table = [[values[:, 0], *(means[kind, size] for size in sizes)] for kind in kinds]
    return xr.DataArray(
        np.array(table), {"kind": kinds, "heads": [0, *sizes]}, ("kind", "heads", "case")
    )
