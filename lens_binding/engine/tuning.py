"""Improve a ranking of edges by attributing again, inside the circuits that it gives.

A first-order score knows nothing of the other edges that are cut. So each step keeps the ranking's
best edges, takes every edge's gradient in that circuit, and adds it to the ranking.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from lens_binding.engine.circuits import CircuitRun, Mask
from lens_binding.engine.edges import pair_batches
from lens_binding.engine.engine import Engine
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.rerun import gradients, tracked
from lens_binding.model.wiring import Wiring

RATES = {"match": 0.3, "raise": 0.3}


def tune(
    engine: Engine,
    wiring: Wiring,
    scoring: Scoring,
    ranking: Mask,
    sizes: Sequence[int],
    goal: str,
    epochs: int,
    seed: int,
) -> Mask:
    """The goal is to "match" the whole model's score on each pair, or to "raise" the score."""
    rng, edges = random.Random(seed), wiring.edges()
    ranking = ranking.where(edges, -torch.inf)
    for _ in range(epochs):
        for batch in pair_batches(engine.counting(1 / epochs), wiring, scoring):
            rerun, share = batch.rerun, len(batch.examples) / len(scoring.prompts)
            full = batch.run_clean({})
            gap = (full - rerun.run({}, lambda own: own)).abs().mean().clamp(min=1e-9)
            for size in rng.sample(sizes, len(sizes)):
                mask = tracked(best(ranking, size).float())
                with engine.adapter.differentiating():
                    scores = CircuitRun(batch, mask).scores()
                    merit = scores if goal == "raise" else -(scores - full).square() / gap
                    [slope] = gradients(merit, [mask])
                ranking += RATES[goal] * share * slope / len(scores)
    return ranking


def best(ranking: Mask, size: int) -> Tensor:
    kept = torch.zeros(ranking.numel(), dtype=torch.bool)
    kept[ranking.flatten().topk(size).indices] = True
    return kept.view_as(ranking)
