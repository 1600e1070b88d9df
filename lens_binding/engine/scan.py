"""Score many edited variants of the same prompts.

Each batch of prompts runs once unedited, and is recorded. A variant then recomputes only what its
edits can reach: the layers from its first edit up, and the tokens from its first edit on. Variants
that start at different layers share a step, each joining the batch at its own layer.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.batching import pad
from lens_binding.engine.engine import Engine, Logits, Shortcut
from lens_binding.engine.placement import Row, Variant, edit_hooks
from lens_binding.engine.scoring import Scorer
from lens_binding.model.passes import Recording, projecting_once
from lens_binding.stimuli.prompt import Prompt

VARIANTS_A_ROUND = 128  # after which the processes hear from each other


class Job(NamedTuple):
    """One variant of one text."""

    layer: int
    """The first edited layer."""
    edits_input: bool
    """Whether it edits what that layer's attention is given."""
    width: int
    """How many of the text's last tokens must be computed."""
    text: int
    """Its index among the batch's texts."""
    variant: int
    row: Row


def scan(
    engine: Engine, prompts: Sequence[Prompt], variants: Sequence[Variant], scorer: Scorer
) -> Float[Tensor, "example variant *value"]:
    engine = engine.suited_to({placed.site for variant in variants for placed in variant})
    if engine.ranks.count > 1 and len(variants) >= max(len(prompts), 4 * engine.ranks.count):
        return _sharing_variants(engine, prompts, variants, scorer)
    replays = engine.may(Shortcut.RESUME) and len(variants) > 1
    lengths = [len(prompts[example]) + len(ending) for example, ending in scorer.readings]
    longest_tail = 1 + max(len(reading.ending) for reading in scorer.readings)

    def capacity(length: int) -> int:
        rows = _rows_per_step(engine, scorer, length, length, longest_tail)
        return min(rows, engine.budget.rows_kept(length)) if replays else rows

    def work(engine: Engine, readings: list[int]) -> Tensor:
        return _BatchScan(engine, prompts, scorer, readings, replays).run(variants)

    parts, job = torch.empty(0), (prompts, len(variants))
    for readings, scores in engine.each_batch(lengths, capacity, work, job, repeated=replays):
        if parts.ndim == 1:
            parts = scores.new_empty((len(lengths), *scores.shape[1:]))
        parts[readings] = scores
    return scorer.merge(parts)


