"""What a capture returns: allocated at the first batch, and filled in as the rest pass."""

import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from lens_binding.engine.placement import Placed
from lens_binding.errors import LensError

MOST_IN_MEMORY = 0.5  # of the free main memory. What comes after that is mapped from files.


class Piece(NamedTuple):
    """Some of one read's tokens."""

    read: int
    slots: Tensor
    values: Tensor


class Outputs:
    def __init__(self, reads: Sequence[Placed], longest: int, device: torch.device | None) -> None:
        """With no device, they are for the user: in main memory, and in full precision."""
        self.reads, self.longest, self.device = reads, longest, device
        self.values: dict[int, Tensor] = {}
        self.room = MOST_IN_MEMORY * psutil.virtual_memory().available / _neighbours()

    def fill(self, pieces: Sequence[Piece]) -> None:
        for read, slots, values in pieces:
            if read not in self.values:
                self.values[read] = self._allocate(self.reads[read], values)
            self.values[read][slots, ..., : values.shape[-1]] = values.to(self.values[read])

    def _allocate(self, read: Placed, like: Tensor) -> Tensor:
        width = self.longest if read.site.is_attention else like.shape[-1]
        shape = sum(map(len, read.tokens)), *like.shape[1:-1], width
        absent = -torch.inf if read.site.kind == "attn_scores" else 0.0
        if self.device:
            return like.new_full(shape, absent, device=self.device)
        dtype = torch.promote_types(like.dtype, torch.float32)
        size = math.prod(shape) * dtype.itemsize
        self.room -= size
        if self.room < 0 < size:
            return _on_disk(size).view(dtype).view(shape).fill_(absent)
        return torch.full(shape, absent, dtype=dtype)


def _neighbours() -> int:
    """The processes of this run on this machine, each of which holds the whole capture."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _on_disk(size: int) -> Tensor:
    """Bytes in a file with no name, which goes when they do."""
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < size * _neighbours():
        raise LensError(
            f"These activations fit neither in memory nor in {folder}. Take them a part at a time "
            "with `lens.stream`, or set TMPDIR to a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size))
