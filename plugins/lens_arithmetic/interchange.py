"""Swap two requests' operands inside the model, upstream of all that the route reads."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

import lens_binding as lb
from lens_arithmetic.calculator import Call
from lens_arithmetic.grading import is_right
from lens_arithmetic.reading import PREFIX, Labels, activations, framed, sites
from lens_arithmetic.requests import Request
from lens_arithmetic.route import Route

TRIES = 20


def interchange(
    lens: lb.Lens, route: Route, requests: Sequence[Request], layer: int, seed: int
) -> pd.DataFrame:
    """Patch each request's operand tokens at this layer from a twin's, and run on from there."""
    rng = random.Random(seed)
    pairs = [(request, twin) for request in requests if (twin := _twin(lens, request, rng))]
    if not pairs:
        raise lb.LensError("No request has a twin with other operands in as many tokens. Add more.")
    own, donors = zip(*pairs, strict=True)
    prompts, [site] = framed(lens, [request.text for request in own]), sites([layer])
    at = lb.Each([_operands(request) for request in own])
    twins = framed(lens, [request.text for request in donors])
    step = lens.capture(twins, site, at) - lens.capture(prompts, site, at)
    steps = {"patched": step, "random": lb.rotate_randomly(step, seed), "unedited": 0 * step}
    variants = {name: [lb.Recipe(site, at, lb.Add(values))] for name, values in steps.items()}

    answers = [f" {request.call.answer()}" for request in donors if request.call]
    log_p = lens.scan(prompts, variants, answers)
    table: dict[str, Any] = {
        "op": [r.call.op for r in own if r.call],
        "template": [r.template for r in own],
    }
    for name, recipes in variants.items():
        decisions = route.decoder.decide(activations(lens, prompts, route.layers, recipes))
        table[f"route, {name}"] = [
            is_right(r, d.guess) for r, d in zip(donors, decisions, strict=True)
        ]
        table[f"model, {name}"] = log_p.sel(variant=name).values
    return pd.DataFrame(table)


def _operands(request: Request) -> lb.Positions:
    return lb.Joined([lb.Span(len(PREFIX) + a, len(PREFIX) + b) for a, b, _ in request.operands])


def _twin(lens: lb.Lens, request: Request, rng: random.Random) -> Request | None:
    """The same words with other operands, of as many digits and tokens, and another answer."""
    tags = Labels.of(request, framed(lens, [request.text])[0]).tags
    for _ in range(TRIES):
        text, operands = request.text, []
        for start, stop, _ in request.operands:
            operands.append(rng.randrange(10 ** (stop - start - 1), 10 ** (stop - start)))
            text = f"{text[:start]}{operands[-1]}{text[stop:]}"
        if (
            request.call is None
            or (call := Call(request.call.op, *operands)).answer() == request.call.answer()
        ):
            continue
        twin = replace(request, text=text, call=call)
        if torch.equal(Labels.of(twin, framed(lens, [text])[0]).tags, tags):
            return twin
    return None
