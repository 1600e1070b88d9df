"""What the route owes to the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.calculator import Call
from lens_arithmetic.decoder import Decision
from lens_arithmetic.grading import is_right, parse
from lens_arithmetic.interchange import interchange
from lens_arithmetic.reading import EMBEDDING, framed, sites
from lens_arithmetic.requests import Request, generate
from lens_arithmetic.route import Route
from lens_arithmetic.studies.base import RouteStudy

ROUTE, EMBEDDINGS, UNTRAINED = "the route", "embeddings", "untrained model"
DIGIT_NAMES = [f"{name}, {place}" for name in "ab" for place in ("1000s", "100s", "10s", "units")]
SUFFIX_PENALTY = 0.1


@dataclass(frozen=True, kw_only=True)
class Controls(RouteStudy):
    """Refit the route to embeddings and an untrained model, read the suffix alone, and patch."""

    pairs: int = 60
    """How many generated requests of each operation are tried for the interchange."""

    def check(self) -> None:
        self.require(pairs=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        fitting, layers, tested = self.fitting_requests(lens), self.layers(lens), self.test_requests
        texts, probes = (
            [request.text for request in tested],
            generate("test", 4 * self.pairs, 0, self.seed),
        )

        def fit(at: Sequence[int]) -> Route:
            return Route.fit(lens, *fitting, at, self.epochs, self.seed)

        route = fit(layers)
        manifest = self.manifest(route, *fitting)
        decisions = {
            ROUTE: route.decide(lens, texts),
            EMBEDDINGS: fit([EMBEDDING]).decide(lens, texts),
        }
        digits = {ROUTE: self._from_suffix(lens, fitting[0], probes, layers[-1])}
        digits[EMBEDDINGS] = self._from_suffix(lens, fitting[0], probes, EMBEDDING)
        with lens.untrained(self.seed):
            decisions[UNTRAINED] = fit(layers).decide(lens, texts)
            digits[UNTRAINED] = self._from_suffix(lens, fitting[0], probes, layers[-1])
        calls = {name: [d.call for d in found] for name, found in decisions.items()}
        calls["text parser"] = list(map(parse, texts))
        calls["operands by attention"] = _by_attention(lens, texts, decisions[ROUTE])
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
                values=digits[ROUTE].mean(1),
                controls={name: digits[name].mean(1) for name in (EMBEDDINGS, UNTRAINED)},
                units=[request.template for request in probes],
                min_margin=0.05,
            ),
            _follows(swapped, "route", "The route's best guess follows", "the donor's call", 0.1),
            _follows(
                swapped, "model", "The model's own answer follows", "log p(donor's answer)", 0.25
            ),
        ]
        rates = pd.DataFrame({"routed": right[asks].mean(), "false fires": 1 - right[~asks].mean()})
        by_op = swapped.drop(columns="template").groupby("op")
        return lb.Result(
            title="What the calculator route owes to the model",
            summary="The parser reads the text, and is there for comparison only. Choosing "
            "operands by attention, as published, shares the route's gate and digit reader.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "suffix_digit_accuracy": digits[ROUTE].mean(),
                "interchange_rate": swapped["route, patched"].mean(),
            },
            tables={
                "The same task from other inputs": rates,
                "Digits read from the suffix": pd.DataFrame(
                    {n: v.mean(0) for n, v in digits.items()}, DIGIT_NAMES
                ),
                "Interchange": by_op.mean().assign(pairs=by_op.size()),
            },
            provenance={"manifest": manifest, "data_sha256": manifest["test_sha256"]},
        )

    def _from_suffix(
        self, lens: lb.Lens, training: Sequence[Request], tested: Sequence[Request], layer: int
    ) -> np.ndarray:
        """(request, digit): whether a probe of the last token gets each digit of a and b."""

        def read(requests: Sequence[Request]) -> tuple[Tensor, Tensor]:
            asked = [(request.text, request.call) for request in requests if request.call]
            [x] = lens.capture(framed(lens, [text for text, _ in asked]), sites([layer]), lb.Last())
            return x, torch.tensor([list(map(int, f"{call.a:04}{call.b:04}")) for _, call in asked])

        probe = lb.LinearProbe(penalty=SUFFIX_PENALTY, seed=self.seed).fit(*read(training), [10])
        x, expected = read(tested)
        return (probe.predict(x) == expected).numpy()


def _by_attention(
    lens: lb.Lens, texts: Sequence[str], decisions: Sequence[Decision]
) -> list[Call | None]:
    """The two numbers that the last token attends to most in the last third of the layers."""
    count, fired = lens.shape.n_layers, [row for row, found in enumerate(decisions) if found.fires]
    calls: list[Call | None] = [None] * len(texts)
    if not fired:
        return calls
    late = [lb.Site("pattern", layer) for layer in range(2 * count // 3, count)]
    patterns = lens.capture(framed(lens, [texts[row] for row in fired]), late, lb.Last())
    for row, attention in zip(fired, torch.stack(patterns).mean((0, 2))[:, 1:], strict=True):
        found = decisions[row]
        shares = [float(attention[number.tokens].sum()) for number in found.numbers]
        a, b = (found.numbers[index].value for index in sorted(np.argsort(shares)[-2:]))
        calls[row] = found.guess._replace(a=a, b=b) if found.guess else None
    return calls


def _follows(
    swapped: pd.DataFrame, who: str, subject: str, measure: str, margin: float
) -> lb.Evidence:
    return lb.Evidence(
        statement=f"{subject} operands that are patched in upstream.",
        rung="causal",
        measure=measure,
        values=swapped[f"{who}, patched"],
        controls={name: swapped[f"{who}, {name}"] for name in ("random", "unedited")},
        units=swapped.template,
        min_margin=margin,
    )
