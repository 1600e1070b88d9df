"""A small GPT-2 over moves, whose weights have Hugging Face's names and layout."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import einops
import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lens_othello.games import MOVES

VOCABULARY, CONTEXT = MOVES + 1, MOVES - 1

Weights = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Network:
    layers: int = 6
    width: int = 192
    heads: int = 8
    mlp: int = 384
    """The MLP's hidden width."""

    def initial_weights(self, seed: int) -> Weights:
        generator, width = torch.Generator().manual_seed(seed), self.width

        def normal(rows: int, columns: int, deviation: float | int) -> Tensor:
            return deviation * torch.randn(rows, columns, generator=generator)

        weights = {
            "transformer.wte.weight": normal(VOCABULARY, width, 0.5),
            "transformer.wpe.weight": normal(CONTEXT, width, 0.5),
            "lm_head.weight": normal(VOCABULARY, width, 0.02),
        }
        matrices = {
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "mlp.c_fc": (width, self.mlp),
            "mlp.c_proj": (self.mlp, width),
        }
        norms = ["transformer.ln_f"]
        for block in (f"transformer.h.{layer}" for layer in range(self.layers)):
            norms += [f"{block}.ln_1", f"{block}.ln_2"]
            for name, (rows, columns) in matrices.items():
                deviation = 0 if name.endswith("proj") else rows**-0.5  # blocks start silent
                weights[f"{block}.{name}.weight"] = normal(rows, columns, deviation)
                weights[f"{block}.{name}.bias"] = torch.zeros(columns)
        for norm in norms:
            weights |= {f"{norm}.weight": torch.ones(width), f"{norm}.bias": torch.zeros(width)}
        return weights

    def logits(
        self, weights: Weights, tokens: Int[Tensor, "game move"]
    ) -> Float[Tensor, "game move token"]:
        def norm(name: str, x: Tensor) -> Tensor:
            return F.layer_norm(x, [self.width], weights[f"{name}.weight"], weights[f"{name}.bias"])

        def linear(name: str, x: Tensor) -> Tensor:
            return F.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

        h = F.embedding(tokens, weights["transformer.wte.weight"])
        h = h + weights["transformer.wpe.weight"][: tokens.shape[1]]
        for block in (f"transformer.h.{layer}" for layer in range(self.layers)):
            qkv = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", h))
            q, k, v = einops.rearrange(
                qkv, "g m (part head d) -> part g head m d", part=3, head=self.heads
            )
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            h = h + linear(
                f"{block}.attn.c_proj", einops.rearrange(z, "g head m d -> g m (head d)")
            )
            hidden = F.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", h)))
            h = h + linear(f"{block}.mlp.c_proj", hidden)
        return F.linear(norm("transformer.ln_f", h), weights["lm_head.weight"])

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": VOCABULARY,
            "n_positions": CONTEXT,
            "n_layer": self.layers,
            "n_embd": self.width,
            "n_head": self.heads,
            "n_inner": self.mlp,
            "activation_function": "gelu",
            "tie_word_embeddings": False,
            **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }

    def export(self, weights: Weights, folder: Path) -> None:
        """A folder that `lb.attach` loads. Its prompts are lists of tokens."""
        (folder / "config.json").write_text(json.dumps(self.config(), indent=1))
        plain = {name: tensor.detach().cpu() for name, tensor in weights.items()}
        safetensors.torch.save_file(plain, folder / "model.safetensors", {"format": "pt"})
