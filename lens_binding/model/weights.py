"""Changing a model's weights for a while, and putting them back bit for bit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lens_binding.model.adapter import Adapter

INITIAL_DEVIATION = 0.02


@contextmanager
def restoring(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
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
