"""Can one fact be rewritten, and its neighbours left alone?"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd

import lens_binding as lb
from lens_concepts.editing import with_random_signs
from lens_concepts.facts import causal_trace, key_moment, rome
from lens_concepts.studies.base import CorpusStudy
from lens_concepts.tables import Fact, example, read_facts

EDITED, RANDOM, INTACT = "edited", "a random value", "no edit"
MOST_LOST = 0.1
PAPER = "GPT-2 XL", "Meng et al., on CounterFact"


@dataclass(frozen=True, kw_only=True)
class Rome(CorpusStudy):
    """Find the MLP that recalls facts by causal tracing, and rewrite them there one at a time."""

    data: lb.Data = None
    """Your own facts: a table with the columns prompt, subject, answer, new, and maybe paraphrases
    and neighbours, whose prompts are separated by |."""
    layer: int | None = None
    """By default, causal tracing on a quarter of the facts chooses it, and the rest are edited."""
    steps: int = 20
    """Of the search for each new value."""
    passages: int = 256
    """How many passages give the keys' second moment."""

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 8, "steps": 1}}

    @cached_property
    def facts(self) -> list[Fact]:
        return read_facts(example("facts") if self.data is None else self.data)

    def check(self) -> None:
        self.require(steps=1)
        super().check()
        lb.split_rows(self.facts, [1, 3] if self.layer is None else [1], self.seed)

    def run(self, lens: lb.Lens) -> lb.Result:
        traced, edited = (
            lb.split_rows(self.facts, [1, 3], self.seed) if self.layer is None else [self.facts] * 2
        )
        trace = causal_trace(lens, traced, seed=self.seed).mean("fact")
        # What the last MLP writes at the subject, no head can carry to the answer.
        layer = int(trace[: max(1, len(trace) - 1)].idxmax()) if self.layer is None else self.layer
        edits = rome(
            lens, edited, layer, key_moment(lens, self.ordinary(lens, 32), layer), self.steps
        )
        rows = {}
        for index, (fact, edit) in enumerate(zip(edited, edits, strict=True)):
            for name, own in {
                EDITED: edit,
                RANDOM: with_random_signs(edit, self.seed),
                INTACT: 0 * edit,
            }.items():
                with lens.weights.edited(own):
                    rows[name, index] = _scores(lens, fact)
        scores = pd.DataFrame(rows).T

        def claim(statement: str, measure: str, published: float) -> lb.Evidence:
            own = scores[measure].unstack(0).dropna()
            return lb.Evidence(
                statement=statement,
                rung="writable",
                measure=measure,
                values=own[EDITED],
                controls={name: own[name] for name in (RANDOM, INTACT)},
                units=[edited[index].subject for index in own.index],
                min_margin=0.1,
                published=lb.Published(published, *PAPER),
            )

        evidence = [claim("After its edit, the model prefers the new answer.", "efficacy", 1.0)]
        if scores.paraphrases.notna().any():
            evidence.append(claim("It does so in other words too.", "paraphrases", 0.96))
        if len(kept := scores.neighbours.unstack(0).dropna()):
            evidence.append(
                replace(
                    claim(
                        f"Neighbouring facts lose under {MOST_LOST} of their accuracy.",
                        "neighbours",
                        0.75,
                    ),
                    controls={"the least that is allowed": kept[INTACT] - MOST_LOST},
                    min_margin=0,
                )
            )
        means = scores.groupby(level=0).mean()
        return lb.Result(
            title="Rewriting facts",
            summary=f"{len(edited)} facts, each edited on its own in layer {layer}. Efficacy and "
            "paraphrases are the shares of prompts that prefer the new answer, and neighbours the "
            "share about other subjects that prefer the old one.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                **means.loc[EDITED].dropna(),
                **means.loc[INTACT].dropna().add_suffix("_before"),
            },
            tables={
                "Means": means,
                "Each fact": pd.DataFrame(edited)[["prompt", "answer", "new"]].join(
                    scores.loc[EDITED]
                ),
            },
            figures=[
                lb.Figure.lines(
                    "Causal tracing",
                    trace.expand_dims(restored=["three MLPs about the layer"]),
                    "The subject is noised, and its last token's MLP outputs are put back.",
                    label="log p regained",
                )
            ],
            objects={"edits": edits},
            provenance=lb.data_digest(self.facts),
        )


def _scores(lens: lb.Lens, fact: Fact) -> dict[str, float]:
    prompts = [fact.prompt, *fact.paraphrases, *fact.neighbours]
    new, old = (
        [lb.spaced_answer(p, answer) for p in prompts] for answer in (fact.new, fact.answer)
    )
    is_new = lens.score(prompts, new, old).values > 0
    own, paraphrases, neighbours = np.split(is_new, [1, 1 + len(fact.paraphrases)])
    shares = {"efficacy": own, "paraphrases": paraphrases, "neighbours": ~neighbours}
    return {
        name: float(values.mean()) if len(values) else np.nan for name, values in shares.items()
    }
