"""One batch, run again and again under hooks, with gradients if they are wanted.

The tokens before the first that a hook can change are computed once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.batching import pad
from lens_binding.engine.engine import Engine, Found, Logits, Shortcut
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.placement import Row, tokens_second
from lens_binding.errors import LensError
from lens_binding.model.adapter import Hook
from lens_binding.model.passes import Recording
from lens_binding.model.wiring import START
from lens_binding.recipes.site import Site

Scores = Float[Tensor, " example"]
Hooks = Mapping[Site, Hook]


def gradient_batches(
    engine: Engine,
    scoring: Scoring,
    starts: Sequence[int],
    copies: int,
    work: Callable[[Engine, list[int]], Found],
) -> Iterator[tuple[list[int], Found]]:
    """Work on as many examples as fit, if each token keeps `copies` residual vectors."""
    lengths, widest, texts = [], 1, 1
    for example, start in enumerate(starts):
        endings = scoring.endings(example)
        lengths.append(len(scoring.prompts[example]) + max(map(len, endings)))
        widest = max(widest, lengths[-1] - start * engine.may(Shortcut.PREFIX))
        texts = max(texts, len(endings))

    def capacity(length: int) -> int:
        rows = engine.budget.rows_with_gradients(length, min(length, widest), copies)
        return max(1, rows // texts)

    def counted(engine: Engine, examples: list[int]) -> Found:
        found = work(engine, examples)
        engine.advance(float(len(examples)))
        return found

    return engine.each_batch(lengths, capacity, counted, (scoring.prompts, starts, copies))


class Rerun:
    def __init__(
        self,
        engine: Engine,
        scoring: Scoring,
        examples: Sequence[int],
        starts: Sequence[int],
        watched: Iterable[Site] = (),
    ) -> None:
        """`starts` has every prompt's first token to recompute. The watched sites are `seen`."""
        self.engine = replace(engine, shortcuts=engine.shortcuts - {Shortcut.LAST_BLOCK})
        self.scorer = scoring.scorer(engine, examples)
        prompts, readings = [scoring.prompts[i] for i in examples], self.scorer.readings
        texts = [prompts[i].ids + ending for i, ending in readings]
        if len(set(map(len, texts))) > 1 and not engine.may(Shortcut.PADDING):
            raise LensError(
                f"The answers of {prompts[0]} differ in length, and padding is off here. Give "
                "answers of one length."
            )
        self.rows = [Row(i, len(prompts[i]), len(prompts[i]) + len(e), ()) for i, e in readings]
        self.batch = pad(texts, engine.adapter.device)
        self.tail = 1 + max(len(ending) for _, ending in readings)
        self.width = length = self.batch.tokens.shape[1]
        if engine.may(Shortcut.PREFIX):
            self.width = max(self.tail, *(r.end - starts[examples[r.example]] for r in self.rows))
        self.cut = length - self.width
        self.recording = Recording(engine.adapter, {0}, keep_keys=True)
        self.seen: dict[Site, Tensor] = {}
        named = {site.hook: hook for site, hook in self.keeping(watched, self.seen).items()}
        if named or self.cut:
            with torch.no_grad(), self.recording.listening() if self.cut else nullcontext():
                self.engine.forward(self.batch, named, self.tail)

    @property
    def examples(self) -> Tensor:
        """Each row's example, among this batch's."""
        return torch.tensor([row.example for row in self.rows])

    def by_example(self, by_row: Tensor) -> Tensor:
        totals = by_row.new_zeros(self.rows[-1].example + 1, *by_row.shape[1:])
        return totals.index_add_(0, self.examples, by_row)

    @property
    def positions(self) -> Tensor:
        """(row, column): its token in the prompt. An answer's tokens count as the last one."""
        ends, lengths = torch.tensor([(row.end, row.prompt_length) for row in self.rows]).T
        columns = ends[:, None] + torch.arange(-self.width, 0)
        return columns.clamp(min=0).minimum(lengths[:, None] - 1)

    def keeping(self, sites: Iterable[Site], seen: dict[Site, Tensor]) -> dict[Site, Hook]:
        """Hooks that put each site's recomputed tokens in `seen`, on the gradient's path."""

        def keeper(site: Site) -> Hook:
            def keep(activation: Tensor) -> Tensor | None:
                if activation.requires_grad:
                    seen[site] = activation.view_as(activation)
                    return seen[site]
                recomputed = tokens_second(site, activation)[:, -self.width :]
                seen[site] = recomputed.to(self.engine.adapter.device, copy=True)
                return None

            return keep

        return {site: keeper(site) for site in sites}

    def run(self, hooks: Hooks, embed: Callable[[Tensor], Tensor]) -> Scores:
        """`embed` makes what the first block is given, from the prompts' own embeddings."""

        def start(own: Tensor) -> Tensor:
            given = embed(own).to(own)
            changed = hooks[START](given) if START in hooks else None
            return given if changed is None else changed

        named = {site.hook: hook for site, hook in hooks.items()} | {START.hook: start}
        if not self.cut:
            return self.score(self.engine.forward(self.batch, named, self.tail))
        residual, rows = self.recording.residuals[0][:, self.cut :], torch.arange(len(self.rows))
        with self.engine.running(named):
            for layer in range(self.engine.adapter.shape.n_layers):
                residual = self.recording.replay(layer, residual, rows, self.cut)
        return self.score(Logits(self.engine.adapter, residual[:, -self.tail :], unembedded=False))

    def score(self, logits: Logits) -> Scores:
        parts = self.scorer.read(logits, torch.arange(len(self.rows))).cpu()
        scores = self.scorer.merge(parts[:, None])[:, 0]
        if scores.ndim > 1:
            raise LensError("This needs a metric that gives one number a row.")
        return scores


def tracked(embeddings: Tensor) -> Tensor:
    return embeddings.detach().requires_grad_()


def gradients(scores: Scores, of: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not scores.requires_grad:
        raise LensError("The metric has no gradient. Write it in differentiable torch operations.")
    return torch.autograd.grad(scores, of, torch.ones_like(scores), materialize_grads=True)
