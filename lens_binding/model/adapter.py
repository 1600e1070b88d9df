"""What the engine needs from a model, and the part of it that both model classes share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lens_binding.errors import LensError, unknown
from lens_binding.model.prefix import KeyValues
from lens_binding.recipes.site import KEY_HEAD_HOOKS, Site

Hook = Callable[[Tensor], Tensor | None]
Tokens = Int[Tensor, "batch pos"]
PaddingMask = Bool[Tensor, "batch key"]

# Hooks that stay silent until a flag is set.
GATES = {
    "result": "use_attn_result",
    "attn_in": "use_attn_in",
    "mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("q_input", "k_input", "v_input"), "use_split_qkv_input"),
}
LIBRARIES = ("transformer_lens.", "transformers.")


@dataclass(frozen=True)
class Shape:
    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    d_vocab: int
    n_ctx: int

    @property
    def heads_per_key(self) -> int:
        """How many heads share each key and value."""
        return self.n_heads // self.n_kv_heads


class Adapter(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.blocks: list[Any] = list(model.blocks)
        self.hook_points: dict[str, Any] = dict(model.hook_dict)
        cfg = model.cfg
        grouped = not getattr(cfg, "ungroup_grouped_query_attention", False)
        self.shape = Shape(
            n_layers=len(self.blocks),
            n_heads=cfg.n_heads,
            n_kv_heads=(grouped and cfg.n_key_value_heads) or cfg.n_heads,
            d_model=cfg.d_model,
            d_head=cfg.d_head,
            d_mlp=cfg.d_mlp or 4 * cfg.d_model,
            d_vocab=cfg.d_vocab,
            n_ctx=cfg.n_ctx,
        )
        self.device: torch.device = model.W_E.device
        self.dtype: torch.dtype = model.W_E.dtype
        self.modules: list[nn.Module] = list(nn.ModuleList(self._roots()).modules())

    # What differs between the model classes.

    @abstractmethod
    def forward(
        self, tokens: Tokens, mask: PaddingMask, cache: Any = None
    ) -> Float[Tensor, "batch pos vocab"]:
        """The model's own forward pass. The mask covers the cached tokens too."""

    @abstractmethod
    def new_cache(self, batch: int) -> Any:
        """The model's own key-value cache, for generation."""

    @abstractmethod
    def block_arguments(
        self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any], cache: KeyValues | None
    ) -> dict[str, Any]:
        """A block's arguments after the residual stream, by name, with `cache` put among them."""

    @abstractmethod
    def crop_argument(self, name: str, value: Tensor, cut: int) -> Tensor:
        """A block's tensor argument, for running only the tokens from `cut` on."""

    @abstractmethod
    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        """The output weights and bias."""

    @abstractmethod
    def cap_logits(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Whatever the model does to its logits after the unembedding."""

    @abstractmethod
    def spelled_out_gelus(self) -> list[tuple[Any, str]]:
        """The (object, attribute) of each tanh GELU that is written as eight tensor operations."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The model's name, revision and weight processing."""

    @abstractmethod
    def head_weights(self, layer: int, letter: str) -> tuple[Tensor, Tensor | None]:
        """Attention's q, k, v or o matrix as (head, input, output), and the bias of o."""

    @abstractmethod
    def mlp_output_weights(self, layer: int) -> Float[Tensor, "d_mlp d_model"]:
        """Each neuron's value vector."""

    def norm(self, layer: int | None, name: str) -> nn.Module | None:
        """A block's norm, or the model's own, if there is one of that name."""
        found = getattr(self.model if layer is None else self.blocks[layer], name, None)
        return getattr(found, "original_component", found)

    def projections(self, layer: int, letters: str) -> list[nn.Module]:
        """Attention's q, k, v and o matrices, where they are modules with no hook inside."""
        return []

    def _roots(self) -> list[nn.Module]:
        return [self.model]

    # Hooks.

    def n_heads_at(self, site: Site) -> int:
        return self.shape.n_kv_heads if site.kind in KEY_HEAD_HOOKS else self.shape.n_heads

    def check(self, site: Site) -> None:
        """Refuse a site that this model lacks, or at which no hook would fire."""
        if site.layer is not None and not 0 <= site.layer < self.shape.n_layers:
            raise LensError(
                f"{site.hook!r} names layer {site.layer}. "
                f"Choose from this model's layers, 0 to {self.shape.n_layers - 1}."
            )
        if site.hook not in self.hook_points:
            raise unknown("hook", site.hook, self.hook_points)
        if (flag := GATES.get(site.kind)) and not getattr(self.model.cfg, flag):
            raise LensError(f"{site.hook!r} is switched off. Call model.set_{flag}(True) first.")
        heads = (site.heads,) if isinstance(site.heads, int) else site.heads or ()
        if outside := [head for head in heads if not 0 <= head < self.n_heads_at(site)]:
            raise LensError(
                f"{site.hook!r} has no head {outside[0]}. "
                f"Choose from 0 to {self.n_heads_at(site) - 1}."
            )

    @contextmanager
    def hooked(self, hooks: Mapping[str, Hook]) -> Iterator[None]:
        """Attach `hooks` after any of the user's, and insist that each of them fires."""
        silent = set(hooks)

        def attach(name: str, stack: ExitStack) -> None:
            def fire(activation: Tensor, hook: Any) -> Tensor | None:
                silent.discard(name)
                return hooks[name](activation)

            point = self.hook_points[name]
            point.add_hook(fire)
            handle = point.fwd_hooks[-1]
            stack.callback(handle.hook.remove)
            stack.callback(point.fwd_hooks.remove, handle)

        with ExitStack() as stack:
            for name in hooks:
                attach(name, stack)
            yield
        if silent:
            raise LensError(f"{min(silent)!r} never fires on this model. Choose another hook.")

    def has_user_hooks(self) -> bool:
        """Whether anything but the libraries' own plumbing watches the forward pass."""
        everywhere = nn.modules.module
        if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
            return True
        return any(
            isinstance(module, HookPoint)
            or not str(getattr(hook, "__module__", "")).startswith(LIBRARIES)
            for module in self.modules
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        )

    # State.

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(nn.ModuleList(self._roots()).named_parameters())

    def rejoin_projections(self) -> None:  # noqa: B027
        """Where q, k and v began as views of one matrix, make them so again. No output changes."""

    def unread_parameters(self) -> list[nn.Parameter]:
        """Those that the forward pass has replaced with copies."""
        return []

    def tensors(self) -> list[Tensor]:
        """The parameters and the buffers."""
        every = (t for m in self.modules for t in (*m._parameters.values(), *m._buffers.values()))
        return [tensor for tensor in every if tensor is not None]

    @cached_property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self.tensors()}

    @property
    def is_offloaded(self) -> bool:
        """Whether some weights are fetched only while their module runs."""
        return torch.device("meta") in self.devices

    def configs(self) -> list[dict[str, Any]]:
        owners = (getattr(root, "config", None) for root in self._roots()[1:])
        return [vars(config) for config in (self.model.cfg, *owners) if config is not None]

    def settings(self) -> tuple[Any, ...]:
        """What can change the model's code path after its shortcuts have been checked."""
        flags = [getattr(self.model.cfg, flag, None) for flag in sorted(set(GATES.values()))]
        return self.device, self.dtype, self.shape, self.describe(), flags

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch off dropout and gradients, and switch back on exactly what was on."""
        training = [module for module in self.modules if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Record gradients, for everything but the weights."""
        trainable = [weights for weights in self.parameters().values() if weights.requires_grad]
        with ExitStack() as stack, torch.enable_grad():
            for weights in trainable:
                stack.callback(weights.requires_grad_, True)
                weights.requires_grad_(False)
            yield

    @contextmanager
    def fused_gelu(self) -> Iterator[None]:
        """Compute the same GELU in fewer passes over memory."""
        with ExitStack() as stack:
            for owner, attribute in self.spelled_out_gelus():
                stack.enter_context(patch.object(owner, attribute, _tanh_gelu))
            yield

    # Reading out.

    def logits(
        self,
        residual: Float[Tensor, "batch pos d_model"],
        vocabulary: Int[Tensor, " token"] | None = None,
    ) -> Float[Tensor, "batch pos token"]:
        """The last block's output as logits, for the whole vocabulary or a part of it."""
        final_norm = getattr(self.model, "ln_final", None)
        normed = residual if final_norm is None else final_norm(residual)
        weight, bias = self.unembedding()
        if vocabulary is not None:
            vocabulary = vocabulary.to(weight.device)
            weight = weight[vocabulary].float()
            bias = None if bias is None else bias[vocabulary].float()
        return self.cap_logits(F.linear(normed.to(weight), weight, bias).float())


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.device.type != "cpu" or x.dtype != torch.float32 or x.requires_grad:
        return F.gelu(x, approximate="tanh")
    # (1 + tanh u) / 2 is sigmoid(2u), which a CPU computes in half the time.
    slope = 2 * math.sqrt(2 / math.pi)
    return (
        torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)
    )
