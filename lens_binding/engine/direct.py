"""Direct logit attribution: each sender's output, through the last norm at its frozen scale."""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.engine import Engine, Logits
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.rerun import Rerun, gradient_batches, gradients, tracked
from lens_binding.model.wiring import Wiring, frozen


def direct_effects(
    engine: Engine, wiring: Wiring, scoring: Scoring
) -> tuple[Float[Tensor, " example"], Float[Tensor, "example sender"]]:
    """The scores, and each sender's part along the direction in which its score rises."""
    starts = [len(prompt) - 1 for prompt in scoring.prompts]
    scores, effects = torch.empty(len(starts)), torch.zeros(len(starts), len(wiring.senders))
    norm = partial(wiring.normed, wiring.ports[-1])

    def work(engine: Engine, examples: list[int]) -> tuple[Tensor, Tensor]:
        rerun = Rerun(engine, scoring, examples, starts, wiring.sites())
        seen = {site: values[:, -rerun.tail :] for site, values in rerun.seen.items()}
        final = tracked(seen[wiring.end])
        with engine.adapter.differentiating(), wiring.last_norms_outputs() as normed:
            found = rerun.score(Logits(engine.adapter, final, unembedded=False))
            [direction] = gradients(found, normed or [final])
        parts = frozen(norm, wiring.here(final), wiring.outputs(seen))
        by_row = torch.einsum("btsd,btd->bs", parts, direction.to(parts)).cpu()
        return found.detach(), rerun.by_example(by_row)

    for examples, found in gradient_batches(engine, scoring, starts, 4 * len(wiring.senders), work):
        scores[examples], effects[examples] = found
    return scores, effects
