"""Scores for a route's decisions, and for the plain parser that it is compared with."""

import re
from collections.abc import Sequence

import pandas as pd
import scipy.stats

from lens_arithmetic.calculator import Call
from lens_arithmetic.requests import Request

KEYWORDS = {
    "gcd": r"gcd|gcf|hcf|common (divisor|factor)|divides both",
    "lcm": r"lcm|common multiple|divisible by both",
    "mod": r"remainder|\bmod|%|left over",
    "mul": r"times|product|multipl|[*×·]|\d x \d",
}


def parse(text: str) -> Call | None:
    """For comparison only: a keyword, and exactly two whole numbers."""
    numbers = re.findall(r"-?[0-9]+(?:[.,/][0-9]+)*", text)
    ops = [op for op, pattern in KEYWORDS.items() if re.search(pattern, text, re.IGNORECASE)]
    if not ops or len(numbers) != 2 or not all(n.isdigit() and len(n) < 9 for n in numbers):
        return None
    call = Call(ops[0], *map(int, numbers))
    return call if call.is_possible else None


def is_right(request: Request, call: Call | None) -> bool:
    """The operation and both operands, and not only the answer. For a negative, silence."""
    if request.call is None or call is None:
        return request.call is call
    return request.call.canonical() == call.canonical()


def says_answer(request: Request, written: str) -> bool:
    first = re.search(r"-?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?", written)
    return bool(
        request.call and first and float(first[0].replace(",", "")) == request.call.answer()
    )


def graded(requests: Sequence[Request], calls: Sequence[Call | None]) -> pd.DataFrame:
    pairs = list(zip(requests, calls, strict=True))
    return pd.DataFrame(
        {
            "prompt": [request.text for request in requests],
            "op": [request.call.op if request.call else "silence" for request in requests],
            "category": [request.category for request in requests],
            "template": [request.template for request in requests],
            "call": [str(call or "silence") for call in calls],
            "right": [is_right(*pair) for pair in pairs],
        }
    )


def rates(values: pd.Series, by: pd.Series, name: str) -> pd.DataFrame:
    """With Wilson's 95% intervals, which take the prompts as independent."""
    rows = {}
    for group, chosen in values.dropna().groupby(by):
        low, high = scipy.stats.binomtest(int(chosen.sum()), len(chosen)).proportion_ci(
            method="wilson"
        )
        rows[group] = {"n": len(chosen), name: chosen.mean(), "from": low, "to": high}
    return pd.DataFrame.from_dict(rows, "index")
