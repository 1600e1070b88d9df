"""The study's recipes. They work in any call on the lens, and through `lens.fwd_hooks`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

import lens_binding as lb

Head = tuple[int, int]
"""(layer, head)"""
HeadOutputs = Mapping[Head, Tensor]
"""Each head's `z`, as (token, d_head)."""


def read_heads(
    lens: lb.Lens, prompts: Any, heads: Iterable[Head], at: lb.Positions | None = None
) -> HeadOutputs:
    """These heads' outputs at the chosen tokens, or at every one, from a single pass."""
    wanted = sorted(set(heads))
    sites = [lb.Site("z", layer, head) for layer, head in wanted]
    return dict(zip(wanted, lens.capture(prompts, sites, at), strict=True))


def patch_heads(
    heads: Iterable[Head], outputs: HeadOutputs, at: lb.Positions | None = None
) -> list[lb.Recipe]:
    """Give these heads the outputs that they had in another run."""
    return [
        lb.Recipe(lb.Site("z", layer, head), at or lb.Every(), lb.Patch(outputs[layer, head]))
        for layer, head in heads
    ]


def mean_ablate_heads(
    heads: Iterable[Head], outputs: HeadOutputs, at: lb.Positions | None = None
) -> list[lb.Recipe]:
    """Knock these heads out: each gives its mean output, whatever the prompt."""
    means = {head: outputs[head].mean(0) for head in heads}
    return patch_heads(means, means, at)
