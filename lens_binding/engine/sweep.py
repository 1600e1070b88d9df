"""Edit each head, sublayer or token in turn, and score every example under each edit."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from lens_binding.engine.batching import batches
from lens_binding.engine.capture import capture
from lens_binding.engine.engine import Engine, Shortcut
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.placement import Placed, Token, number
from lens_binding.engine.scan import scan
from lens_binding.errors import LensError, unknown
from lens_binding.recipes.edits import Patch, Zero
from lens_binding.recipes.site import Site
from lens_binding.stimuli.alignment import first_difference, partners
from lens_binding.stimuli.pairs import Align
from lens_binding.stimuli.prompt import Prompt

HOOKS = {"head": "z", "attn": "attn_out", "mlp": "mlp_out", "resid": "resid_pre"}
HOOKS |= {name: name for name in "qkv"}
EDITS = ("patch", "zero", "mean", "position_mean")


@dataclass(frozen=True)
class Sweep:
    over: str
    by_position: bool
    edit: str
    layers: Sequence[int]
    clean: Sequence[Prompt]
    prompts: Sequence[Prompt]
    """The prompts that are run: the corrupt ones when patching, and else the clean ones."""
    align: Align
    chosen: Sequence[Collection[int]]
    """The tokens of each prompt that may be edited."""

    def __post_init__(self) -> None:
        if self.over not in HOOKS:
            raise unknown("value of `over`", self.over, HOOKS)
        if self.edit not in EDITS:
            raise unknown("edit", self.edit, EDITS)
        if not self.layers:
            raise LensError("There are no layers to sweep. Give at least one.")
        for clean, prompt in zip(self.clean, self.prompts, strict=True):
            partners(clean, prompt, self.align)
            if self.edit == "position_mean" and len(prompt) != len(self.prompts[0]):
                raise LensError(
                    f"{prompt} has {len(prompt)} tokens and {self.prompts[0]} has "
                    f"{len(self.prompts[0])}, so positions cannot be averaged. Use edit='mean'."
                )

    @property
    def sites(self) -> list[Site]:
        return [Site(HOOKS[self.over], layer) for layer in self.layers]

    def run(self, engine: Engine, scoring: Scoring) -> xr.DataArray:
        for site in self.sites:
            engine.adapter.check(site)
        lengths = np.array([len(prompt) for prompt in self.prompts])
        axes: dict[str, Sequence[int]] = {"example": range(len(lengths)), "layer": self.layers}
        if self.sites[0].has_heads:
            axes["head"] = range(engine.adapter.n_heads_at(self.sites[0]))
        if self.by_position:
            axes["position"] = range(lengths.max())
        values = np.full([len(axis) for axis in axes.values()], np.nan, dtype=np.float32)
        baseline = np.empty(len(lengths), dtype=np.float32)

        heads: Sequence[int | None] = [*axes.get("head", ())] or [None]
        means = self._means(engine) if self.edit.endswith("mean") else []
        for examples in self._chunks(engine):
            longest = int(lengths[examples].max())
            variants = [(), *self._variants(engine, examples, means, heads, longest)]
            prompts = [self.prompts[i] for i in examples]
            scores = scan(engine, prompts, variants, scoring.scorer(engine, examples)).numpy()
            if scores.ndim > 2:
                raise LensError("A sweep's metric gives one number a row. For more, use lens.scan.")
            baseline[examples] = scores[:, 0]
            if self.by_position:
                cells = scores[:, 1:].reshape(len(examples), *values.shape[1:-1], longest)
                for example, row in zip(examples, cells, strict=True):
                    values[example, ..., : lengths[example]] = row[..., : lengths[example]]
            else:
                values[examples] = scores[:, 1:].reshape(len(examples), *values.shape[1:])

        coords = {name: list(axis) for name, axis in axes.items()}
        metric = scoring.metric if isinstance(scoring.metric, str) else "metric"
        array = xr.DataArray(
            values, coords, list(axes), metric, {"over": self.over, "edit": self.edit}
        )
        return array.assign_coords(baseline=("example", baseline))

    def _chunks(self, engine: Engine) -> Iterator[list[int]]:
        """A few pairs fill many steps, so taking more at once would only cost memory."""
        budget = engine.budget
        lengths = [max(map(len, pair)) for pair in zip(self.clean, self.prompts, strict=True)]
        return batches(lengths, lambda n: min(budget.rows_kept(n), budget.step_tokens // 64), True)

    def _variants(
        self,
        engine: Engine,
        examples: list[int],
        means: list[Tensor],
        heads: Sequence[int | None],
        longest: int,
    ) -> Iterator[list[Placed]]:
        tokens, donors = self._donors(engine, examples, means)
        choices = [tokens]
        if self.by_position:
            by_position = [{token.position: [token] for token in row} for row in tokens]
            choices = [[row.get(p, []) for row in by_position] for p in range(longest)]
        for (site, donor), head in itertools.product(zip(self.sites, donors, strict=True), heads):
            edit = Zero() if donor is None else Patch(donor if head is None else donor[:, head])
            cell = Site(site.hook, heads=head)
            yield from ([Placed(cell, edit, chosen)] for chosen in choices)

    def _donors(
        self, engine: Engine, examples: list[int], means: list[Tensor]
    ) -> tuple[list[list[Token]], Sequence[Tensor | None]]:
        """The tokens to edit, and for each layer the activations that their slots point into."""
        clean = [self.clean[i] for i in examples]
        if self.edit != "patch":
            tokens = [
                [Token(p, self._mean_slot(p)) for p in sorted(self.chosen[i])] for i in examples
            ]
            return tokens, means or [None] * len(self.sites)
        sources, targets = [], []
        for example, source in zip(examples, clean, strict=True):
            target = self.prompts[example]
            # Before the prompts first differ, a patch would write what is there already.
            start = first_difference(source, target) if engine.may(Shortcut.PREFIX) else 0
            matched = [
                pair
                for pair in partners(source, target, self.align)
                if pair[1] >= start and pair[1] in self.chosen[example]
            ]
            sources.append([position for position, _ in matched])
            targets.append([position for _, position in matched])
        reads = [Placed(site, None, number(sources)) for site in self.sites]
        return number(targets), capture(engine.quiet(), clean, reads)

    def _mean_slot(self, position: int) -> int:
        """The first token's activations are outliers, so even the pooled mean keeps them apart."""
        return position if self.edit == "position_mean" else min(position, 1)

    def _means(self, engine: Engine) -> list[Tensor]:
        counts = torch.zeros(1 + self._mean_slot(max(map(len, self.clean)) - 1))
        sums: list[Tensor] = []
        for examples in self._chunks(engine):
            prompts = [self.clean[i] for i in examples]
            tokens = number(range(len(prompt)) for prompt in prompts)
            slots = torch.tensor([self._mean_slot(t.position) for row in tokens for t in row])
            reads = [Placed(site, None, tokens) for site in self.sites]
            captured = capture(engine.quiet(), prompts, reads, device=torch.device("cpu"))
            sums = sums or [torch.zeros(len(counts), *c.shape[1:]).double() for c in captured]
            for total, activations in zip(sums, captured, strict=True):
                total.index_add_(0, slots, activations.double())
            counts += slots.bincount(minlength=len(counts))
        return [total / counts.view(-1, *[1] * (total.ndim - 1)) for total in sums]
