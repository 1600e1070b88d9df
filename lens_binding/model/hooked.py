"""The adapter for HookedTransformer (TransformerLens 3.x)."""

from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.utilities.activation_functions import apply_softcap, gelu_new

from lens_binding.errors import LensError
from lens_binding.model.adapter import Adapter, PaddingMask, Tokens
from lens_binding.model.prefix import KeyValues


class HookedAdapter(Adapter):
    def forward(
        self, tokens: Tokens, mask: PaddingMask, cache: Any = None
    ) -> Float[Tensor, "batch pos vocab"]:
        new = mask[:, -tokens.shape[1] :].long()  # its cache keeps the earlier part of the mask
        return self.model(tokens, attention_mask=new, past_kv_cache=cache)

    def new_cache(self, batch: int) -> Any:
        return TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, batch)

    def block_arguments(
        self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any], cache: KeyValues | None
    ) -> dict[str, Any]:
        return kwargs | {"past_kv_cache_entry": cache}

    def crop_argument(self, name: str, value: Tensor, cut: int) -> Tensor:
        return value if name == "attention_mask" else value[:, cut:]

    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        return self.model.W_U.T, self.model.b_U

    def cap_logits(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return apply_softcap(logits, self.model.cfg.output_logits_soft_cap)

    def spelled_out_gelus(self) -> list[tuple[Any, str]]:
        return [(m, "act_fn") for m in self.modules if vars(m).get("act_fn") is gelu_new]

    def head_weights(self, layer: int, letter: str) -> tuple[Tensor, Tensor | None]:
        attention, name = self.blocks[layer].attn, f"W_{letter.upper()}"
        shared = letter in "kv" and self.shape.n_kv_heads < self.shape.n_heads
        return getattr(
            attention, f"_{name}" if shared else name
        ), attention.b_O if letter == "o" else None

    def mlp_output_weights(self, layer: int) -> Float[Tensor, "d_mlp d_model"]:
        if not hasattr(mlp := self.blocks[layer].mlp, "W_out"):
            raise LensError(f"Layer {layer}'s MLP has no one output matrix. Name its parameters.")
        return mlp.W_out

    def describe(self) -> dict[str, Any]:
        cfg = self.model.cfg
        folded = str(cfg.normalization_type).endswith("Pre")
        return {
            "model": cfg.model_name,
            "model_class": "HookedTransformer",
            "revision": cfg.checkpoint_value,
            "weight_processing": "norms folded" if folded else "norms not folded",
        }
