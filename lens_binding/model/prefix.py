"""A stand-in for both libraries' key-value caches, which change each time they are read."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

ByPosition = Float[Tensor, "batch _pos head _d_head"]
ByHead = Float[Tensor, "batch head _pos _d_head"]


@dataclass
class KeyValues:
    """One layer's keys and values, as (batch, position, head, d_head).

    While empty it records what attention hands it. After that it only puts them in front.
    """

    keys: Tensor | None = None
    values: Tensor | None = None

    def prefix(self, rows: Int[Tensor, " row"], cut: int) -> "KeyValues":
        if self.keys is None or self.values is None:
            raise RuntimeError("this model's attention ignores its cache")
        rows = rows.to(self.keys.device)
        return KeyValues(self.keys[:, :cut][rows], self.values[:, :cut][rows])

    # HookedTransformer's interface.

    @property
    def past_keys(self) -> Tensor:
        return torch.empty(0, 0) if self.keys is None else self.keys

    def append(self, keys: ByPosition, values: ByPosition) -> tuple[ByPosition, ByPosition]:
        if self.keys is None or self.values is None:
            self.keys, self.values = keys, values
            return keys, values
        return torch.cat([self.keys, keys], dim=1), torch.cat([self.values, values], dim=1)

    # Hugging Face's interface.

    def update(self, keys: ByHead, values: ByHead, *_: Any, **__: Any) -> tuple[ByHead, ByHead]:
        if self.keys is None or self.values is None:
            self.append(keys.transpose(1, 2), values.transpose(1, 2))
            return keys, values
        return (
            torch.cat([self.keys.transpose(1, 2), keys], dim=2),
            torch.cat([self.values.transpose(1, 2), values], dim=2),
        )
