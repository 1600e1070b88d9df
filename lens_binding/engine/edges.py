"""Scores for every edge at once: what its sender changes, times the gradient at its receiver.

No head has a copy of the residual stream of its own. The gradient at its input follows from those
at its q, k and v, and one matrix product for each port then scores all of the senders.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.batching import pad
from lens_binding.engine.engine import Engine, Found
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.rerun import Hooks, Rerun, Scores, gradient_batches, gradients, tracked
from lens_binding.errors import LensError
from lens_binding.model.passes import run_through
from lens_binding.model.wiring import START, Port, Wiring
from lens_binding.recipes.site import Site
from lens_binding.stimuli.alignment import first_difference

Slopes = Float[Tensor, "row column _receiver d_model"]


@dataclass(frozen=True)
class PairBatch:
    """Corrupt prompts that can be run from any embeddings, and their clean partners' ones."""

    wiring: Wiring
    rerun: Rerun
    clean_embeddings: Float[Tensor, "row column d_model"]
    corrupt_outputs: Float[Tensor, "row column sender d_model"]

    def run_clean(self, hooks: Hooks) -> Scores:
        return self.rerun.run(hooks, lambda own: self.clean_embeddings)


def pair_batches(
    engine: Engine, wiring: Wiring, scoring: Scoring, work: Callable[[PairBatch], Found]
) -> Iterator[tuple[list[int], Found]]:
    """`scoring` runs the corrupt prompts, and has the clean ones for its reference."""
    starts = []
    for clean, corrupt in zip(scoring.reference, scoring.prompts, strict=True):
        if len(clean) != len(corrupt):
            raise LensError(
                f"{corrupt} has {len(corrupt)} tokens and its clean prompt has {len(clean)}. Edges "
                "need pairs of one length, so reword one."
            )
        starts.append(min(first_difference(clean, corrupt), len(clean) - 1))

    def on_pairs(engine: Engine, examples: list[int]) -> Found:
        rerun = Rerun(engine, scoring, examples, starts, wiring.sites())
        texts = [scoring.reference[examples[i]].ids + end for i, end in rerun.scorer.readings]
        first: dict[Site, Tensor] = {}
        with engine.running({START.hook: rerun.keeping([START], first)[START]}):
            run_through(engine.adapter, 0, *pad(texts, engine.adapter.device))
        return work(PairBatch(wiring, rerun, first[START], wiring.outputs(rerun.seen)))

    copies = 3 * len(wiring.senders) + 2 * len(wiring.receivers)
    return gradient_batches(engine, scoring, starts, copies, on_pairs)


def attribute(
    engine: Engine, wiring: Wiring, scoring: Scoring, steps: int, by_position: bool
) -> Float[Tensor, "position sender receiver"]:
    """The mean over pairs. One step takes the gradient at the corrupt run; more integrate it."""
    positions = max(map(len, scoring.prompts)) if by_position else 1
    shares = [(step + 0.5) / steps for step in range(steps)] if steps > 1 else [0.0]
    parts = pair_batches(engine, wiring, scoring, partial(_total_scores, shares, positions))
    return reduce(torch.add, (part for _, part in parts)) / (steps * len(scoring.prompts))


def _total_scores(shares: Sequence[float], n_positions: int, batch: PairBatch) -> Tensor:
    wiring, rerun, clean = batch.wiring, batch.rerun, batch.clean_embeddings
    sums: dict[Port, Tensor] = {}
    for share in shares:
        between = torch.lerp(rerun.seen[START], clean, share)
        for port, slopes in receiver_slopes(wiring, rerun, between):
            sums[port] = sums[port].add_(slopes) if port in sums else slopes
    seen: dict[Site, Tensor] = {}
    batch.run_clean(rerun.keeping(wiring.sites(), seen))
    changes = wiring.outputs(seen).sub_(batch.corrupt_outputs)
    totals = torch.zeros(n_positions, len(wiring.senders), len(wiring.receivers))
    positions = rerun.positions.flatten().clamp(max=n_positions - 1)
    for port, slopes in sums.items():
        scores = changes[:, :, : port.upstream] @ slopes.mT
        block = totals[:, : port.upstream, port.receivers.start : port.receivers.stop]
        block.index_add_(0, positions, scores.flatten(0, 1).cpu())
    return totals


def receiver_slopes(
    wiring: Wiring, rerun: Rerun, embeddings: Tensor | None = None
) -> Iterator[tuple[Port, Slopes]]:
    """The metric's gradient at each receiver's own view of the stream, before its norm."""
    seen: dict[Site, Tensor] = {}
    fed: dict[Port, Tensor] = {}

    def feed(port: Port, normed: Tensor) -> Tensor:
        return fed.setdefault(port, normed.view_as(normed))

    read = [Site(letter, layer) for layer in wiring.layers for letter in wiring.heads]
    streams = [site for site in wiring.sites() if site.kind not in ("z", "mlp_out")]
    start: Callable[[Tensor], Tensor] = (
        tracked if embeddings is None else lambda _: tracked(embeddings)
    )
    with wiring.adapter.differentiating(), wiring.at_mlp_inputs(feed):
        scores = rerun.run(rerun.keeping([*read, *streams], seen), start)
        points: dict[Any, Tensor] = {site: seen[site] for site in (*read, wiring.end)}
        points |= fed
        found = dict(
            zip(points, map(wiring.here, gradients(scores, [*points.values()])), strict=True)
        )
    for port in wiring.ports:
        if port.kind == "logits":
            yield port, found[wiring.end][:, :, None]
            continue
        if port.kind == "mlp":
            normed = found[port][:, :, None]
        else:
            parts = (
                (
                    found[Site(letter, port.layer)],
                    wiring.reading_weights(port.layer, letter),
                )
                for letter in wiring.heads
            )
            normed = torch.cat([torch.einsum("bche,hde->bchd", *part) for part in parts], 2)
        copies = tracked(wiring.stream(port, seen)[:, :, None].expand_as(normed))
        with torch.enable_grad():
            [slopes] = torch.autograd.grad(wiring.normed(port, copies), copies, normed)
        yield port, slopes
