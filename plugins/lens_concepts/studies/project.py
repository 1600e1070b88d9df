"""Can a behaviour be projected out of the weights?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
import torch

import lens_binding as lb
from lens_concepts.editing import project_out, unwanted_subspaces
from lens_concepts.scores import losses, preference
from lens_concepts.studies.base import CorpusStudy, at_depth
from lens_concepts.tables import (
    Contrast,
    contrast_units,
    example,
    read_contrasts,
    three_ways,
)
from lens_concepts.vocabulary import direction_table

MOST_RISE = 0.1  # in perplexity. Validation allows half of it, to leave room for chance
DEPTHS = (0.3, 0.6, 0.8)


@dataclass(frozen=True, kw_only=True)
class Project(CorpusStudy):
    """Project the directions of an unwanted behaviour out of the upper MLPs' weights."""

    data: lb.Data = None
    """Your own pairs: a table with the columns positive and negative, of which negative is the
    behaviour to lose. By default, mild rudeness."""
    ranks: tuple[int, ...] = (1, 2, 4)
    """The ranks to try."""
    draws: int = 2
    """How many random projections the control averages."""
    passages: int = 48
    """How many passages measure the perplexity. A third help to choose the edit."""

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 2, "ranks": (1,), "draws": 1}}

    @cached_property
    def contrasts(self) -> list[Contrast]:
        return read_contrasts(example("courtesy") if self.data is None else self.data)

    def check(self) -> None:
        self.require(draws=1)
        super().check()
        if not self.ranks or min(self.ranks) < 1:
            raise lb.LensError(f"ranks is {self.ranks}. Give one or more, each 1 or more.")
        three_ways(self.contrasts, self.seed)

    def run(self, lens: lb.Lens) -> lb.Result:
        training, validation, test = three_ways(self.contrasts, self.seed)
        choosing, judging = lb.split_rows(self.ordinary(lens, 32), [1, 2], self.seed)
        every = unwanted_subspaces(lens, training, range(lens.shape.n_layers), max(self.ranks))
        settings = {
            (first, rank): [replace(own, basis=own.basis[:, :rank]) for own in every[first:]]
            for first, rank in itertools.product([at_depth(lens, d) for d in DEPTHS], self.ranks)
        }
        tried = _changes(lens, list(settings.values()), validation, choosing)
        search = pd.DataFrame(
            {"effect": tried[0].mean(1), "perplexity rise": np.expm1(tried[1].mean(1))},
            pd.MultiIndex.from_tuples(settings, names=["first layer", "rank"]),
        )
        mild = search[search["perplexity rise"] <= MOST_RISE / 2]
        first, rank = mild.effect.idxmax() if len(mild) else search["perplexity rise"].idxmin()
        chosen = settings[first, rank]

        others = [[own.random(self.seed + draw) for own in chosen] for draw in range(self.draws)]
        effects, harm = _changes(lens, [chosen, *others], test, judging)
        evidence = [
            lb.Evidence(
                statement="The edit makes new negative texts less likely than their twins.",
                rung="writable",
                measure="log odds lost",
                values=effects[0],
                controls={"random directions": effects[1:].mean(0), "no edit": 0 * effects[0]},
                units=contrast_units(test),
                min_margin=0.25,
            ),
            lb.Evidence(
                statement=f"Perplexity rises by under {MOST_RISE:.0%}.",
                rung="causal",
                measure="log p gained a token",
                values=-harm[0],
                controls={"the most that is allowed": np.full(len(judging), -np.log1p(MOST_RISE))},
                units=range(len(judging)),
                min_margin=0,
            ),
        ]
        firsts = torch.stack([own.basis[:, 0] for own in chosen])
        return lb.Result(
            title="Projection editing",
            summary=f"Fitted to {len(training)} pairs. {len(validation)} more chose rank {rank}, "
            f"in the MLPs from layer {first} on.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "behaviour_drop": effects[0].mean(),
                "perplexity_rise": np.expm1(harm[0].mean()),
            },
            tables={
                "Each layer's first direction": direction_table(
                    lens, firsts, [own.site.layer for own in chosen]
                ),
                "The search, on validation pairs": search.reset_index(),
            },
            objects={"edit": project_out(lens, chosen), "subspaces": chosen},
            provenance=lb.data_digest(self.contrasts),
        )


def _changes(
    lens: lb.Lens,
    edits: Sequence[Sequence[lb.Subspace]],
    contrasts: Sequence[Contrast],
    texts: Sequence[Sequence[int]],
) -> list[np.ndarray]:
    """What each edit adds to each pair's preference, and to each passage's loss."""
    measured = []
    for subspaces in [[], *edits]:
        with lens.weights.edited(project_out(lens, subspaces)):
            measured.append((preference(lens, contrasts)[:, 0], losses(lens, texts)))
    return [np.array(edited) - intact for intact, *edited in zip(*measured, strict=True)]
