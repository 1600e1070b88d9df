"""The adapter for TransformerBridge, which wraps a Hugging Face model or a native one."""

import inspect
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from accelerate.utils import align_module_device
from huggingface_hub import try_to_load_from_cache
from jaxtyping import Float
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lens_binding.errors import LensError
from lens_binding.model.adapter import Adapter, PaddingMask, Tokens
from lens_binding.model.prefix import KeyValues

CACHE_KEYWORDS = ("past_key_values", "layer_past", "cache")
TOKEN_AXES = {"attention_mask": -2, "position_ids": -1, "position_embeddings": -2}


class BridgeAdapter(Adapter):
    def forward(
        self, tokens: Tokens, mask: PaddingMask, cache: Any = None
    ) -> Float[Tensor, "batch pos vocab"]:
        caching = {"use_cache": False} if cache is None else {"past_key_values": cache}
        return self.model(tokens, attention_mask=mask.long(), **caching)

    def new_cache(self, batch: int) -> Any:
        return DynamicCache()

    def block_arguments(
        self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any], cache: KeyValues | None
    ) -> dict[str, Any]:
        names = _parameter_names(self.blocks[layer].original_component.__class__)
        named = dict(zip(names[1:], args, strict=False)) | kwargs
        if cache is None:
            return named
        keyword = next((name for name in CACHE_KEYWORDS if name in names), CACHE_KEYWORDS[0])
        return named | {keyword: cache}

    def crop_argument(self, name: str, value: Tensor, cut: int) -> Tensor:
        if name not in TOKEN_AXES:
            raise RuntimeError(f"its blocks take a tensor {name!r} of unknown layout")
        axis = TOKEN_AXES[name]
        return value.narrow(axis, cut, value.shape[axis] - cut)

    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        return _weight_and_bias(self.model.unembed.original_component)

    def cap_logits(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return self.model.adapter.apply_output_logits_transform(logits)

    def spelled_out_gelus(self) -> list[tuple[Any, str]]:
        return [(m, "forward") for m in self.modules if isinstance(m, NewGELUActivation)]

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.model.cfg.model_name,
            "model_class": "TransformerBridge",
            "revision": _cached_revision(self.model.cfg.model_name),
            "weight_processing": "compatibility mode" if self.model.compatibility_mode else "none",
        }

    def head_weights(self, layer: int, letter: str) -> tuple[Tensor, Tensor | None]:
        module: Any = getattr(self.blocks[layer].attn, letter, None)
        matrix, size = _matrix(module, f"Layer {layer}'s {letter}"), self.shape.d_head
        if letter == "o":
            return matrix.unflatten(0, (-1, size)), _weight_and_bias(module.original_component)[1]
        return matrix.unflatten(1, (-1, size)).transpose(0, 1), None

    def mlp_output_weights(self, layer: int) -> Float[Tensor, "d_mlp d_model"]:
        return _matrix(getattr(self.blocks[layer].mlp, "out", None), f"Layer {layer}'s MLP output")

    def projections(self, layer: int, letters: str) -> list[nn.Module]:
        attention = getattr(self.blocks[layer], "attn", None)
        parts = (getattr(attention, letter, None) for letter in letters)
        inner = (getattr(part, "original_component", None) for part in parts)
        return [module for module in inner if isinstance(module, nn.Linear | Conv1D)]

    def rejoin_projections(self) -> None:
        # Moving GPT-2 parts them from the fused matrix, and an edit to that would then do nothing.
        for layer, fused in self._split_projections().items():
            if isinstance(fused, Conv1D):
                for name, whole in (("weight", fused.weight.T), ("bias", fused.bias)):
                    parts = [getattr(part, name) for part in self.projections(layer, "qkv")]
                    for part, third in zip(parts, whole.detach().chunk(3), strict=True):
                        if part.data_ptr() != third.data_ptr():
                            part.data = third.copy_(part.data)

    def unread_parameters(self) -> list[nn.Parameter]:
        copied = (m for m in self._split_projections().values() if not isinstance(m, Conv1D))
        return [weights for fused in copied for weights in fused.parameters()]

    def _split_projections(self) -> dict[int, nn.Module]:
        """By layer, the fused matrix from which the bridge has made its own q, k and v."""
        return {
            layer: block.attn.qkv.original_component
            for layer, block in enumerate(self.blocks)
            if len(self.projections(layer, "qkv")) == 3 and "qkv" in block.attn.submodules
        }

    def _roots(self) -> list[nn.Module]:
        return [self.model, self.model.original_model]


def _matrix(bridged: Any, name: str) -> Float[Tensor, "input output"]:
    module = getattr(bridged, "original_component", None)
    if not isinstance(module, nn.Linear | Conv1D) or not module.weight.is_floating_point():
        raise LensError(
            f"{name} is not one plain matrix. Use a model that is dense and unquantised."
        )
    weight, _ = _weight_and_bias(module)
    return weight.T if isinstance(module, nn.Linear) else weight


def _weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """Fetched, if a device map has offloaded them."""
    with align_module_device(module) if module.weight.is_meta else nullcontext():
        return module.weight, module.bias


@cache
def _cached_revision(name: str) -> str | None:
    """The commit of a hub model's main branch on this machine. A model itself records none."""
    with suppress(ValueError):  # not a hub name
        if isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            return Path(path).parent.name
    return None


@cache
def _parameter_names(block: Any) -> list[str]:
    return list(inspect.signature(block.forward).parameters)[1:]
