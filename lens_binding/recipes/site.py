"""Where in the model: a hook point and, if it has them, some heads."""

import operator
from dataclasses import dataclass
from typing import Any

from lens_binding.errors import LensError, unknown
from lens_binding.serialise import storable

# TransformerLens's short names, and the hook within a block that each stands for.
SHORT_NAMES = {
    **{name: f"hook_{name}" for name in ("resid_pre", "resid_mid", "resid_post")},
    **{name: f"hook_{name}" for name in ("attn_out", "mlp_out", "q_input", "k_input", "v_input")},
    **{name: f"attn.hook_{name}" for name in ("q", "k", "v", "z", "result")},
    **{name: f"attn.hook_{name}" for name in ("pattern", "attn_scores")},
    **{name: f"mlp.hook_{name}" for name in ("pre", "post")},
}
QUERY_HEAD_HOOKS = ("q", "z", "result", "q_input", "rot_q", "attn_in", "pattern", "attn_scores")
KEY_HEAD_HOOKS = ("k", "v", "k_input", "v_input", "rot_k")
EMBEDDING = -1
"""The layer number of what the first block is given."""


@storable
@dataclass(frozen=True, repr=False)
class Site:
    """`Site("z", 9, heads=6)`, or any full hook name: `Site("blocks.9.attn.hook_z", heads=6)`.

    `heads` indexes as NumPy does: one number drops the head axis, and a list keeps it.
    """

    hook: str
    layer: int | None = None
    heads: Any = None

    def __post_init__(self) -> None:
        hook, layer, heads = self.hook, self.layer, self.heads
        if "hook_" not in hook:
            if hook not in SHORT_NAMES:
                raise unknown("hook", hook, SHORT_NAMES)
            if layer is None:
                raise LensError(f"The hook {hook!r} needs a layer, as in Site({hook!r}, 0).")
            hook = f"blocks.{layer}.{SHORT_NAMES[hook]}"
        stack, _, rest = hook.partition(".")
        index = rest.partition(".")[0]
        named = int(index) if stack == "blocks" and index.removeprefix("-").isdecimal() else None
        if layer is not None and layer != named:
            raise LensError(f"{hook!r} is not in layer {layer}. Give the name or the layer.")
        if heads is not None:
            heads = heads.tolist() if hasattr(heads, "tolist") else heads
            heads = heads if isinstance(heads, int) else tuple(map(operator.index, heads))
        for name, value in {"hook": hook, "layer": named, "heads": heads}.items():
            object.__setattr__(self, name, value)
        if heads is not None and not self.has_heads:
            raise LensError(f"{hook!r} has no heads. Leave `heads` out, or use the hook 'z'.")

    @property
    def kind(self) -> str:
        """The end of the hook's name: "z" for "blocks.9.attn.hook_z"."""
        return self.hook.rpartition("hook_")[2]

    @property
    def has_heads(self) -> bool:
        return self.kind in QUERY_HEAD_HOOKS + KEY_HEAD_HOOKS

    @property
    def is_attention(self) -> bool:
        """Whether its tensor is laid out as (batch, head, query, key)."""
        return self.kind in ("pattern", "attn_scores")

    @property
    def precedes_attention(self) -> bool:
        return self.kind in ("resid_pre", "q_input", "k_input", "v_input")

    @property
    def is_standard(self) -> bool:
        """Whether it has a short name. These hooks mean the same on every model class."""
        return self.layer is not None and self.hook.split(".", 2)[-1] in SHORT_NAMES.values()

    @property
    def feature_axes(self) -> int:
        """How many axes one token's activation has here."""
        return 2 if self.has_heads and not isinstance(self.heads, int) else 1

    def __repr__(self) -> str:
        return f"Site({self.hook!r}{'' if self.heads is None else f', heads={self.heads}'})"


def residual(layer: int) -> Site:
    """The residual stream after this block, or after the `EMBEDDING`."""
    return Site("resid_pre", 0) if layer == EMBEDDING else Site("resid_post", layer)
