"""Edit each head, sublayer or token in turn, and score every example under each edit."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from lens_binding.engine.batching import batches, longest_first
from lens_binding.engine.capture import capture
from lens_binding.engine.engine import Engine
from lens_binding.engine.first_order import first_order
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.placement import Placed, Token, number
from lens_binding.engine.rerun import Rerun, gradient_batches
from lens_binding.engine.scan import scan
from lens_binding.errors import LensError, unknown
from lens_binding.recipes.edits import Edit, Patch, Zero
from lens_binding.recipes.site import Site
from lens_binding.stimuli.alignment import differing_partners, partners
from lens_binding.stimuli.pairs import Align
from lens_binding.stimuli.prompt import Prompt

HOOKS = {"head": "z", "attn": "attn_out", "mlp": "mlp_out", "resid": "resid_pre"}
HOOKS |= {name: name for name in ("q", "k", "v", "pattern")}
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
    screen: int | None = None
    """If given, only so many cells are measured, and the rest are estimated."""

    def __post_init__(self) -> None:
        if self.over not in HOOKS:
            raise unknown("value of `over`", self.over, HOOKS)
        if self.edit not in EDITS:
            raise unknown("edit", self.edit, EDITS)
        if not self.layers:
            raise LensError("There are no layers to sweep. Give at least one.")
        if self.screen is not None and self.screen < 0:
            raise LensError(f"screen is {self.screen}. Give how many cells to verify, 0 or more.")
        if self.over == "pattern" and self.edit != "patch":
            raise LensError("Patterns can only be patched. To ablate a head, use over='head'.")
        for clean, prompt in zip(self.clean, self.prompts, strict=True):
            if self.over == "pattern" and len(clean) != len(prompt):
                raise LensError(f"A pattern of {clean} does not fit {prompt}. Use one length.")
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
        if self.screen is not None and scoring.metric == "kl" and self.edit != "patch":
            raise LensError("KL has no gradient at the unedited run. Screen with another metric.")
        lengths = np.array([len(prompt) for prompt in self.prompts])
        axes: dict[str, Sequence[int]] = {"example": range(len(lengths)), "layer": self.layers}
        if self.sites[0].has_heads:
            axes["head"] = range(engine.adapter.n_heads_at(self.sites[0]))
        if self.by_position:
            axes["position"] = range(lengths.max())
        values = np.empty([len(axis) for axis in axes.values()], dtype=np.float32)
        baseline = np.empty(len(lengths), dtype=np.float32)
        means = self._means(engine) if self.edit.endswith("mean") else []

        exact = np.full(values.shape[1:], self.screen is None)
        if self.screen is not None:
            self._estimate(
                engine.counting(0.5 if self.screen else 1), scoring, means, values, baseline
            )
            exact.flat[np.argsort(-abs(values.mean(0)), axis=None)[: self.screen]] = True
            values += baseline.reshape(-1, *[1] * exact.ndim)
            engine = engine.counting(0.5)
        for examples in self._chunks(engine) if exact.any() else ():
            variants = [(), *self._variants(engine, examples, means, np.argwhere(exact).tolist())]
            prompts = [self.prompts[i] for i in examples]
            scores = scan(engine, prompts, variants, scoring.scorer(engine, examples)).numpy()
            if scores.ndim > 2:
                raise LensError("A sweep's metric gives one number a row. For more, use lens.scan.")
            for example, row in zip(examples, scores, strict=True):
                baseline[example], values[example][exact] = row[0], row[1:]
        for row, length in zip(values, lengths, strict=True) if self.by_position else ():
            row[..., length:] = np.nan

        coords: dict[str, Any] = {name: list(axis) for name, axis in axes.items()}
        coords["baseline"] = "example", baseline
        if self.screen is not None:
            coords["exact"] = list(axes)[1:], exact
        metric = scoring.metric if isinstance(scoring.metric, str) else "metric"
        attributes = {"over": self.over, "edit": self.edit}
        return xr.DataArray(values, coords, list(axes), metric, attributes)

    def _estimate(
        self,
        engine: Engine,
        scoring: Scoring,
        means: list[Tensor],
        effects: np.ndarray,
        baseline: np.ndarray,
    ) -> None:
        """Fill in every cell's effect to first order, from one backward pass."""
        engine = engine.suited_to(set(self.sites))
        starts = [
            min((target for _, target in self._matched(i)), default=len(prompt) - 1)
            for i, prompt in enumerate(self.prompts)
        ]

        def work(engine: Engine, examples: list[int]) -> tuple[Tensor, Tensor]:
            tokens, donors = self._donors(engine, examples, means)
            edits = [Placed(s, _edit(d), tokens) for s, d in zip(self.sites, donors, strict=True)]
            rerun = Rerun(engine, scoring, examples, starts)
            scores, found = first_order(rerun, edits, longest)
            return scores, found if self.by_position else found.sum(-1)

        longest = max(map(len, self.prompts))
        for examples, found in gradient_batches(engine, scoring, starts, 2 * len(self.sites), work):
            baseline[examples], effects[examples] = found

    def _chunks(self, engine: Engine) -> Iterator[list[int]]:
        """A few pairs fill many steps, so taking more at once would only cost memory."""
        budget, ranks = engine.budget, engine.ranks
        lengths = [max(map(len, pair)) for pair in zip(self.clean, self.prompts, strict=True)]

        def capacity(length: int) -> int:
            own = min(budget.rows_kept(length), max(1, budget.step_tokens // 64))
            return min(ranks.gather(own, self.prompts[0]))  # each has its own free memory

        return batches(lengths, longest_first(lengths), capacity, True)

    def _variants(
        self, engine: Engine, examples: list[int], means: list[Tensor], cells: list[list[int]]
    ) -> Iterator[list[Placed]]:
        """A cell is an index among the layers and then, if there are any, a head and a token."""
        tokens, donors = self._donors(engine, examples, means)
        sites, by_position = self.sites, [{t.position: [t] for t in row} for row in tokens]
        for layer, *rest in cells:
            site, donor = sites[layer], donors[layer]
            if site.has_heads:
                site = Site(site.hook, heads=rest[0])
                donor = None if donor is None else donor[:, rest[0]]
            chosen = [row.get(rest[-1], []) for row in by_position] if self.by_position else tokens
            yield [Placed(site, _edit(donor), chosen)]

    def _matched(self, example: int) -> list[tuple[int, int]]:
        """(source, target) for each token to edit. An ablation's source is a mean's slot."""
        chosen = self.chosen[example]
        if self.edit != "patch":
            return [(self._mean_slot(position), position) for position in sorted(chosen)]
        return differing_partners(self.clean[example], self.prompts[example], self.align, chosen)

    def _donors(
        self, engine: Engine, examples: list[int], means: list[Tensor]
    ) -> tuple[list[list[Token]], Sequence[Tensor | None]]:
        """The tokens to edit, and for each layer the activations that their slots point into."""
        matched = [self._matched(example) for example in examples]
        if self.edit != "patch":
            tokens = [[Token(target, slot) for slot, target in row] for row in matched]
            return tokens, means or [None] * len(self.sites)
        sources, targets = (
            number([pair[side] for pair in row] for row in matched) for side in (0, 1)
        )
        reads = [Placed(site, None, sources) for site in self.sites]
        return targets, capture(engine.quiet(), [self.clean[i] for i in examples], reads)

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
            captured = capture(engine.quiet(), prompts, reads, to_cpu=True)
            sums = sums or [torch.zeros(len(counts), *c.shape[1:]).double() for c in captured]
            for total, activations in zip(sums, captured, strict=True):
                total.index_add_(0, slots, activations.double())
            counts += slots.bincount(minlength=len(counts))
        return [total / counts.view(-1, *[1] * (total.ndim - 1)) for total in sums]


def _edit(donor: Tensor | None) -> Edit:
    return Zero() if donor is None else Patch(donor)
