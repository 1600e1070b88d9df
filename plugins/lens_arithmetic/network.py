"""The small network that reads a prompt's activations: its gate, tagger and localiser."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from lens_arithmetic.calculator import OPERATIONS

Weights = Mapping[str, Tensor]

OUTSIDE, BEGIN, INSIDE = range(3)
SILENCE = len(OPERATIONS)
"""The gate's classes from here on are reasons for silence. Telling them apart helps it learn."""
WIDTH, HEADS = 128, 4


class Scores(NamedTuple):
    gate: Float[Tensor, "prompt gate"]
    tags: Float[Tensor, "prompt token 3"]
    roles: Float[Tensor, "prompt token 2"]
    """How well each token does as the last one of a, and of b."""
    whole: Float[Tensor, "prompt token 2"]
    """Whether a token is in a decimal, a fraction or the like, or else in a whole number."""


def score(
    weights: Weights,
    x: Float[Tensor, "prompt token layer width"],
    present: Bool[Tensor, "prompt token"],
    dropout: float = 0.0,
) -> Scores:
    def linear(name: str, inputs: Tensor, dropped: bool = True) -> Tensor:
        if dropout and dropped:  # one draw for all of a prompt's tokens, which is far quicker
            inputs = inputs * F.dropout(
                torch.ones_like(inputs[:, :1] if inputs.ndim == 3 else inputs), dropout
            )
        return F.linear(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])

    mask = present[..., None]
    own = F.gelu(linear("token", x.flatten(2))) * mask
    around = F.pad(own, (0, 0, 1, 1))
    near = F.relu(linear("window", torch.cat([around[:, :-2], own, around[:, 2:]], 2)))
    # The model's early tokens cannot see what follows, so here each looks at the whole prompt.
    heads = linear("qkv", F.layer_norm(near, [WIDTH]), False).unflatten(2, (3, HEADS, -1))
    query, key, value = heads.permute(2, 0, 3, 1, 4)
    looked = F.scaled_dot_product_attention(query, key, value, present[:, None, None])
    features = near + linear("looked", looked.transpose(1, 2).flatten(2), False)
    features = features + linear(
        "down", F.relu(linear("up", F.layer_norm(features, [WIDTH]), False))
    )

    last = features[torch.arange(len(x)), present.sum(1) - 1]
    most, mean = features.masked_fill(~mask, -1e4).amax(1), (features * mask).sum(1) / mask.sum(1)
    prompt = F.gelu(linear("prompt", torch.cat([most, mean, last], 1)))
    by_token = linear("by_token", features, False).split([3, 2, 2], 2)
    return Scores(linear("gate", prompt), *by_token)


def initial_weights(inputs: int, gates: int) -> dict[str, Tensor]:
    sizes = {
        "token": (WIDTH, inputs),
        "window": (WIDTH, 3 * WIDTH),
        "qkv": (3 * WIDTH, WIDTH),
        "looked": (WIDTH, WIDTH),
        "up": (2 * WIDTH, WIDTH),
        "down": (WIDTH, 2 * WIDTH),
        "prompt": (WIDTH, 3 * WIDTH),
        "gate": (gates, WIDTH),
        "by_token": (7, WIDTH),
    }
    weights = {}
    for name, (outputs, size) in sizes.items():
        weights[f"{name}.weight"] = torch.randn(outputs, size) / math.sqrt(3 * size)
        weights[f"{name}.bias"] = torch.zeros(outputs)
    return weights
