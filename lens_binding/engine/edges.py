"""Scores for every edge at once: what its sender changes, times the gradient at its receiver.

No head has a copy of the residual stream of its own. The gradient at its input follows from those
at its q, k and v, and one matrix product for each port then scores all of the senders.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.batching import pad
from lens_binding.engine.engine import Engine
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
    examples: list[int]
    rerun: Rerun
    clean_embeddings: Float[Tensor, "row column d_model"]
    corrupt_outputs: Float[Tensor, "row column sender d_model"]

    def run_clean(self, hooks: Hooks) -> Scores:
        return self.rerun.run(hooks, lambda own: self.clean_embeddings)


def pair_batches(
    engine: Engine, wiring: Wiring, scoring: Scoring, among: Sequence[int] | None = None
) -> Iterator[PairBatch]:
    """`scoring` runs the corrupt prompts, and has the clean ones for its reference."""
    starts = []
    for clean, corrupt in zip(scoring.reference, scoring.prompts, strict=True):
        if len(clean) != len(corrupt):
            raise LensError(
                f"{corrupt} has {len(corrupt)} tokens and its clean prompt has {len(clean)}. Edges "
                "need pairs of one length, so reword one."
            )
        starts.append(min(first_difference(clean, corrupt), len(clean) - 1))
    copies = 3 * len(wiring.senders) + 2 * len(wiring.receivers)
    for examples in gradient_batches(engine, scoring, starts, copies, among):
        rerun = Rerun(engine, scoring, examples, starts, wiring.sites())
        texts = [scoring.reference[examples[i]].ids + end for i, end in rerun.scorer.readings]
        first: dict[Site, Tensor] = {}
        with engine.running({START.hook: rerun.keeping([START], first)[START]}):
            run_through(engine.adapter, 0, *pad(texts, engine.adapter.device))
        yield PairBatch(wiring, examples, rerun, first[START], wiring.outputs(rerun.seen))
        engine.advance(float(len(examples)))


def attribute(
    engine: Engine, wiring: Wiring, scoring: Scoring, steps: int, by_position: bool
) -> Float[Tensor, "position sender receiver"]:
    """The mean over pairs. One step takes the gradient at the corrupt run; more integrate it."""
    positions = max(map(len, scoring.prompts)) if by_position else 1
    totals = torch.zeros(positions, len(wiring.senders), len(wiring.receivers))
    shares = [(step + 0.5) / steps for step in range(steps)] if steps > 1 else [0.0]
    for batch in pair_batches(engine, wiring, scoring):
        _add_scores(totals, batch, shares)
    return totals / (steps * len(scoring.prompts))


def _add_scores(totals: Tensor, batch: PairBatch, shares: Sequence[float]) -> None:
    wiring, rerun, clean = batch.wiring, batch.rerun, batch.clean_embeddings
    sums: dict[Port, Tensor] = {}
    for share in shares:
        between = torch.lerp(rerun.seen[START], clean, share)
        for port, slopes in receiver_slopes(wiring, rerun, between):
            sums[port] = sums[port].add_(slopes) if port in sums else slopes
    seen: dict[Site, Tensor] = {}
    batch.run_clean(rerun.keeping(wiring.sites(), seen))
    changes = wiring.outputs(seen).sub_(batch.corrupt_outputs)
    positions = rerun.positions.flatten().clamp(max=len(totals) - 1)
    for port, slopes in sums.items():
        scores = changes[:, :, : port.upstream] @ slopes.to(changes.device).mT
        block = totals[:, : port.upstream, port.receivers.start : port.receivers.stop]
        block.index_add_(0, positions, scores.flatten(0, 1).cpu())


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
        found = dict(zip(points, gradients(scores, list(points.values())), strict=True))
    for port in wiring.ports:
        if port.kind == "logits":
            yield port, found[wiring.end].float()[:, :, None]
            continue
        if port.kind == "mlp":
            normed = found[port].float()[:, :, None]
        else:
            parts = (
                (
                    found[Site(letter, port.layer)].float(),
                    wiring.reading_weights(port.layer, letter),
                )
                for letter in wiring.heads
            )
            normed = torch.cat([torch.einsum("bche,hde->bchd", *part) for part in parts], 2)
        copies = tracked(wiring.stream(port, seen)[:, :, None].expand_as(normed))
        with torch.enable_grad():
            [slopes] = torch.autograd.grad(wiring.normed(port, copies), copies, normed)
        yield port, slopes
