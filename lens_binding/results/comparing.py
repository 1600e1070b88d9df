"""Several runs' claims and metrics, side by side."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from lens_binding.errors import LensError
from lens_binding.evidence.claims import Claim
from lens_binding.results.result import Result, load

HASHES = ("revision", "data_sha256")
RECORDED = ("model", "dtype", "weight_processing", *HASHES)
# The parts of a statement that a run fills in.
FIGURE, CAVEAT = re.compile(r"\d+(?:[.,]\d+)*"), re.compile(r"(?<=\.) \(.*\)$")


def compare(runs: Iterable[Result | str | os.PathLike]) -> Result:
    """Of results or their folders. Claims are matched by their study and their words."""
    results = [run if isinstance(run, Result) else load(run) for run in runs]
    if len(results) < 2:
        raise LensError("There is nothing to compare. Give two runs or more.")
    labelled = dict(zip(_labels(results), results, strict=True))
    metrics: dict[str, dict[str, Any]] = {}
    matched: dict[tuple[str, int], dict[str, Claim]] = {}
    for label, result in labelled.items():
        study = f"{result.study}: " * (len({run.study for run in results}) > 1)
        seen = Counter[str]()
        for claim in result.claims:
            gist = study + FIGURE.sub("#", CAVEAT.sub("", claim.statement))
            seen[gist] += 1
            matched.setdefault((gist, seen[gist]), {})[label] = replace(
                claim, statement=study + claim.statement
            )
        for name, value in result.metrics.items():
            metrics.setdefault(study + name, {})[label] = value
    claims: dict[str, dict[str, str]] = {}
    for (gist, _), by_run in matched.items():
        statements = {claim.statement for claim in by_run.values()}
        heading = gist if len(statements) > 1 else statements.pop()
        while heading in claims:
            heading += " (again)"
        claims[heading] = {
            label: _brief(claim, bool(statements)) for label, claim in by_run.items()
        }
    width, lines = max(map(len, labelled)), []
    for statement, verdicts in claims.items():
        lines += [statement, *(f"    {label:<{width}}  {text}" for label, text in verdicts.items())]
    return Result(
        study="compare",
        title=f"{len(results)} runs, side by side",
        summary="\n".join(lines),
        tables={
            name: pd.DataFrame(list(rows.values()), list(rows), list(labelled))
            for name, rows in {"Claims": claims, "Metrics": metrics}.items()
        },
    )


def _labels(results: list[Result]) -> list[str]:
    """Each run's number, and the settings in which the runs of its study differ."""
    settings = [
        {**{name: run.provenance.get(name) for name in RECORDED}, **run.params} for run in results
    ]
    labels = []
    for number, (run, own) in enumerate(zip(results, settings, strict=True), 1):
        rivals = [
            other for other, each in zip(settings, results, strict=True) if each.study == run.study
        ]
        differing = [
            f"{name}={str(value)[: 8 if name in HASHES else None]}"
            for name, value in own.items()
            if any(other.get(name) != value for other in rivals)
        ]
        # Hashes follow from the model and the seed, so they are shown only if nothing else is.
        named = [text for text in differing if not text.startswith(HASHES)] or differing
        labels.append(f"{number}. {' '.join(named) or own['model'] or run.study}")
    return labels


def _brief(claim: Claim, with_own_words: bool) -> str:
    low, high = claim.margin_interval
    verdict = claim.verdict + ", but slight" * claim.is_slight
    text = f"{verdict}: {claim.value:.3g}, margin {claim.margin:.3g} [{low:.3g}, {high:.3g}]"
    if with_own_words:
        figures = FIGURE.findall(CAVEAT.sub("", claim.statement))
        text += "".join(
            [f"; # is {', '.join(figures)}"] * bool(figures) + CAVEAT.findall(claim.statement)
        )
    return text
