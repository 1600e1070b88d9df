"""Improve a ranking of edges by attributing again, inside the circuits that it gives.

A first-order score knows nothing of the other edges that are cut. So each step keeps the ranking's
best edges, takes every edge's gradient in that circuit, and adds it to the ranking.
"""

import random
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from lens_binding.engine.circuits import CircuitRun, Mask
from lens_binding.engine.edges import PairBatch, pair_batches
from lens_binding.engine.engine import Engine
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.rerun import Scores, gradients, tracked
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
            own = engine.ranks.share(order[start : start + PAIRS_A_STEP])
            step = _Step(wiring, scoring.among(own), goal)
            gaps = engine.ranks.gather(engine.retrying(step.gaps), (order[start], sizes))
            gap = torch.cat(gaps).abs().mean().clamp(min=1e-9)
            for size in rng.sample(sizes, len(sizes)):
                slope = engine.retrying(partial(step.slope, best(ranking, size).float(), gap))
                ranking += RATES[goal] * sum(engine.ranks.gather(slope, size)) / count
    return ranking


class _Step:
    """Some pairs, whose unedited runs are held for every size, unless the memory has run out."""

    def __init__(self, wiring: Wiring, scoring: Scoring, goal: str) -> None:
        self.wiring, self.scoring, self.goal = wiring, scoring, goal
        self.held: list[tuple[PairBatch, Scores]] = []

    def gaps(self, engine: Engine) -> Scores:
        gaps = [full - batch.rerun.run({}, lambda own: own) for batch, full in self._runs(engine)]
        return torch.cat([torch.empty(0), *gaps])

    def slope(self, mask: Mask, gap: Tensor, engine: Engine) -> Mask:
        total, mask = torch.zeros_like(mask), tracked(mask)
        for batch, full in self._runs(engine):
            with engine.adapter.differentiating():
                scores = CircuitRun(batch, mask).scores()
                merit = scores if self.goal == "raise" else -(scores - full).square() / gap
                total += gradients(merit, [mask])[0]
        return total

    def _runs(self, engine: Engine) -> Iterable[tuple[PairBatch, Scores]]:
        found = pair_batches(engine, self.wiring, self.scoring, lambda b: (b, b.run_clean({})))
        if engine.budget.halvings:
            self.held = []
            return (run for _, run in found)
        self.held = self.held or [run for _, run in found]
        return self.held


def best(ranking: Mask, size: int) -> Tensor:
    kept = torch.zeros(ranking.numel(), dtype=torch.bool)
    kept[ranking.flatten().topk(size).indices] = True
    return kept.view_as(ranking)