def _sharing_variants(
    engine: Engine, prompts: Sequence[Prompt], variants: Sequence[Variant], scorer: Scorer
) -> Tensor:
    """Every process runs all of the prompts, under its own share of the variants.

    Each repeats the unedited pass, so this suits only many variants.
    """
    own = engine.ranks.share(range(len(variants)))
    rounds = np.array_split(own, 1 + len(own) // VARIANTS_A_ROUND)
    parts = (
        (
            some,
            scan(
                engine.alone().counting(1 / len(rounds)),
                prompts,
                [variants[i] for i in some],
                scorer,
            ),
        )
        for some in rounds
    )
    indices, scores = zip(*engine.ranks.pool(parts, (prompts, len(variants))), strict=True)
    return torch.cat(scores, 1)[:, np.concatenate(indices).argsort()]


def _rows_per_step(engine: Engine, scorer: Scorer, length: int, width: int, tail: int) -> int:
    unembedded = tail * scorer.needs_all_logits if engine.may(Shortcut.UNEMBED) else length
    return engine.budget.rows_per_step(length, width, unembedded)


class _BatchScan:
    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        scorer: Scorer,
        readings: list[int],
        replays: bool,
    ) -> None:
        self.engine, self.scorer, self.replays = engine, scorer, replays
        self.readings = torch.tensor(readings)
        chosen = [scorer.readings[index] for index in readings]
        self.texts = [prompts[example].ids + ending for example, ending in chosen]
        self.rows = [
            Row(example, len(prompts[example]), len(text), ())
            for (example, _), text in zip(chosen, self.texts, strict=True)
        ]
        self.length = max(map(len, self.texts))
        self.tail = 1 + max(len(ending) for _, ending in chosen)
        self.share = len(readings) / len(scorer.readings) * len(prompts)

    def run(self, variants: Sequence[Variant]) -> Float[Tensor, "text variant *part"]:
        jobs = list(self._jobs(variants))
        recording = None
        if self.replays and jobs:
            keep_keys = any(job.width < self.length for job in jobs)
            recording = Recording(self.engine.adapter, {job.layer for job in jobs}, keep_keys)

        scores = torch.empty(0)
        if recording or len(jobs) < len(self.texts) * len(variants):
            # Where a variant edits nothing, the unedited score stands.
            unedited = self._unedited(recording)
            scores = unedited[:, None].repeat_interleave(len(variants), dim=1)
        for step in self._steps(jobs):
            texts = torch.tensor([job.text for job in step])
            logits = self._replay(recording, step, texts) if recording else self._forward(step)
            values = self.scorer.read(logits, self.readings[texts]).cpu()
            if scores.ndim == 1:
                scores = values.new_empty((len(self.texts), len(variants), *values.shape[1:]))
            scores[texts, [job.variant for job in step]] = values
            self.engine.advance(self.share * len(step) / len(jobs))
        if not jobs:
            self.engine.advance(self.share)
        return scores

    def _jobs(self, variants: Sequence[Variant]) -> Iterator[Job]:
        shares_prefix = self.replays and self.engine.may(Shortcut.PREFIX)
        for index, variant in enumerate(variants):
            layer = min((placed.site.layer or 0 for placed in variant), default=0)
            edits_input = any(p.site.layer == layer and p.site.precedes_attention for p in variant)
            for text, row in enumerate(self.rows):
                edited = [token.position for placed in variant for token in row.chosen(placed)]
                if edited:
                    width = max(row.end - min(edited), self.tail) if shares_prefix else self.length
                    yield Job(layer, edits_input, width, text, index, row._replace(variant=variant))

    def _steps(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Batches of like width. One that is too small to be efficient takes narrower jobs too."""
        step: list[Job] = []
        width = limit = 0
        for job in sorted(jobs, key=lambda job: (-job.width, job.layer)):
            efficient = len(step) * width >= self.engine.budget.step_tokens // 4
            if step and (len(step) == limit or (job.width < width and efficient)):
                yield sorted(step, key=lambda job: job.layer)
                step = []
            if not step:
                width = job.width
                limit = _rows_per_step(self.engine, self.scorer, self.length, width, self.tail)
            step.append(job)
        if step:
            yield sorted(step, key=lambda job: job.layer)

    def _unedited(self, recording: Recording | None) -> Float[Tensor, "text *part"]:
        with recording.listening() if recording else nullcontext():
            logits = self.engine.forward(pad(self.texts, self.engine.adapter.device), {}, self.tail)
        return self.scorer.read(logits, self.readings).cpu()

    def _forward(self, step: list[Job]) -> Logits:
        batch = pad([self.texts[job.text] for job in step], self.engine.adapter.device)
        tail = min(self.tail, batch.tokens.shape[1])
        return self.engine.forward(batch, edit_hooks([job.row for job in step]), tail)

    def _replay(self, recording: Recording, step: list[Job], texts: Tensor) -> Logits:
        adapter, shares = self.engine.adapter, self.engine.may(Shortcut.SHARED_QKV)
        cut = self.length - max(job.width for job in step)
        entry_layers = [job.layer for job in step]
        residual = recording.residuals[entry_layers[0]][:0, cut:]
        with self.engine.running(edit_hooks([job.row for job in step]), self.tail):
            for layer in range(entry_layers[0], adapter.shape.n_layers):
                running = bisect_right(entry_layers, layer)
                if running > len(residual):
                    joining = recording.residuals[layer][:, cut:][texts[len(residual) : running]]
                    residual = torch.cat([residual.to(joining), joining])
                twins = [_twin(job, row, layer) for row, job in enumerate(step[:running])]
                with (
                    projecting_once(adapter, layer, torch.tensor(twins))
                    if shares
                    else nullcontext()
                ):
                    residual = recording.replay(layer, residual, texts[:running], cut)
        return Logits(adapter, residual[:, -self.tail :], unembedded=False)


def _twin(job: Job, row: int, layer: int) -> int:
    """A label that rows share only if the attention at `layer` gets the same input from them."""
    return job.text if job.layer == layer and not job.edits_input else -1 - row
