"""A change to a model's weights, as a value."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lens_binding.errors import LensError
from lens_binding.recipes.files import Saved
from lens_binding.serialise import storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class WeightEdit(Saved):
    """Edits add, scale and negate. `with lens.weights.edited(edit):` applies one."""

    changes: Sequence[tuple[Any, ...]]
    """Each is a name in `lens.weights` and then factors, whose matrix product is added to it."""
    model: str | None = None
    """The `lens.name` that it was made for. Other models refuse it, unless this is None."""
    scale: float | int = 1

    def __repr__(self) -> str:
        return f"WeightEdit({len(self.changes)} changes, model={self.model!r}, scale={self.scale})"

    def __mul__(self, factor: float | int) -> "WeightEdit":
        return replace(self, scale=self.scale * factor)

    __rmul__ = __mul__

    def __neg__(self) -> "WeightEdit":
        return self * -1

    def __add__(self, other: "WeightEdit") -> "WeightEdit":
        if self.model != other.model:
            raise LensError(f"These edits are for {self.model} and {other.model}. They cannot add.")
        changes = [
            (name, edit.scale * first, *rest)
            for edit in (self, other)
            for name, first, *rest in edit.changes
        ]
        return WeightEdit(changes, self.model)

    def __sub__(self, other: "WeightEdit") -> "WeightEdit":
        return self + -other

    def names(self) -> list[Any]:
        return list(dict.fromkeys(name for name, *_ in self.changes))

    def change(self, name: Any) -> Tensor:
        """All that it adds to these weights."""
        own = (factors for changed, *factors in self.changes if changed == name)
        products = (functools.reduce(torch.matmul, factors).detach().cpu() for factors in own)
        return self.scale * functools.reduce(torch.add, products)
