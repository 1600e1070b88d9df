"""A GPT-2 from weights in memory, for models that no library can load from their files."""

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
import transformer_lens
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from lens_binding.errors import LensError, first_line
from lens_binding.model.loading import load, no_progress_bars


def build_gpt2(
    name: str,
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    *,
    hooked: bool = False,
    provenance: Mapping[str, str] | None = None,
) -> Any:
    """A TransformerBridge, or a HookedTransformer, from Hugging Face's config and weight names.

    `provenance` goes into that of every result, such as a `revision`.
    """
    with torch.random.fork_rng(devices=[]):
        network = GPT2LMHeadModel(GPT2Config(**config))
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            detail = " ".join(str(error).split())
            raise LensError(
                f"The weights of {name} are no GPT-2 ({first_line(RuntimeError(detail))})."
            ) from error
        model = (_hooked if hooked else _bridge)(name, network)
    model.built_from = dict(provenance or {})
    return model


def _bridge(name: str, network: Any) -> Any:
    # Given only a name, the bridge would ask the hub for a tokenizer.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, no_progress_bars():
        network.save_pretrained(folder)
        bridge = load(folder, None, None, progress=False)
    bridge.cfg.model_name = name
    return bridge


def _hooked(name: str, network: Any) -> Any:
    if vars(transformer_lens).get("HookedTransformer") is None:
        raise LensError("TransformerLens 4 has no HookedTransformer. Install the `hooked` extra.")
    from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights

    given = network.config
    config = transformer_lens.HookedTransformerConfig(
        model_name=name,
        n_layers=given.n_layer,
        n_heads=given.n_head,
        d_model=given.n_embd,
        d_head=given.n_embd // given.n_head,
        d_mlp=given.n_inner,
        n_ctx=given.n_positions,
        d_vocab=given.vocab_size,
        act_fn=given.activation_function,
        eps=given.layer_norm_epsilon,
    )
    model = transformer_lens.HookedTransformer(config)
    # What is left out is the attention's masks, and an output bias of zero.
    model.load_state_dict(convert_gpt2_weights(network, config), strict=False)
    return model.eval()
