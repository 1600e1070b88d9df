"""The processes of one run. Each runs the whole study, and they share out the model's work."""

import atexit
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash

from lens_binding.errors import LensError, first_line

Part = TypeVar("Part")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    group: Any = None

    @classmethod
    def launched(cls) -> "Ranks":
        """Those that torchrun or accelerate started, or else this process alone."""
        if not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE") or 1) == 1 or "RANK" not in os.environ:
                return cls()
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)
        # Results are small and end on the CPU, so one backend serves every device.
        return cls(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))

    def share(self, items: Sequence[Part]) -> Sequence[Part]:
        return items[self.index :: self.count]

    def gather(self, own: Part, job: Any) -> list[Part]:
        """Every rank's part. `job` describes the work, on which they must all agree."""
        if self.count == 1:
            return [own]
        label = _label(job)
        received: list[Any] = [None] * self.count
        try:
            dist.all_gather_object(received, (label, own), self.group)
        except RuntimeError as error:
            raise LensError(
                f"Another process of this run has stopped ({first_line(error)}). See its output."
            ) from error
        if any(other != label for other, _ in received):
            raise LensError(
                "The processes of this run ask for different work. Give each the same model, data "
                "and parameters, and draw every random number from the study's seed."
            )
        return [part for _, part in received]

    def pool(self, own: Iterable[Part], job: Any) -> Iterator[Part]:
        """Every rank's parts, a round at a time: few are held, and a death is soon noticed."""
        mine, job = iter(own), self.count > 1 and _label(job)
        while parts := [part for part in self.gather(next(mine, None), job) if part is not None]:
            yield from parts


def own_gpu() -> str | None:
    """The processes on a machine take its GPUs in turn."""
    count = torch.cuda.device_count()
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % count}" if count else None


def _label(job: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(job).encode())
