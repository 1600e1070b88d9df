"""Reading a model's weights, changing them for a while, and putting them back bit for bit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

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
        self._adapter, unread = adapter, set(adapter.unread_parameters())
        self._parameters = {name: p for name, p in _in_memory(adapter).items() if p not in unread}

    def __iter__(self) -> Iterator[str]:
        """Without those that are views of a larger one, as a bridge's q, k and v may be."""
        spans = [(p.data_ptr(), p.nbytes) for p in self._parameters.values()]
        for name, (start, size) in zip(self._parameters, spans, strict=True):
            if not any(size < other and 0 <= start - at < other for at, other in spans):
                yield name

    def __getitem__(self, name: Any) -> Tensor:
        """A copy, in float32 on the CPU."""
        return self._view(name).to("cpu", torch.float32, copy=True)

    def gain(self, norm: Literal["ln1", "ln1_post", "ln2_post"], layer: int) -> Tensor:
        """What the norm before attention, after it or after the MLP multiplies each axis by."""
        adapter = self._adapter
        adapter.check(Site("resid_pre", layer))
        if (module := adapter.norm(layer, norm)) is None:
            return torch.ones(adapter.shape.d_model)
        signs = (-1.0) ** torch.arange(adapter.shape.d_model)  # which no norm changes
        probes = torch.stack([0 * signs, signs])[None].to(adapter.device, adapter.dtype)
        return module(probes)[0].detach().float().diff(dim=0)[0].cpu() / signs

    @contextmanager
    def edited(self, edit: WeightEdit) -> Iterator[None]:
        """The edit holds inside the `with` block. Then the weights are restored, bit for bit."""
        with restoring(map(self._view, edit.names())):
            self.edit_permanently(edit)
            yield

    def edit_permanently(self, edit: WeightEdit) -> None:
        """In memory: the model's files stay as they are."""
        if edit.model not in (None, name := self._adapter.describe()["model"]):
            raise LensError(f"This edit was made for {edit.model}, not {name}. Make it again.")
        views = {name: self._view(name) for name in edit.names()}
        for name, view in views.items():
            if (change := edit.change(name)).shape != view.shape or not change.isfinite().all():
                raise LensError(
                    f"The change to {name!r} has the shape {tuple(change.shape)}. Give finite "
                    f"numbers of the shape {tuple(view.shape)}."
                )
        for name, view in views.items():
            view += edit.change(name).to(view.device)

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


def _in_memory(adapter: Adapter) -> dict[str, torch.nn.Parameter]:
    if adapter.is_offloaded:
        raise LensError(
            "Some of this model's weights are offloaded, so they cannot be edited or listed. Use "
            "more GPUs, bfloat16, or device='cpu'."
        )
    adapter.rejoin_projections()
    return adapter.parameters()


@contextmanager
def restoring(parameters: Iterable[Tensor]) -> Iterator[None]:
    """The copies wait in main memory, since a GPU may have no room for a second model."""
    kept = [(weights, weights.detach().to("cpu", copy=True)) for weights in parameters]
    try:
        yield
    finally:
        for weights, original in kept:
            weights.detach().copy_(original)


@contextmanager
def untrained(adapter: Adapter, seed: int) -> Iterator[None]:
    """Small normal matrices, norm weights of one and biases of zero, as training begins."""
    named, generator = _in_memory(adapter), torch.Generator().manual_seed(seed)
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
