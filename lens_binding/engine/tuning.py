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

RATES = {"match": 0.05, "raise": 0.3}
PAIRS_A_STEP = 16  # however many of them fit in a batch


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
    rng, count = random.Random(seed), len(scoring.prompts)
    ranking, engine = ranking.where(wiring.edges(), -torch.inf), engine.counting(1 / max(1, epochs))
    for _ in range(epochs):
        order = rng.sample(range(count), count)
        for start in range(0, count, PAIRS_A_STEP):
            batches = list(
                pair_batches(engine, wiring, scoring, order[start : start + PAIRS_A_STEP])
            )
            full = [batch.run_clean({}) for batch in batches]
            empty = [batch.rerun.run({}, lambda own: own) for batch in batches]
            gap = (torch.cat(full) - torch.cat(empty)).abs().mean().clamp(min=1e-9)
            for size in rng.sample(sizes, len(sizes)):
                mask = tracked(best(ranking, size).float())
                for batch, wanted in zip(batches, full, strict=True):
                    with engine.adapter.differentiating():
                        scores = CircuitRun(batch, mask).scores()
                        merit = scores if goal == "raise" else -(scores - wanted).square() / gap
                        [slope] = gradients(merit, [mask])
                    ranking += RATES[goal] * slope / count
    return ranking


def best(ranking: Mask, size: int) -> Tensor:
    kept = torch.zeros(ranking.numel(), dtype=torch.bool)
    kept[ranking.flatten().topk(size).indices] = True
    return kept.view_as(ranking)
