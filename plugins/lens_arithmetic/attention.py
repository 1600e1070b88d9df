"""The article's choice of operands, as a baseline: attention proposes, and a ridge scores pairs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.calculator import Call
from lens_arithmetic.decoder import Decision, Number, unit_length
from lens_arithmetic.grading import is_right
from lens_arithmetic.reading import framed
from lens_arithmetic.requests import Request
from lens_arithmetic.route import Route

MOST_ATTENDED, SUFFIX_TOKENS, FITTED_TO, PENALTY = 12, 3, 600, 0.01


class Pair(NamedTuple):
    features: Tensor
    is_right: bool


def operand_choice(
    lens: lb.Lens, route: Route, training: Sequence[Request], tested: Sequence[Request]
) -> pd.DataFrame:
    """Whether each way picks each request's operands, whatever the gate says."""
    asking = [request for request in training if request.call][:FITTED_TO]
    seen = [pair for _, pairs in _candidates(lens, route, asking) for pair in pairs]
    if len(seen) < 2:
        return pd.DataFrame()
    features, labels = zip(*seen, strict=True)
    scorer, rows = lb.ridge(torch.stack(features), torch.tensor(labels), PENALTY), []
    for request, (decision, pairs) in zip(tested, _candidates(lens, route, tested), strict=True):
        best = max(pairs, key=lambda pair: float(scorer(pair.features)), default=None)
        rows.append([_picks(request, decision.operands), bool(best and best.is_right)])
    return pd.DataFrame(rows, columns=["the localiser", "attention and a pair scorer"], dtype=float)


def _candidates(
    lens: lb.Lens, route: Route, requests: Sequence[Request]
) -> Iterator[tuple[Decision, list[Pair]]]:
    """Each request's pairs of well-attended numbers. The left one is taken for a."""
    texts, count = [request.text for request in requests], lens.shape.n_layers
    late = [lb.Site("pattern", layer) for layer in range(2 * count // 3, count)]
    attention = torch.stack(lens.capture(framed(lens, texts), late, lb.Last())).mean((0, 2))
    read = route.read(lens, texts)
    for request, x, weights, decision in zip(
        requests, read, attention, route.decoder.decide(read), strict=True
    ):
        weights = weights[1 : 1 + len(x)]
        top = weights[:-SUFFIX_TOKENS].argsort(descending=True)[:MOST_ATTENDED].tolist()
        near = {token + step for token in top for step in (-1, 0, 1)}
        numbers = [number for number in decision.numbers if near & set(number.tokens)]
        pairs = []
        for left, right in itertools.combinations(numbers, 2):
            one, other = (_features(number, weights, x[:, -1]) for number in (left, right))
            pairs.append(
                Pair(torch.cat([one, other, abs(one - other)]), _picks(request, (left, right)))
            )
        yield decision, pairs


def _features(
    number: Number, attention: Float[Tensor, " token"], x: Float[Tensor, "token width"]
) -> Float[Tensor, " feature"]:
    own, tokens = attention[number.tokens], number.tokens
    place = [len(tokens), tokens.start / len(x), tokens.stop / len(x), len(str(number.value)) / 6]
    summary = torch.tensor([own.sum(), own.mean(), own.max(), number.confidence, *place])
    return torch.cat([summary, unit_length(x[tokens, None]).mean((0, 1))])


def _picks(request: Request, pair: Sequence[Number]) -> bool:
    values = [number.value for number in pair]
    return bool(request.call and pair and is_right(request, Call(request.call.op, *values)))
