"""MLPs as key-value memories (Geva et al.): what fires a neuron, and what it then writes."""

from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_concepts.scores import streamed
from lens_concepts.vocabulary import listed, top_tokens

CONTEXT, NO_TOKEN = 10, -1


class Triggers(NamedTuple):
    """Each neuron's strongest activations, best first."""

    strengths: Float[Tensor, "neuron top"]
    contexts: Int[Tensor, "neuron top token"]
    """The tokens up to the one that fired it, and then the next. Shorter ones begin with −1."""

    def text(self, lens: lb.Lens, neuron: int, rank: int = 0) -> str:
        return lens.decode(
            [id_ for id_ in self.contexts[neuron, rank, :-1].tolist() if id_ != NO_TOKEN]
        )


def value_vectors(lens: lb.Lens, layer: int) -> Float[Tensor, "neuron d_model"]:
    """The direction in which each neuron moves the residual stream."""
    return lens.weights["mlp_out", layer] * lens.weights.gain("ln2_post", layer)


def value_tokens(lens: lb.Lens, layer: int, top: int = 10) -> list[list[str]]:
    """What each of a layer's neurons promotes."""
    return top_tokens(lens, value_vectors(lens, layer), top)


def key_triggers(lens: lb.Lens, texts: Any, layer: int, top: int = 5) -> Triggers:
    """Stream the texts, keeping only each neuron's best. First and last tokens do not count."""
    best = None
    for part, neurons in streamed(lens, texts, lb.Site("post", layer)):
        padded = (torch.tensor([NO_TOKEN] * (CONTEXT - 1) + [*p.ids, NO_TOKEN]) for p in part)
        windows = torch.cat([ids.unfold(0, CONTEXT + 1, 1) for ids in padded])
        inner = (windows[:, -3] != NO_TOKEN) & (windows[:, -1] != NO_TOKEN)
        active = neurons[inner].T
        strengths, tokens = active.topk(min(top, active.shape[1]))
        found = Triggers(strengths, windows[inner][tokens])
        both = (
            found
            if best is None
            else Triggers(*(torch.cat(x, 1) for x in zip(best, found, strict=True)))
        )
        strengths, kept = both.strengths.topk(min(top, both.strengths.shape[1]))
        best = Triggers(strengths, both.contexts.take_along_dim(kept[..., None], 1))
    if best is None or not best.strengths.numel():
        raise lb.LensError("There is too little text to search. Give passages of several words.")
    return best


def sub_updates(lens: lb.Lens, prompt: Any, layer: int) -> Float[Tensor, "neuron d_model"]:
    """Each neuron's write at the last token. With the MLP's bias, they sum to its output,
    before any norm that follows.
    """
    return (
        lens.capture([prompt], lb.Site("post", layer), lb.Last()).T * lens.weights["mlp_out", layer]
    )


def largest_sub_updates(lens: lb.Lens, prompt: Any, layer: int, top: int = 8) -> pd.DataFrame:
    updates = sub_updates(lens, prompt, layer) * lens.weights.gain("ln2_post", layer)
    sizes, neurons = updates.norm(dim=1).topk(min(top, len(updates)))
    promotes = map(listed, top_tokens(lens, updates[neurons], 8))
    return pd.DataFrame({"neuron": neurons, "size": sizes.double(), "promotes": promotes})
