"""The logit lens: what the last norm and the unembedding make of each layer's residual stream."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb


def logit_lens(lens: lb.Lens, prompt: Any, top: int = 5) -> pd.DataFrame:
    """The likeliest next tokens after each layer, and the first one's probability."""
    p, tokens = (
        lens.unembed(_streams(lens, [prompt])[0]).softmax(-1).topk(min(top, lens.shape.d_vocab))
    )
    return pd.DataFrame(
        {
            "likeliest": [" ".join(repr(lens.decode([t])) for t in row) for row in tokens.tolist()],
            "probability": p[:, 0].double(),
        },
        pd.Index(_layers(lens), name="layer"),
    )


def answer_by_layer(lens: lb.Lens, pairs: lb.Pairs) -> xr.DataArray:
    """log p(answer) − log p(foil) at the token where they part, as (prompts, example, layer)."""
    starts, choices = [], []
    for prompt, *words in zip(pairs.clean, pairs.answer, pairs.foil, strict=True):
        answers, foils = (lens.answer_ids(prompt, side) for side in words)
        starts.append(lb.shared_start([*answers, *foils]))
        choices.append([list({ids[len(starts[-1])] for ids in side}) for side in (answers, foils)])
    leads = np.empty((2, len(pairs), len(_layers(lens))))
    for side, prompts in zip(leads, (pairs.clean, pairs.corrupt), strict=True):
        longer = [p.ids + start for p, start in zip(lens.tokenise(prompts), starts, strict=True)]
        for row, (streams, (answer, foil)) in enumerate(
            zip(_streams(lens, longer), choices, strict=True)
        ):
            logits = lens.unembed(streams)
            side[row] = logits[:, answer].logsumexp(1) - logits[:, foil].logsumexp(1)
    axes = {"prompts": ["clean", "corrupt"], "example": range(len(pairs)), "layer": _layers(lens)}
    return xr.DataArray(leads, axes)


def _layers(lens: lb.Lens) -> list[int]:
    return list(range(lb.EMBEDDING, lens.shape.n_layers))


def _streams(lens: lb.Lens, prompts: Any) -> Float[Tensor, "prompt layer d_model"]:
    return torch.stack(lens.capture(prompts, list(map(lb.residual, _layers(lens))), lb.Last()), 1)
