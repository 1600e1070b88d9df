"""Read activations: one pass for any number of sites, keeping only the chosen tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lens_binding.engine.batching import pad
from lens_binding.engine.engine import Engine, Shortcut
from lens_binding.engine.outputs import Outputs, Piece
from lens_binding.engine.placement import Placed, Row, Selection, Variant, edit_hooks, tokens_second
from lens_binding.engine.shelf import Shelf, key_of
from lens_binding.model.adapter import Hook
from lens_binding.model.passes import run_through
from lens_binding.stimuli.prompt import Prompt


def capture(
    engine: Engine,
    prompts: Sequence[Prompt],
    reads: Sequence[Placed],
    edits: Variant = (),
    *,
    to_cpu: bool = False,
    before_edits: bool = False,
    shelf: Shelf | None = None,
) -> list[Tensor]:
    """For each read, a (token, ...) tensor on the model's device, or `to_cpu` in full precision.

    A site that is both edited and read is read after its edit, unless `before_edits` is set.
    """
    engine = engine.suited_to({placed.site for placed in (*reads, *edits)})
    passes = _Passes(engine, prompts, reads, edits, before_edits)
    own = passes.pieces(engine, engine.own_share(passes.lengths), None if edits else shelf)
    if engine.ranks.count > 1:
        own = ([piece._replace(values=piece.values.cpu()) for piece in batch] for batch in own)
    outputs = Outputs(reads, max(passes.lengths), None if to_cpu else engine.adapter.device)
    for batch in engine.ranks.pool(own, ([read.site for read in reads], prompts)):
        outputs.fill(batch)
    return [outputs.values[index] for index in range(len(reads))]


class _Passes:
    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        reads: Sequence[Placed],
        edits: Variant,
        before_edits: bool,
    ) -> None:
        self.prompts, self.reads, self.before_edits = prompts, reads, before_edits
        self.stops_early = engine.may(Shortcut.EARLY_STOP)
        self.last_layer = max(read.site.layer or 0 for read in reads)
        needed = [edit for edit in edits if (edit.site.layer or 0) <= self.last_layer]
        self.edits = needed if self.stops_early else edits
        groups = defaultdict(list)
        for index, read in enumerate(reads):
            groups[id(read.tokens)].append(index)
        self.groups = [(reads[indices[0]], indices) for indices in groups.values()]
        """The reads that share their tokens, after the first of them."""
        self.lengths = [len(prompt) for prompt in prompts]
        if engine.may(Shortcut.PREFIX) and not any(read.site.is_attention for read in reads):
            leaders = [first for first, _ in self.groups]
            self.lengths = [_last_needed(leaders, i) + 1 for i in range(len(prompts))]

    def pieces(
        self, engine: Engine, examples: Sequence[int], shelf: Shelf | None
    ) -> Iterator[list[Piece]]:
        """What the shelf has, and then the rest, which is put there a batch at a time."""
        hits = np.zeros(len(self.prompts), int)
        for found, pieces in self._stored(shelf, examples) if shelf else ():
            hits[found] += 1
            yield pieces
        missing = [example for example in examples if hits[example] < len(self.groups)]
        engine.advance(float((len(examples) - len(missing)) * engine.ranks.count))

        def capacity(length: int) -> int:
            return engine.budget.rows_per_step(length, length, 0 if self.stops_early else length)

        for batch, pieces in engine.own_batches(self.lengths, missing, capacity, self._run):
            if shelf:
                self._store(shelf, batch, pieces)
            yield pieces

    def _store(self, shelf: Shelf, examples: list[int], pieces: list[Piece]) -> None:
        for first, indices in self.groups:
            keys = [key_of(self.prompts[i], first.tokens[i]) for i in examples]
            shelf.put(keys, {repr(self.reads[i].site): pieces[i].values for i in indices})

    def _stored(
        self, shelf: Shelf, examples: Sequence[int]
    ) -> Iterator[tuple[list[int], list[Piece]]]:
        for first, indices in self.groups:
            askers = defaultdict(list)
            for example in examples:
                askers[key_of(self.prompts[example], first.tokens[example])].append(example)
            sites = {index: repr(self.reads[index].site) for index in indices}
            for shard in filter(None, shelf.get(list(askers), list(sites.values()))):
                found = {example: own for key, own in shard.items() for example in askers[key]}
                slots = torch.tensor([t.slot for i in found for t in first.tokens[i]]).long()
                pieces = [
                    Piece(index, slots, torch.cat([own[site] for own in found.values()]))
                    for index, site in sites.items()
                ]
                yield list(found), pieces

    def _run(self, engine: Engine, examples: list[int]) -> list[Piece]:
        rows = [Row(i, len(self.prompts[i]), self.lengths[i], self.edits) for i in examples]
        hooks, pieces = edit_hooks(rows), dict[int, Piece]()
        for first, indices in self.groups:
            cells = Selection(first, enumerate(rows))
            for index in indices:
                name = self.reads[index].site.hook
                hooks[name] = self._reader(index, cells, hooks.get(name), pieces)
        texts = [self.prompts[i].ids[: self.lengths[i]] for i in examples]
        batch = pad(texts, engine.adapter.device)
        with engine.running(hooks):
            if self.stops_early:
                run_through(engine.adapter, self.last_layer, *batch)
            else:
                engine.adapter.forward(*batch)
        engine.advance(float(len(examples)))
        return [pieces[index] for index in range(len(self.reads))]

    def _reader(
        self, index: int, cells: Selection, edit: Hook | None, pieces: dict[int, Piece]
    ) -> Hook:
        def read(activation: Tensor) -> None:
            seen = tokens_second(self.reads[index].site, activation)
            chosen, slots = cells.moved_to(self.reads[index]).index(seen)
            pieces[index] = Piece(index, slots, seen[chosen])

        def read_and_edit(activation: Tensor) -> Tensor:
            for step in (read, edit) if self.before_edits else (edit, read):
                changed = step(activation) if step else None
                activation = activation if changed is None else changed
            return activation

        return read_and_edit


def _last_needed(reads: Iterable[Placed], example: int) -> int:
    return max((token.position for read in reads for token in read.tokens[example]), default=0)
