"""Claims, and the one rule that gives each its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Float
from scipy import special

from lens_binding.errors import LensError, unknown
from lens_binding.evidence.splits import unit_indices

Rung = Literal["decodable", "causal", "writable"]
Verdict = Literal["supported", "not supported", "underpowered"]
Interval = tuple[float, float]

MIN_UNITS = 10
ALPHA = 0.05
RESAMPLES = 10_000


@dataclass(frozen=True)
class Published:
    """A figure from the literature, with the model that it was measured on."""

    value: float
    model: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A statement with its held-out values, one for each example. Larger supports it."""

    statement: str
    rung: str
    measure: str
    values: Any
    controls: Mapping[str, Any]
    """The same measure on the same examples, under each control."""
    units: Any
    """Each example's independent unit, such as its template or discourse."""
    min_margin: float | int
    """The smallest margin over the controls that would matter."""
    denominator: Any = None
    """If given, each figure is sum(values) / sum(denominator), as R² is, and not a mean."""
    published: Published | None = None


@dataclass(frozen=True, kw_only=True)
class Claim:
    statement: str
    rung: str
    verdict: Verdict
    measure: str
    value: float
    interval: Interval
    """The value's own 95% interval."""
    n: int
    n_units: int
    controls: Mapping[str, float]
    margin: float
    """The value less the strongest control."""
    margin_interval: Interval
    """At 95% for all of the study's claims together. The verdict rests on this."""
    min_margin: float
    published: Published | None = None

    @property
    def is_slight(self) -> bool:
        """Supported, but by less than would matter."""
        return self.verdict == "supported" and self.margin_interval[1] < self.min_margin

    def __str__(self) -> str:
        low, high = self.margin_interval
        strongest = max(self.controls, key=self.controls.__getitem__)
        return (
            f"[{self.verdict}{', but slight' * self.is_slight}] {self.statement}\n"
            f"    {self.measure}: {self.value:.3g}; {strongest}: {self.controls[strongest]:.3g}; "
            f"margin {self.margin:.3g} [{low:.3g}, {high:.3g}]; "
            f"n = {self.n} in {self.n_units} units"
            + f", where a verdict needs {MIN_UNITS}"
            * (self.n_units < MIN_UNITS)
        )


def judge(evidence: Sequence[Evidence], seed: int = 0) -> tuple[Claim, ...]:
    """Give verdicts on all of a study's claims at once, so that they share one error rate."""
    return tuple(_judge(item, ALPHA / len(evidence), seed) for item in evidence)


def judge_task(evidence: Sequence[Evidence], seed: int = 0) -> tuple[Claim, ...]:
    """The first claim is that the model does the task. Unless it holds, the causal ones say so."""
    able, *rest = judge(evidence, seed)
    doubt = "cannot do" if able.verdict == "not supported" else "is not shown to do"
    caveat = f" (The model {doubt} this task, so this says little.)" * (able.verdict != "supported")
    return able, *(
        claim if claim.rung == "decodable" else replace(claim, statement=claim.statement + caveat)
        for claim in rest
    )


def _judge(evidence: Evidence, alpha: float, seed: int) -> Claim:
    totals = _unit_totals(evidence)
    n_units = len(totals)
    value, *controls = (totals[:, 1:].sum(0) / totals[:, 0].sum()).tolist()
    resampled = _resample(totals, seed)
    margin_interval = _interval(resampled[:, 0] - resampled[:, 1:].max(1), alpha, n_units)
    verdict: Verdict = "underpowered"
    if n_units >= MIN_UNITS and margin_interval[0] > 0:
        verdict = "supported"
    elif n_units >= MIN_UNITS and margin_interval[1] < evidence.min_margin:
        verdict = "not supported"
    return Claim(
        statement=evidence.statement,
        rung=evidence.rung,
        verdict=verdict,
        measure=evidence.measure,
        value=value,
        interval=_interval(resampled[:, 0], ALPHA, n_units),
        n=len(evidence.values),
        n_units=n_units,
        controls=dict(zip(evidence.controls, controls, strict=True)),
        margin=value - max(controls),
        margin_interval=margin_interval,
        min_margin=float(evidence.min_margin),
        published=evidence.published,
    )


def _unit_totals(evidence: Evidence) -> Float[np.ndarray, "unit column"]:
    """Each unit's sums of the denominator, the values and each control."""
    if evidence.rung not in get_args(Rung):
        raise unknown("rung", evidence.rung, get_args(Rung))
    if not evidence.controls:
        raise LensError(f"{evidence.statement!r} has no control. Give at least one.")
    units = unit_indices(evidence.units)
    denominator = np.ones(len(units)) if evidence.denominator is None else evidence.denominator
    named = [("denominator", denominator), ("values", evidence.values), *evidence.controls.items()]
    columns = []
    for name, given in named:
        column = np.asarray(given, dtype=np.float64)
        if not len(units) or column.shape != units.shape or not np.isfinite(column).all():
            raise LensError(
                f"{name!r} of {evidence.statement!r} must be {len(units)} finite numbers, one for "
                "each example. If the model overflowed, run it in float32."
            )
        columns.append(np.bincount(units, column))
    return np.stack(columns, axis=1)


def _resample(
    totals: Float[np.ndarray, "unit column"], seed: int
) -> Float[np.ndarray, "draw figure"]:
    """Draw whole units with replacement, a block of draws at a time to bound memory."""
    random, n_units = np.random.default_rng(seed), len(totals)
    blocks = np.array_split(np.arange(RESAMPLES), min(RESAMPLES, 1 + n_units // 200))
    chances = np.full(n_units, 1 / n_units)
    sums = np.concatenate([random.multinomial(n_units, chances, len(b)) @ totals for b in blocks])
    with np.errstate(divide="ignore", invalid="ignore"):
        return sums[:, 1:] / sums[:, :1]


def _interval(draws: Float[np.ndarray, " draw"], alpha: float, n_units: int) -> Interval:
    """A percentile interval, widened as Student's t widens a normal one.

    Plain percentiles are too narrow with a dozen units, and would support too many false claims.
    """
    if n_units < 2:
        return np.nan, np.nan
    low, middle, high = np.quantile(draws, [alpha / 2, 0.5, 1 - alpha / 2])
    student = special.stdtrit(n_units - 1, alpha / 2) * np.sqrt(n_units / (n_units - 1))
    widening = student / special.ndtri(alpha / 2)
    return float(middle + widening * (low - middle)), float(middle + widening * (high - middle))
