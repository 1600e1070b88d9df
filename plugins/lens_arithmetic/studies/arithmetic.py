"""The headline study."""

from dataclasses import dataclass
from itertools import compress
from typing import ClassVar

import numpy as np
import pandas as pd

import lens_binding as lb
from lens_arithmetic.bundles import Bundle
from lens_arithmetic.grading import graded, is_right, parse, rates, says_answer
from lens_arithmetic.route import draw_reading, native_answers
from lens_arithmetic.studies.base import FULL, TINY, RouteStudy

BUNDLED, DRAWN = 16, 8
MOST_FALSE_FIRES = 0.01
FEWEST_NEGATIVES = 400  # with fewer, even no fire at all leaves that rate within the interval


@dataclass(frozen=True, kw_only=True)
class Arithmetic(RouteStudy):
    """Drive a calculator from the model's activations, on wordings that it was not fitted to."""

    native: int = 100
    """How many of the requests the model also answers for itself."""

    presets: ClassVar[lb.Presets] = {"full": FULL, "tiny": TINY | {"native": 2}}

    def check(self) -> None:
        self.require(native=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        training, validation = self.fitting_requests(lens)
        route = self.fit(lens, (training, validation), self.layers(lens))
        manifest = self.manifest(route, training, validation)

        texts = [request.text for request in self.test_requests]
        decisions = route.decide(lens, texts)
        table = graded(self.test_requests, [decision.call for decision in decisions])
        table["parser"] = [is_right(request, parse(request.text)) for request in self.test_requests]
        table["native"] = self._native(lens, table.index[table.op != "silence"])
        asked, silent = table[table.op != "silence"], table[table.op == "silence"]
        compared = asked.dropna(subset="native")
        metrics = {
            "routed_accuracy": asked.right.mean(),
            "false_fire_rate": (~silent.right).mean(),
            "wrong_call_rate": (~asked.right & (asked.call != "silence")).mean(),
            "native_accuracy": compared.native.mean(),
            "lift": (compared.right - compared.native).mean(),
            "parser_accuracy": asked.parser.mean(),
            "parser_false_fire_rate": (~silent.parser).mean(),
        }
        shown = np.random.default_rng(self.seed).permutation(len(texts))[:BUNDLED]
        sample, drawn = [texts[n] for n in shown], [decisions[n] for n in shown[:DRAWN]]
        source = "held-out templates" if self.data is None else "your requests"
        return lb.Result(
            title="A calculator with no parser",
            summary=f"Fitted to {len(training):,} generated prompts, and tested on {source}: "
            f"{len(asked):,} to answer and {len(silent):,} to stay silent on. A routed answer "
            "counts only if the operation and both operands are right.",
            claims=lb.judge(_evidence(compared, silent), self.seed),
            metrics={name: value for name, value in metrics.items() if pd.notna(value)},
            tables={
                **{
                    f"Requests, by {by}": _accuracies(asked, by)
                    for by in ("op", "category")
                    if len(asked)
                },
                "Negatives": rates(~silent.right, silent.category, "false fires"),
                "Errors": table[~table.right][["prompt", "op", "call"]].reset_index(drop=True),
            },
            figures=[draw_reading(lens, sample[:DRAWN], drawn)],
            objects={
                "route": route,
                "bundle": Bundle.record(route.decoder, route.read(lens, sample)),
            },
            provenance={"manifest": manifest, "data_sha256": manifest["test_sha256"]},
        )

    def _native(self, lens: lb.Lens, rows: pd.Index) -> pd.Series:
        rows = rows[np.random.default_rng(self.seed).permutation(len(rows))[: self.native]]
        requests = [self.test_requests[row] for row in rows]
        written = native_answers(lens, [request.text for request in requests])
        return pd.Series(list(map(says_answer, requests, written)), rows, float)


def _accuracies(asked: pd.DataFrame, by: str) -> pd.DataFrame:
    others = asked.assign(lift=asked.right - asked.native).groupby(by)[["native", "lift", "parser"]]
    return rates(asked.right, asked[by], "routed").join(others.mean())


def _evidence(compared: pd.DataFrame, silent: pd.DataFrame) -> list[lb.Evidence]:
    evidence = [
        lb.Evidence(
            statement="The route answers more requests than the model does.",
            rung="decodable",
            measure="accuracy",
            values=compared.right,
            controls={"the model's own answer": compared.native},
            units=compared.template,
            min_margin=0.2,
            published=lb.Published(
                0.916, "Llama-3.1-8B", "Videla; four operations' mean, shared templates"
            ),
        ),
        lb.Evidence(
            statement=f"It fires on under {MOST_FALSE_FIRES:.0%} of the prompts that ask for "
            "something else.",
            rung="decodable",
            measure="negatives left alone",
            values=silent.right,
            controls={"the least that is allowed": np.full(len(silent), 1 - MOST_FALSE_FIRES)},
            units=silent.template,
            min_margin=0,
        ),
    ]
    enough = len(compared) > 0, len(silent) >= FEWEST_NEGATIVES
    return list(compress(evidence, enough))
