"""Recipes as ordinary TransformerLens `fwd_hooks`, for the user's own calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.placement import Row, Variant, edit_hooks
from lens_binding.errors import LensError
from lens_binding.model.adapter import Adapter, Hook
from lens_binding.stimuli.prompt import Prompt

# Mean cosine of embeddings. A counterfactual prompt passes, and an unrelated one does not.
RECOGNISED = 0.7


def fwd_hooks(
    adapter: Adapter, prompts: Sequence[Prompt], edits: Variant
) -> list[tuple[str, Callable[..., Any]]]:
    """The first hooks find each prompt in the batch, and the others edit.

    TransformerLens pads on the left in some calls and on the right in others, and may add a second
    BOS to a chat. A hook is told none of this, but the embeddings show it.
    """
    current: dict[str, Hook] = {}
    seen: dict[str, Tensor] = {}

    def aim(ends: Sequence[int]) -> None:
        rows = [Row(i, len(prompts[i]), end, edits) for i, end in enumerate(ends)]
        current.update(edit_hooks(rows))

    def on_embedding(embedded: Tensor, hook: Any) -> None:
        locate(embedded)
        seen["words"] = embedded

    def on_positions(embedded: Tensor, hook: Any) -> None:
        seen["positions"] = embedded

    def on_entry(residual: Tensor, hook: Any) -> None:
        """HookedTransformer's `generate` embeds its tokens without firing `hook_embed`."""
        words, positions = (seen.pop(name, None) for name in ("words", "positions"))
        if words is None:
            locate(residual if positions is None else residual - positions[:, -residual.shape[1] :])

    def locate(embedded: Tensor) -> None:
        batch, width = embedded.shape[:2]
        if batch != len(prompts):
            raise LensError(
                f"These hooks are for {len(prompts)} prompts and the batch has {batch}. "
                "Pass the same prompts to `lens.fwd_hooks` and to the model."
            )
        if width == 1 and max(map(len, prompts)) > 1:  # one new token, the rest being cached
            aim([len(prompt) + 1 for prompt in prompts])
        else:
            aim([width - _start(adapter, p, row) for p, row in zip(prompts, embedded, strict=True)])

    def editor(name: str) -> Callable[..., Any]:
        return lambda activation, hook: current[name](activation)

    aim([len(prompt) for prompt in prompts])
    finders = {
        "hook_embed": on_embedding,
        "hook_pos_embed": on_positions,
        "blocks.0.hook_resid_pre": on_entry,
    }
    hooks = [(name, finder) for name, finder in finders.items() if name in adapter.hook_points]
    return [*hooks, *((name, editor(name)) for name in current)]


def _start(adapter: Adapter, prompt: Prompt, embedded: Float[Tensor, "pos d_model"]) -> int:
    if len(embedded) >= len(prompt):
        expected = adapter.model.W_E[list(prompt.ids)].to(embedded)
        unit = [F.normalize(side.detach().float(), dim=-1) for side in (expected, embedded)]
        cosines = unit[0] @ unit[1].T
        starts = range(len(embedded) - len(prompt) + 1)
        match = torch.stack([cosines.diagonal(start).mean() for start in starts])
        if match.max() >= RECOGNISED:
            return int((match >= match.max() - 1e-5).nonzero()[0])
    raise LensError(
        f"These hooks are for {prompt}, which is not in this batch. "
        "Pass the same prompts to `lens.fwd_hooks` and to the model."
    )
