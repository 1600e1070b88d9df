"""Read activations: one pass for any number of sites, keeping only the chosen tokens."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lens_binding.engine.batching import batches, pad
from lens_binding.engine.engine import Engine, Shortcut
from lens_binding.engine.placement import Placed, Row, Selection, Variant, edit_hooks, tokens_second
from lens_binding.model.adapter import Hook
from lens_binding.model.passes import run_through
from lens_binding.stimuli.prompt import Prompt


def capture(
    engine: Engine,
    prompts: Sequence[Prompt],
    reads: Sequence[Placed],
    edits: Variant = (),
    device: torch.device | None = None,
    *,
    before_edits: bool = False,
) -> list[Tensor]:
    """For each read, a (token, ...) tensor on `device`, or else where the activation was.

    A site that is both edited and read is read after its edit, unless `before_edits` is set.
    """
    engine = engine.suited_to({placed.site for placed in (*reads, *edits)})
    adapter, stops_early = engine.adapter, engine.may(Shortcut.EARLY_STOP)
    last_layer = max(read.site.layer or 0 for read in reads)
    if stops_early:
        edits = [edit for edit in edits if (edit.site.layer or 0) <= last_layer]
    lengths = [len(prompt) for prompt in prompts]
    distinct = {id(read.tokens): read for read in reads}
    if engine.may(Shortcut.PREFIX) and not any(read.site.is_attention for read in reads):
        lengths = [_last_needed(distinct.values(), example) + 1 for example in range(len(prompts))]
    stores = [_Store(read, max(lengths), device) for read in reads]

    def capacity(length: int) -> int:
        return engine.budget.rows_per_step(length, length, 0 if stops_early else length)

    for examples in batches(lengths, capacity, engine.may(Shortcut.PADDING)):
        rows = [Row(i, len(prompts[i]), lengths[i], edits) for i in examples]
        hooks = edit_hooks(rows)
        selections = {key: Selection(read, enumerate(rows)) for key, read in distinct.items()}
        for store in stores:
            name, cells = store.read.site.hook, selections[id(store.read.tokens)]
            hooks[name] = store.reader(cells.moved_to(store.read), hooks.get(name), before_edits)
        batch = pad([prompts[i].ids[: lengths[i]] for i in examples], adapter.device)
        with engine.running(hooks):
            if stops_early:
                run_through(adapter, last_layer, *batch)
            else:
                adapter.forward(*batch)
        engine.advance(float(len(examples)))
    return [store.values for store in stores]


def _last_needed(reads: Iterable[Placed], example: int) -> int:
    return max((token.position for read in reads for token in read.tokens[example]), default=0)


class _Store:
    """One read's output, allocated at the first batch and filled in as the rest pass."""

    def __init__(self, read: Placed, longest: int, device: torch.device | None) -> None:
        self.read, self.longest, self.device = read, longest, device
        self.values = torch.empty(0)

    def reader(self, selection: Selection, edit: Hook | None, before_edit: bool) -> Hook:
        def read(activation: Tensor) -> None:
            seen = tokens_second(self.read.site, activation)
            index, slots = selection.index(seen)
            self._keep(seen[index], slots)

        def read_and_edit(activation: Tensor) -> Tensor:
            for step in (read, edit) if before_edit else (edit, read):
                changed = step(activation) if step else None
                activation = activation if changed is None else changed
            return activation

        return read_and_edit

    def _keep(self, chosen: Tensor, slots: Tensor) -> None:
        site, width = self.read.site, chosen.shape[-1]
        if self.values.ndim == 1:
            count = sum(map(len, self.read.tokens))
            shape = (count, *chosen.shape[1:-1], self.longest if site.is_attention else width)
            absent = -torch.inf if site.kind == "attn_scores" else 0.0
            self.values = chosen.new_full(shape, absent, device=self.device)
        self.values[slots, ..., :width] = chosen.to(self.values.device)
