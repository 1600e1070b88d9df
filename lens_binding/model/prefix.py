"""Stand-ins for both libraries' key-value caches, which change each time they are read."""

from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

ByPosition = Float[Tensor, "batch _pos head _d_head"]
ByHead = Float[Tensor, "batch head _pos _d_head"]


@dataclass
class KeyValues:
    """Records the keys and values that one layer's attention hands it."""

    recorded: tuple[Tensor, ...] = ()

    def exchange(self, new: tuple[Tensor, Tensor], token_axis: int) -> tuple[Tensor, Tensor]:
        self.recorded = tuple(tensor.contiguous() for tensor in new)
        return new

    # HookedTransformer's interface.

    @property
    def past_keys(self) -> Tensor:
        return torch.empty(0, 0)

    def append(self, keys: ByPosition, values: ByPosition) -> tuple[ByPosition, ByPosition]:
        return self.exchange((keys, values), token_axis=1)

    # Hugging Face's interface.

    def update(self, keys: ByHead, values: ByHead, *_: Any, **__: Any) -> tuple[ByHead, ByHead]:
        return self.exchange((keys, values), token_axis=2)


@dataclass(kw_only=True)
class Prefix(KeyValues):
    """Puts the recorded tokens before `cut` in front of the new ones, for each of `rows`."""

    rows: Int[Tensor, " batch"]
    cut: int
    scratch: dict[int, Tensor] = field(default_factory=dict)
    """Memory that every layer reuses. Fresh pages would cost more than a token's arithmetic."""

    @property
    def past_keys(self) -> Tensor:
        return torch.empty(0, self.cut)

    def exchange(self, new: tuple[Tensor, Tensor], token_axis: int) -> tuple[Tensor, Tensor]:
        joined = []
        for slot, (old, recent) in enumerate(zip(self.recorded, new, strict=True)):
            if torch.is_grad_enabled():  # the backward pass needs every layer's
                before = old.narrow(token_axis, 0, self.cut)[self.rows.to(old.device)]
                joined.append(torch.cat([before, recent], token_axis))
                continue
            room = self.scratch.get(slot)
            if room is None or (room.device, room.dtype) != (old.device, old.dtype):
                room = self.scratch[slot] = old.new_empty(0)
            whole = torch.index_select(old, 0, self.rows.to(old.device), out=room.resize_(0))
            whole.narrow(token_axis, self.cut, recent.shape[token_axis]).copy_(recent)
            joined.append(whole)
        return joined[0], joined[1]
