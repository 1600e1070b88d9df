"""Controls that move every token exactly as far as a real edit does."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from lens_binding.engine.capture import capture
from lens_binding.engine.engine import Engine
from lens_binding.engine.placement import place_edits
from lens_binding.errors import LensError
from lens_binding.recipes.edits import Add
from lens_binding.recipes.recipe import Recipe
from lens_binding.stimuli.prompt import Prompt


def match_norms(
    engine: Engine,
    prompts: Sequence[Prompt],
    recipes: Sequence[Recipe],
    controls: Sequence[Sequence[Recipe]],
) -> list[list[Recipe]]:
    """Lengths and directions both come from the real run, in which edits compound over layers.

    A control that followed its own run would overshoot when stretched, and the next layer's edit
    would then undo it.
    """
    edits = place_edits(engine.adapter, recipes, prompts)
    cells = [
        (placed.site.hook, example, token.position)
        for placed in edits
        for example, tokens in enumerate(placed.tokens)
        for token in tokens
    ]
    if not cells or len(set(cells)) < len(cells):
        raise LensError("To measure edits, give some, and no two for one token at one hook.")
    for control in controls:
        placed = place_edits(engine.adapter, control, prompts)
        if [(p.site, p.tokens) for p in placed] != [(p.site, p.tokens) for p in edits]:
            raise LensError("Give each control the real recipes' sites and tokens, in their order.")

    reads = [replace(placed, edit=None, continues=False) for placed in edits]
    found = capture(engine, prompts, reads, edits, to_cpu=True, before_edits=True)

    def matched(control: Recipe, real: Recipe, before: torch.Tensor) -> Recipe:
        wanted, step = (recipe.edit.change(before) for recipe in (real, control) if recipe.edit)
        return replace(
            control, edit=Add(wanted.norm(dim=-1, keepdim=True) * F.normalize(step, dim=-1))
        )

    return [list(map(matched, control, recipes, found)) for control in controls]
