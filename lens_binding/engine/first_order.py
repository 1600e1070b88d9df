"""What edits would do, estimated from the gradient at the unedited run."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.placement import Placed, Selection, tokens_second
from lens_binding.engine.rerun import Rerun, Scores, gradients, tracked
from lens_binding.recipes.site import Site


def first_order(
    rerun: Rerun, edits: Sequence[Placed], positions: int
) -> tuple[Scores, Float[Tensor, "example edit *head position"]]:
    """The unedited scores, and the effect of each edit at each of its heads and tokens alone."""
    seen: dict[Site, Tensor] = {}
    with rerun.engine.adapter.differentiating():
        scores = rerun.run(rerun.keeping([edit.site for edit in edits], seen), tracked)
        slopes = gradients(scores, [seen[edit.site] for edit in edits])
    effects, cells = [], (rerun.examples[:, None], rerun.positions)
    for edit, slope in zip(edits, slopes, strict=True):
        current, slope = (tokens_second(edit.site, x).float() for x in (seen[edit.site], slope))
        edited = current.clone()
        Selection(edit, enumerate(rerun.rows)).edit(edited)
        by_token = ((edited - current) * slope).sum(-1).cpu()
        totals = by_token.new_zeros(len(scores), positions, *by_token.shape[2:])
        effects.append(totals.index_put_(cells, by_token, accumulate=True).movedim(1, -1))
    return scores.detach(), torch.stack(effects, 1)
