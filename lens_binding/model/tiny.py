"""Tiny random models of five architectures, which need no network."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import nn

from lens_binding.errors import unknown
from lens_binding.model.loading import no_progress_bars

LAYERS, HEADS, WIDTH = 3, 4, 32
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
CAPPED = {"sliding_window": 4, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8}
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", GROUPED),
    "neox": ("gpt_neox", {"intermediate_size": 64}),
    "qwen3": ("qwen3", GROUPED),
    "gemma2": ("gemma2", GROUPED | CAPPED),
}


def tiny_tokenizer(text: Iterable[str] = ()) -> Any:
    """Byte-level BPE, with a chat template. It takes any text, and knows these words whole."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(text, 2000, 1, False, ["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def save_tiny_model(
    folder: str | os.PathLike,
    architecture: str = "gpt2",
    text: Iterable[str] = (),
    context: int = 1024,
) -> Path:
    """A folder for `lb.attach`."""
    if architecture not in ARCHITECTURES:
        raise unknown("architecture", architecture, ARCHITECTURES)
    tokenizer, (kind, particular) = tiny_tokenizer(text), ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        hidden_size=WIDTH,
        max_position_embeddings=context,
        bos_token_id=0,
        eos_token_id=1,
        **particular,
    )
    with torch.random.fork_rng(devices=[]), no_progress_bars():
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


@torch.no_grad()
def randomised(network: nn.Module) -> Any:
    """Weights large enough for every head to matter, so that a wrong result shows."""
    generator = torch.Generator().manual_seed(0)
    for name, weights in network.named_parameters():
        is_gain = weights.ndim == 1 and name.endswith((".weight", ".w"))
        weights.copy_(is_gain + 0.2 * torch.randn(weights.shape, generator=generator))
    return network
