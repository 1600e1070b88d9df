"""An adapter, with the shortcuts that it may take and the memory that it may use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, TypeVar

from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from jaxtyping import Float, Int
from torch import Tensor

from lens_binding.engine.batching import Batch, Budget, batches, longest_first
from lens_binding.engine.ranks import Ranks
from lens_binding.errors import LensError, first_line
from lens_binding.model.adapter import Adapter, Hook
from lens_binding.model.passes import last_block_only_at, run_through
from lens_binding.products import fast_products
from lens_binding.recipes.site import Site

Found = TypeVar("Found")
Capacity = Callable[[int], int]
"""How many rows of this length fit in a batch."""


class Shortcut(StrEnum):
    PADDING = "padding"
    """Batch prompts of different lengths."""
    EARLY_STOP = "early_stop"
    """Stop after the last layer that is read."""
    UNEMBED = "partial_unembed"
    """Unembed only the positions and tokens that are scored."""
    RESUME = "resume"
    """Start an edited run at its first edited layer."""
    PREFIX = "shared_prefix"
    """Start it at its first edited token, reusing the keys and values before that."""
    SHARED_QKV = "shared_qkv"
    """Project once for variants that are alike until an edit inside their first block."""
    LAST_BLOCK = "last_block"
    """Finish the last block only where logits are read."""
    FUSED_GELU = "fused_gelu"
    ONEDNN = "onednn"
    """Multiply matrices with oneDNN, on the processors where that is faster."""
    KV_CACHE = "kv_cache"
    """Generate with the model's cache."""


@dataclass(frozen=True)
class Logits:
    """The logits of a batch's last tokens, unembedded only when and where they are asked for."""

    adapter: Adapter
    state: Float[Tensor, "batch tail width"]
    unembedded: bool

    def all(self) -> Float[Tensor, "batch tail vocab"]:
        return self.state.float() if self.unembedded else self.adapter.logits(self.state)

    def of(self, tokens: Int[Tensor, "batch token"]) -> Float[Tensor, "batch token"]:
        """Some of the logits at the last position."""
        last = self.state[:, -1:]
        if self.unembedded:
            return last[:, 0].gather(1, tokens.to(last.device)).float()
        vocabulary, columns = tokens.unique(return_inverse=True)
        logits = self.adapter.logits(last, vocabulary)[:, 0]
        return logits.gather(1, columns.to(logits.device))


@dataclass(frozen=True)
class Engine:
    adapter: Adapter
    shortcuts: frozenset[Shortcut]
    budget: Budget
    advance: Callable[[float], Any] = lambda prompts: None
    """Told how many more prompts' worth of work is done."""
    ranks: Ranks = field(default_factory=Ranks)
    retries: bool = True
    """Whether it shrinks a batch that runs out of memory. Only the outermost batch can."""

    def may(self, shortcut: Shortcut) -> bool:
        return shortcut in self.shortcuts

    def quiet(self) -> "Engine":
        return replace(self, advance=lambda prompts: None)

    def counting(self, share: float | int) -> "Engine":
        """For a step that is this share of the whole job."""
        return replace(self, advance=lambda prompts: self.advance(share * prompts))

    def alone(self) -> "Engine":
        """For work that this process does without the others."""
        return replace(self, ranks=Ranks())

    def suited_to(self, sites: set[Site]) -> "Engine":
        """Give up the shortcuts under which these hooks would see something else."""
        if not all(site.is_standard for site in sites):
            return replace(self, shortcuts=frozenset())
        if any(site.is_attention for site in sites):  # padding would shift their keys
            return replace(self, shortcuts=self.shortcuts - {Shortcut.PADDING})
        return self

    def each_batch(
        self,
        lengths: Sequence[int],
        capacity: Capacity,
        work: Callable[["Engine", list[int]], Found],
        job: Any,
        repeated: bool = False,
    ) -> Iterator[tuple[list[int], Found]]:
        """Each batch of indices, and what `work` found for it in this process or in another."""
        own = self.own_batches(lengths, self.own_share(lengths), capacity, work, repeated)
        return self.ranks.pool(own, job)

    def own_share(self, lengths: Sequence[int]) -> Sequence[int]:
        return self.ranks.share(longest_first(lengths))

    def own_batches(
        self,
        lengths: Sequence[int],
        order: Sequence[int],
        capacity: Capacity,
        work: Callable[["Engine", list[int]], Found],
        repeated: bool = False,
    ) -> Iterator[tuple[list[int], Found]]:
        done = 0

        def attempt(inner: Engine) -> tuple[list[int], Found]:
            rest = map(order.__getitem__, range(done, len(order)))
            batch = next(batches(lengths, rest, capacity, self.may(Shortcut.PADDING), repeated))
            return batch, work(inner, batch)

        while done < len(order):
            batch, found = self.retrying(attempt)
            done += len(batch)
            yield batch, found

    def retrying(self, work: Callable[["Engine"], Found]) -> Found:
        """Do some of this process's share, and again in smaller batches if the memory runs out."""
        while True:
            try:
                return work(replace(self.alone().counting(self.ranks.count), retries=False))
            except RuntimeError as error:
                if not (self.retries and should_reduce_batch_size(error)):
                    raise
                if not self.budget.shrink():
                    raise LensError(
                        f"Even one prompt at a time does not fit ({first_line(error)}). Try "
                        "bfloat16, a device map, or shorter prompts."
                    ) from error
            clear_device_cache(garbage_collection=True)  # the error has let go of the batch by now

    def multiplying(self) -> AbstractContextManager[Any]:
        """Around a whole call, since there are products outside the passes too."""
        return fast_products() if self.may(Shortcut.ONEDNN) else nullcontext()

    @contextmanager
    def running(self, hooks: Mapping[str, Hook], tail: int | None = None) -> Iterator[None]:
        """Set the model up for one pass, of which only the last `tail` logits will be read."""
        with ExitStack() as stack:
            stack.enter_context(self.adapter.hooked(hooks))
            if self.may(Shortcut.FUSED_GELU):
                stack.enter_context(self.adapter.fused_gelu())
            if tail and self.may(Shortcut.LAST_BLOCK):
                stack.enter_context(last_block_only_at(self.adapter, tail))
            yield

    def forward(
        self, batch: Batch, hooks: Mapping[str, Hook], tail: int, cache: Any = None
    ) -> Logits:
        """One pass through every layer, for the logits of the last `tail` tokens."""
        adapter, lazily = self.adapter, self.may(Shortcut.UNEMBED)
        with self.running(hooks, tail):
            if lazily:
                state = run_through(adapter, adapter.shape.n_layers - 1, *batch, cache)
            else:
                state = adapter.forward(*batch, cache)
        return Logits(adapter, state[:, -tail:].clone(), unembedded=not lazily)
