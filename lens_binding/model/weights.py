"""Reading a model's weights, changing them for a while, and putting them back bit for bit."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lens_binding.errors import LensError, unknown
from lens_binding.model.adapter import Adapter
from lens_binding.recipes.site import Site
from lens_binding.recipes.weight_edits import WeightEdit

INITIAL_DEVIATION = 0.02


class Weights:
    """`lens.weights`: read the model's weights by name, and edit them.

    These names mean the same on every model, with each matrix laid out as (input, output):
    "embed", ("mlp_out", layer), and ("q", layer), k, v and o, which have a first axis of heads.
    Iterating gives the names of the model's own parameters, which work as well.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._parameters = adapter, adapter.parameters()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __getitem__(self, name: Any) -> Tensor:
        """A copy, in float32 on the CPU."""
        return self._view(name).to("cpu", torch.float32, copy=True)

    @contextmanager
    def edited(self, edit: WeightEdit) -> Iterator[None]:
        """The edit holds inside the `with` block. Then the weights are restored, bit for bit."""
        with restoring(map(self._view, edit.names())) as originals:
            self._write(edit, originals)
            yield

    def edit_permanently(self, edit: WeightEdit) -> None:
        """In memory: the model's files stay as they are."""
        self._write(edit, [self._view(name).to("cpu", copy=True) for name in edit.names()])

    def _write(self, edit: WeightEdit, originals: Sequence[Tensor]) -> None:
        if edit.model not in (None, name := self._adapter.describe()["model"]):
            raise LensError(f"This edit was made for {edit.model}, not {name}. Make it again.")
        for name, original in zip(edit.names(), originals, strict=True):
            if (change := edit.change(name)).shape != original.shape or not change.isfinite().all():
                raise LensError(
                    f"The change to {name!r} has the shape {tuple(change.shape)}. Give finite "
                    f"numbers of the shape {tuple(original.shape)}."
                )
        # From the copies, since two names may share their memory.
        for name, original in zip(edit.names(), originals, strict=True):
            self._view(name).copy_(original.float() + edit.change(name))

    def _view(self, name: Any) -> Tensor:
        adapter = self._adapter
        match name:
            case "embed":
                return adapter.model.W_E.detach()
            case ("q" | "k" | "v" | "o" | "mlp_out" as kind, layer):
                adapter.check(Site("mlp_out" if kind == "mlp_out" else "z", layer))
                if kind == "mlp_out":
                    return adapter.mlp_output_weights(layer).detach()
                return adapter.head_weights(layer, kind)[0].detach()
        if name not in self._parameters:
            raise unknown("name of weights", name, self._parameters)
        return self._parameters[name].detach()


@contextmanager
def restoring(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """The copies wait in main memory, since a GPU may have no room for a second model."""
    kept = [(weights, weights.detach().to("cpu", copy=True)) for weights in parameters]
    try:
        yield [original for _, original in kept]
    finally:
        for weights, original in kept:
            weights.detach().copy_(original)


@contextmanager
def untrained(adapter: Adapter, seed: int) -> Iterator[None]:
    """Small normal matrices, norm weights of one and biases of zero, as training begins."""
    named, generator = adapter.parameters(), torch.Generator().manual_seed(seed)
    with restoring(named.values()):
        for name, parameter in named.items():
            weights, kind = parameter.detach(), name.rpartition(".")[2]
            if kind in ("bias", "b") or kind.startswith(("b_", "_b_")):
                weights.zero_()
            elif weights.ndim == 1:
                weights.fill_(1)
            else:
                drawn = torch.empty(weights.shape).normal_(
                    0, INITIAL_DEVIATION, generator=generator
                )
                weights.copy_(drawn)
        yield
