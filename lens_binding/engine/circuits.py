"""Run a circuit: the clean prompt, with every edge outside it carrying its corrupt value."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.edges import PairBatch, pair_batches
from lens_binding.engine.engine import Engine
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.rerun import Scores
from lens_binding.errors import LensError, first_line
from lens_binding.model.adapter import Hook
from lens_binding.model.wiring import Port, Wiring
from lens_binding.recipes.site import Site
from lens_binding.stimuli.prompt import Prompt

Mask = Float[Tensor, "sender receiver"]
"""How much of each edge is kept."""

TOLERANCE = {2: 0.2, 4: 2e-3, 8: 2e-3}  # of the stream's change, by bytes per number


def score_circuits(
    engine: Engine, wiring: Wiring, scoring: Scoring, masks: Sequence[Tensor]
) -> Float[Tensor, "example circuit"]:
    def work(batch: PairBatch) -> Tensor:
        return torch.stack([CircuitRun(batch, mask.float()).scores() for mask in masks], 1)

    scores = torch.empty(len(scoring.prompts), len(masks))
    for examples, found in pair_batches(engine, wiring, scoring, work) if masks else ():
        scores[examples] = found
    return scores


class CircuitRun:
    """Each receiver is given the corrupt stream, and the changes of the senders that it keeps."""

    def __init__(self, batch: PairBatch, mask: Mask) -> None:
        self.batch, self.wiring, self.mask = batch, batch.wiring, mask.to(batch.corrupt_outputs)
        self.seen: dict[Site, Tensor] = {}
        self.changes: list[Float[Tensor, "_sender flat"]] = []
        rows, columns, senders, width = batch.corrupt_outputs.shape
        self.held = batch.corrupt_outputs.new_empty(senders, rows * columns * width)
        """The same changes side by side, outside autograd."""
        self.steps: dict[str, Tensor] = {}

    def scores(self) -> Scores:
        wiring, batch = self.wiring, self.batch
        hooks = batch.rerun.keeping([Site("attn_out", n) for n in wiring.layers], self.seen)
        for port in wiring.ports:
            hooks |= self._hooks(port)
        self._send(batch.clean_embeddings[:, :, None])
        with wiring.at_mlp_inputs(self._feed):
            return batch.run_clean(hooks)

    def _hooks(self, port: Port) -> dict[Site, Hook]:
        hooks: dict[str, Callable[[Port, Tensor], Tensor | None]]
        if port.kind == "attn":
            hooks = {letter: partial(self._project, letter) for letter in self.wiring.heads}
            hooks |= {"resid_pre": self._enter, "z": self._send_heads}
        elif port.kind == "mlp":
            hooks = {"mlp_out": lambda port, output: self._send(output[:, :, None])}
        else:
            hooks = {"resid_post": lambda port, live: self.inputs(port)[0].to(live)}
        return {Site(name, port.layer): partial(hook, port) for name, hook in hooks.items()}

    def inputs(self, port: Port) -> Float[Tensor, "receiver row column d_model"]:
        corrupt = self.wiring.stream(port, self.batch.rerun.seen)
        kept = self.mask[: port.upstream, port.receivers.start : port.receivers.stop].T
        return _Mixture.apply(corrupt, kept, self.held[: port.upstream], *self.changes)

    def _normed(self, port: Port) -> tuple[Tensor, Tensor]:
        """After the norm: what these receivers should get, and what the model gives them all."""
        live = self.wiring.stream(port, self.seen)
        return self.wiring.normed(port, self.inputs(port)), self.wiring.normed(port, live)

    def _feed(self, port: Port, given: Tensor) -> Tensor:
        [wanted], live = self._normed(port)
        return self.wiring.here(given) + (wanted - live)

    def _enter(self, port: Port, stream: Tensor) -> None:
        self.seen[Site("resid_pre", port.layer)] = stream
        wanted, live = self._normed(port)
        parts = wanted.split(list(self.wiring.heads.values()))
        for letter, own in zip(self.wiring.heads, parts, strict=True):
            weights = self.wiring.reading_weights(port.layer, letter)
            # Projected first, since a head is far narrower than the stream.
            given = (live @ weights.movedim(0, 1).flatten(1)).unflatten(-1, (len(own), -1))
            self.steps[letter] = torch.einsum("hbcd,hde->bche", own, weights) - given

    def _project(self, letter: str, port: Port, live: Tensor) -> Tensor:
        return live + self.steps[letter].to(live)

    def _send_heads(self, port: Port, z: Tensor) -> None:
        self._send(self.wiring.head_outputs(port.layer, z))

    def _send(self, outputs: Float[Tensor, "row column sender d_model"]) -> None:
        sent = sum(map(len, self.changes))
        corrupt = self.batch.corrupt_outputs[:, :, sent : sent + outputs.shape[2]]
        self.changes.append((outputs.to(corrupt) - corrupt).movedim(2, 0).flatten(1))
        self.held[sent : sent + outputs.shape[2]] = self.changes[-1].detach()


class _Mixture(torch.autograd.Function):
    """`start + kept @ torch.cat(changes)`, without a new copy of the changes for every port."""

    @staticmethod
    def forward(ctx: Any, start: Tensor, kept: Tensor, held: Tensor, *changes: Tensor) -> Tensor:
        ctx.kept, ctx.held, ctx.sizes = kept, held, list(map(len, changes))
        return (kept @ held).view(-1, *start.shape).add_(start)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        slope = slope.flatten(1)
        # With a parallel residual, the latest changes do not reach this port.
        by_sender = F.pad(ctx.kept, (0, sum(ctx.sizes) - len(ctx.held))).T @ slope
        return None, slope @ ctx.held.T, None, *by_sender.split(ctx.sizes)


def check_wiring(engine: Engine, wiring: Wiring) -> None:
    """Refuse a model whose senders do not add up, or whose receivers read something else."""
    ids = torch.randint(
        engine.adapter.shape.d_vocab, (2, 2), generator=torch.Generator().manual_seed(0)
    )
    ids[1, 0], ids[1, 1] = ids[0, 0], (ids[0, 1] + 1) % engine.adapter.shape.d_vocab
    clean, corrupt = ([Prompt(tuple(row), "check")] for row in ids.tolist())
    scoring = Scoring(lambda logits, examples: logits[:, 0], corrupt, clean, (), ())
    try:
        [(_, batch)] = pair_batches(engine.quiet(), wiring, scoring, lambda batch: batch)
        seen: dict[Site, Tensor] = {}
        batch.run_clean(batch.rerun.keeping(wiring.sites(), seen))
        change = (seen[wiring.end] - batch.rerun.seen[wiring.end]).float()
        unexplained = (wiring.outputs(seen) - batch.corrupt_outputs).sum(2) - change
        cut_off = CircuitRun(batch, torch.zeros(wiring.edges().shape))
        cut_off.scores()
        leaked = torch.cat(cut_off.changes[1:]).sum(0)
    except Exception as error:
        raise LensError(f"This model's edges cannot be traced ({first_line(error)}).") from error
    limit = TOLERANCE[engine.adapter.dtype.itemsize] * change.norm()
    if not max(unexplained.norm(), leaked.norm()) <= limit:
        raise LensError(
            "This model's edges cannot be traced: its heads and MLPs do not simply read the "
            "residual stream through a norm and add to it. Use sweeps, which assume neither."
        )
