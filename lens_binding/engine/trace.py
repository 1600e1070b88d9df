"""Which senders write a subspace, and which receivers read it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.edges import receiver_slopes
from lens_binding.engine.paths import Contrast
from lens_binding.engine.placement import Placed, Selection
from lens_binding.engine.rerun import Rerun
from lens_binding.model.wiring import START, Port

Bases = Float[Tensor, "subspace d_model rank"]
"""The subspace that is traced, and then its controls."""


class Traced(NamedTuple):
    moved: Float[Tensor, "example subspace"]
    """The squared distance between the clean and corrupt coordinates."""
    written: Float[Tensor, "example subspace sender"]
    """Each sender's part in that."""
    read: Float[Tensor, "example subspace receiver"]


def trace(
    contrast: Contrast, bases: Bases, upstream: int, exact: Sequence[Sequence[str]]
) -> Traced:
    """The subspaces lie after so many senders. Each one's `exact` receivers are patched."""
    wiring, count = contrast.wiring, len(contrast.examples)
    bases = bases.to(contrast.changes)
    owners = torch.tensor(
        [i for i, row in enumerate(contrast.tokens) for _ in row], dtype=torch.long
    )

    def by_example(values: Tensor, rows: Tensor) -> Tensor:
        return torch.zeros(count, *values.shape[1:]).index_add_(0, rows, values.cpu())

    def swaps(port: Port) -> Float[Tensor, "token subspace d_model"]:
        """The clean coordinates at this port. Each control's step is as long as the real one."""
        steps = _projected(contrast.changes[:, : port.upstream].sum(1), bases)
        lengths = steps.norm(dim=-1, keepdim=True)
        return steps * lengths[:, :1] / lengths.clamp(min=1e-12)

    moves = _projected(contrast.changes[:, :upstream].sum(1), bases)
    written = by_example(moves @ contrast.changes[:, :upstream].mT, owners)

    read = torch.full((count, len(bases), len(wiring.receivers)), torch.nan)
    rerun = Rerun(contrast.engine, contrast.scoring, contrast.examples, contrast.starts)
    cells = Selection(Placed(START, None, contrast.tokens), enumerate(rerun.rows))
    for port, slopes in receiver_slopes(wiring, rerun):
        if port.upstream >= upstream:
            index, slots = cells.index(slopes)
            effects = swaps(port)[slots] @ slopes[index].to(bases).mT
            read[..., port.receivers.start : port.receivers.stop] = by_example(
                effects, owners[slots]
            )
    if patched := [(index, name) for index, names in enumerate(exact) for name in names]:
        scores = contrast.scan(
            [contrast.delivered(name, swaps(wiring.port_of(name))[:, index])]
            for index, name in patched
        )
        subspaces, receivers = zip(*patched, strict=True)
        read[:, subspaces, list(map(wiring.receivers.index, receivers))] = (
            scores[:, 1:] - scores[:, :1]
        )
    return Traced(by_example(moves.square().sum(-1), owners), written, read)


def _projected(
    vectors: Float[Tensor, "token d_model"], bases: Bases
) -> Float[Tensor, "token subspace d_model"]:
    return (vectors @ bases @ bases.mT).transpose(0, 1)
