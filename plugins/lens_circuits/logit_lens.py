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
    """log p(answer) − log p(foil), by their first tokens, as (prompts, example, layer)."""
    leads = np.empty((2, len(pairs), len(_layers(lens))))
    for side, prompts in zip(leads, (pairs.clean, pairs.corrupt), strict=True):
        for row, streams in enumerate(_streams(lens, prompts)):
            logits = lens.unembed(streams)
            answer, foil = (
                logits[:, list({ids[0] for ids in lens.answer_ids(prompts[row], words[row])})]
                for words in (pairs.answer, pairs.foil)
            )
            side[row] = answer.logsumexp(1) - foil.logsumexp(1)
    axes = {"prompts": ["clean", "corrupt"], "example": range(len(pairs)), "layer": _layers(lens)}
    return xr.DataArray(leads, axes)


def _layers(lens: lb.Lens) -> list[int]:
    return list(range(lb.EMBEDDING, lens.shape.n_layers))


def _streams(lens: lb.Lens, prompts: Any) -> Float[Tensor, "prompt layer d_model"]:
    return torch.stack(lens.capture(prompts, list(map(lb.residual, _layers(lens))), lb.Last()), 1)
