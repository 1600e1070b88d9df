"""Left-padded batches, sized to a memory budget.

Left padding makes every row end in the last column, so the engine counts tokens from the end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lens_binding.model.adapter import Adapter, PaddingMask, Tokens

CPU_BYTES = 2 * 2**30
# Two cores multiply matrices at full speed from about 256 rows, and larger steps leave the cache.
CPU_STEP_TOKENS = 1024
GPU_STEP_TOKENS = 16384
LIKE_LENGTH = 0.75  # of a batch's longest row


class Batch(NamedTuple):
    tokens: Tokens
    mask: PaddingMask


def pad(sequences: Sequence[Sequence[int]], device: torch.device) -> Batch:
    width = max(map(len, sequences))
    tokens = [[0] * (width - len(ids)) + list(ids) for ids in sequences]
    starts = torch.tensor([width - len(ids) for ids in sequences], device=device)
    mask = torch.arange(width, device=device) >= starts[:, None]
    return Batch(torch.tensor(tokens, device=device), mask)


@dataclass
class Budget:
    """Half of the memory is for the step under way, and half for what is kept between steps."""

    adapter: Adapter
    memory_gb: float | int | None = None
    batch_size: int | None = None
    halvings: int = 0
    """How often the memory has run out."""

    @property
    def step_tokens(self) -> int:
        usual = CPU_STEP_TOKENS if self.adapter.device.type == "cpu" else GPU_STEP_TOKENS
        return max(1, usual >> self.halvings)

    def shrink(self) -> bool:
        """Halve every batch from now on, unless each is down to one row already."""
        could = self.step_tokens > 1
        self.halvings += 1
        return could

    def rows_per_step(self, length: int, computed: int, unembedded: int, steps: int = 1) -> int:
        """For rows of `length` tokens, of which so many are computed and so many unembedded."""
        shape = self.adapter.shape
        per_token = 5 * shape.d_mlp + 12 * shape.d_model + 4 * shape.n_heads * length
        keys_and_values = 4 * length * shape.n_heads * shape.d_head
        floats = computed * per_token + keys_and_values + 3 * unembedded * shape.d_vocab
        return min(self._rows(4 * floats), max(1, steps * self.step_tokens // computed))

    def rows_kept(self, length: int) -> int:
        """For rows whose residual stream, keys, values and one donor are kept at every layer."""
        shape = self.adapter.shape
        per_token = 2 * shape.d_model + 2 * shape.n_kv_heads * shape.d_head + length
        return self._rows(length * shape.n_layers * per_token * self.adapter.dtype.itemsize)

    def rows_with_gradients(self, length: int, computed: int, copies: int) -> int:
        """For rows whose computed tokens each keep so many residual vectors besides."""
        shape = self.adapter.shape
        per_layer = 4 * shape.d_mlp + 16 * shape.d_model + 3 * shape.n_heads * length
        floats = computed * (shape.n_layers * per_layer + copies * shape.d_model)
        floats += 6 * length * shape.n_layers * shape.n_heads * shape.d_head + 4 * shape.d_vocab
        return min(self._rows(4 * floats), self.rows_per_step(length, computed, 0))

    def rows_of_logits(self) -> int:
        return min(self._rows(12 * self.adapter.shape.d_vocab), max(1, self.step_tokens // 4))

    def _rows(self, bytes_per_row: int) -> int:
        rows = int(self._bytes() / 2 / bytes_per_row)
        return max(1, min(rows, self.batch_size or rows) >> self.halvings)

    def _bytes(self) -> float:
        if self.memory_gb is not None:
            return self.memory_gb * 2.0**30
        gpus = [device for device in self.adapter.devices if device.type == "cuda"]
        return min(map(_free, gpus)) / 2 if gpus else float(CPU_BYTES)


def _free(gpu: torch.device) -> int:
    reusable = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + reusable


def longest_first(lengths: Sequence[int], among: Iterable[int] | None = None) -> list[int]:
    return sorted(range(len(lengths)) if among is None else among, key=lambda i: -lengths[i])


def batches(
    lengths: Sequence[int],
    order: Iterable[int],
    capacity: Callable[[int], int],
    ragged: bool,
    repeated: bool = False,
) -> Iterator[list[int]]:
    """Indices that come longest first, in batches of like length and of `capacity(longest)`.

    Until a batch is a quarter full, padding a shorter row costs less than another batch would.
    One that takes `repeated` passes costs more, and so must be half full.
    """
    batch: list[int] = []
    longest = limit = 0
    for index in order:
        if ragged:
            worth_a_pass = len(batch) >= limit / (2 if repeated else 4)
            too_short = worth_a_pass and lengths[index] < LIKE_LENGTH * longest
        else:
            too_short = lengths[index] < longest
        if batch and (len(batch) == limit or too_short):
            yield batch
            batch = []
        if not batch:
            longest, limit = lengths[index], capacity(lengths[index])
        batch.append(index)
    if batch:
        yield batch
