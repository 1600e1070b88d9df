"""What to do to the chosen activations.

An edit's `values` are either one activation, used for every chosen token, or one for each chosen
token, in the order in which `lens.capture` returns them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.serialise import storable

Activations = Float[Tensor, "token *feature"]


@dataclass(frozen=True, eq=False, repr=False)
class Edit(ABC):
    @abstractmethod
    def apply(self, current: Activations, values: Any) -> Activations:
        """The new activations. `values` are the edit's own, lined up with `current`."""

    def change(self, current: Activations) -> Activations:
        """What the edit adds to all of its tokens, in float32 at least."""
        current = current.to(torch.promote_types(current.dtype, torch.float32))
        values = getattr(self, "values", None)
        return self.apply(current, None if values is None else values.to(current)) - current

    def __post_init__(self) -> None:
        if hasattr(self, "values"):
            object.__setattr__(self, "values", torch.as_tensor(self.values))

    def __repr__(self) -> str:
        def show(value: object) -> str:
            return f"tensor{list(value.shape)}" if isinstance(value, Tensor) else repr(value)

        parts = (f"{field.name}={show(getattr(self, field.name))}" for field in fields(self))
        return f"{type(self).__name__}({', '.join(parts)})"


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Patch(Edit):
    """Replace them: with another run's activations, or with a mean."""

    values: Any

    def apply(self, current: Activations, values: Any) -> Activations:
        return values.expand_as(current)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Add(Edit):
    """Steer them."""

    values: Any
    scale: float | int = 1.0

    def apply(self, current: Activations, values: Any) -> Activations:
        return current + self.scale * values


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Scale(Edit):
    factor: float | int

    def apply(self, current: Activations, values: Any) -> Activations:
        return current * self.factor


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Zero(Edit):
    def apply(self, current: Activations, values: Any) -> Activations:
        return torch.zeros_like(current)
