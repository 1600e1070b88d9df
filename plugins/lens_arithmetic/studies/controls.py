"""What the route owes to the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.attention import operand_choice
from lens_arithmetic.grading import is_right, parse
from lens_arithmetic.interchange import interchange
from lens_arithmetic.reading import framed, sites
from lens_arithmetic.requests import Request, generate
from lens_arithmetic.studies.base import FULL, TINY, RouteStudy

ROUTE, EMBEDDINGS, UNTRAINED = "the route", "embeddings", "untrained model"
DIGIT_NAMES = [f"{name}, {place}" for name in "ab" for place in ("1000s", "100s", "10s", "units")]
SUFFIX_PENALTY = 0.1


@dataclass(frozen=True, kw_only=True)
class Controls(RouteStudy):
    """Refit the route to embeddings and an untrained model, read the suffix alone, and patch."""

    pairs: int = 60
    """How many generated requests of each operation are tried for the interchange."""

    presets: ClassVar[lb.Presets] = {"full": FULL, "tiny": TINY | {"pairs": 2}}

    def check(self) -> None:
        self.require(pairs=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        fitting, layers, tested = self.fitting_requests(lens), self.layers(lens), self.test_requests
        texts, probes = (
            [request.text for request in tested],
            generate("test", 4 * self.pairs, 0, self.seed),
        )

        route = self.fit(lens, fitting, layers)
        manifest = self.manifest(route, *fitting)
        decisions = {
            ROUTE: route.decide(lens, texts),
            EMBEDDINGS: self.fit(lens, fitting, [lb.EMBEDDING]).decide(lens, texts),
        }
        digits = {ROUTE: self._from_suffix(lens, fitting[0], probes, layers[-1])}
        digits[EMBEDDINGS] = self._from_suffix(lens, fitting[0], probes, lb.EMBEDDING)
        with lens.untrained(self.seed):
            decisions[UNTRAINED] = self.fit(lens, fitting, layers).decide(lens, texts)
            digits[UNTRAINED] = self._from_suffix(lens, fitting[0], probes, layers[-1])
        calls = {name: [d.call for d in found] for name, found in decisions.items()}
        calls["text parser"] = list(map(parse, texts))
        right = pd.DataFrame({name: list(map(is_right, tested, c)) for name, c in calls.items()})
        asks = np.array([request.call is not None for request in tested])
        swapped = interchange(lens, route, probes, (layers[0] - 1) // 2, self.seed)

        evidence = [
            lb.Evidence(
                statement="The route owes something to the model's training.",
                rung="decodable",
                measure="right calls and silences",
                values=right[ROUTE],
                controls={name: right[name] for name in (EMBEDDINGS, UNTRAINED)},
                units=[request.template for request in tested],
                min_margin=0.02,
            ),
            lb.Evidence(
                statement="The model carries the operands' digits to the digit-free suffix.",
                rung="decodable",
                measure="digits right",
                values=np.nanmean(digits[ROUTE], 1),
                controls={name: np.nanmean(digits[name], 1) for name in (EMBEDDINGS, UNTRAINED)},
                units=[request.template for request in probes],
                min_margin=0.05,
            ),
            lb.Evidence(
                statement="The model's own answer follows operands that are patched in upstream.",
                rung="causal",
                measure="log p(donor's answer)",
                values=swapped["model, patched"],
                controls={name: swapped[f"model, {name}"] for name in ("random", "unedited")},
                units=swapped.template,
                min_margin=0.25,
            ),
        ]
        rates = pd.DataFrame({"routed": right[asks].mean(), "false fires": 1 - right[~asks].mean()})
        by_op = swapped.drop(columns="template").groupby("op")
        return lb.Result(
            title="What the calculator route owes to the model",
            summary="The parser reads the text, and is there for comparison only. The route "
            "follows an interchange even in an untrained model, so only the model's answer has a "
            "claim.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "suffix_digit_accuracy": np.nanmean(digits[ROUTE]),
                "interchange_rate": swapped["route, patched"].mean(),
            },
            tables={
                "The same task from other inputs": rates,
                "Digits read from the suffix": pd.DataFrame(
                    {n: np.nanmean(v, 0) for n, v in digits.items()}, DIGIT_NAMES
                ),
                "Choosing the operands": operand_choice(lens, route, fitting[0], probes)
                .mean()
                .to_frame("right"),
                "Interchange": by_op.mean().assign(pairs=by_op.size()),
            },
            provenance={"manifest": manifest, "data_sha256": manifest["test_sha256"]},
        )

    def _from_suffix(
        self, lens: lb.Lens, training: Sequence[Request], tested: Sequence[Request], layer: int
    ) -> np.ndarray:
        """(request, digit): whether a probe of the last token gets each digit. NaN for padding."""

        def read(requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
            asked = [(request.text, request.call) for request in requests if request.call]
            [x] = lens.capture(framed(lens, [text for text, _ in asked]), sites([layer]), lb.Last())
            return x, torch.tensor([list(map(int, f"{call.a:04}{call.b:04}")) for _, call in asked])

        probe = lb.LinearProbe(penalty=SUFFIX_PENALTY, seed=self.seed).fit(*read(training), [10])
        x, expected = read(tested)
        written = (expected.view(-1, 2, 4).cumsum(2) > 0) | (torch.arange(4) == 3)
        return np.where(written.flatten(1), probe.predict(x) == expected, np.nan)
