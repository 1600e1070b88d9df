"""Path patching: change what one sender gives some receivers, and leave all else as it is.

The receivers' new values are worked out from the two unedited runs, and patched in by a scan.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.capture import capture
from lens_binding.engine.engine import Engine, Found
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.placement import Placed, Token, Variant, number
from lens_binding.engine.rerun import gradient_batches
from lens_binding.engine.scan import scan
from lens_binding.model.wiring import Seen, Wiring
from lens_binding.recipes.edits import Add, Patch
from lens_binding.recipes.site import Site

VARIANTS_AT_ONCE = 256


@dataclass(frozen=True)
class Contrast:
    """How the clean runs of some pairs differ from the corrupt ones, at the chosen tokens."""

    engine: Engine
    wiring: Wiring
    scoring: Scoring
    examples: list[int]
    starts: list[int]
    """Every corrupt prompt's first chosen token."""
    tokens: list[list[Token]]
    corrupt: Seen
    changes: Float[Tensor, "token sender d_model"]

    def delivered(self, receiver: str, step: Float[Tensor, "token d_model"]) -> Placed:
        """The edit by which this receiver alone sees the step added to the stream."""
        wiring, port = self.wiring, self.wiring.port_of(receiver)
        if port.kind == "logits":
            return Placed(wiring.end, Add(step), self.tokens)
        stream = wiring.stream(port, self.corrupt)
        if port.kind == "mlp":
            output = wiring.mlp_output(port, stream + step.to(stream))
            return Placed(Site("mlp_out", port.layer), Patch(output), self.tokens)
        name, letter = receiver.split()
        head = int(name.partition(".")[2])
        normed = wiring.normed(port, stream + step.to(stream)) - wiring.normed(port, stream)
        own = self.corrupt[Site(letter, port.layer)][:, head]
        values = own + normed @ wiring.reading_weights(port.layer, letter)[head]
        return Placed(Site(letter, port.layer, head), Patch(values), self.tokens)

    def scan(self, variants: Iterator[Variant]) -> Float[Tensor, "example variant"]:
        """The unedited score, and then each variant's. Only a few are held at a time."""
        engine, parts = self.engine.quiet(), list[Tensor]()
        prompts = [self.scoring.prompts[i] for i in self.examples]
        scorer = self.scoring.scorer(engine, self.examples)
        while (some := list(islice(variants, VARIANTS_AT_ONCE))) or not parts:
            parts.append(scan(engine, prompts, [(), *some], scorer)[:, bool(parts) :])
        return torch.cat(parts, 1)


def contrasts(
    engine: Engine,
    wiring: Wiring,
    scoring: Scoring,
    matched: Sequence[Sequence[tuple[int, int]]],
    work: Callable[[Contrast], Found],
) -> Iterator[tuple[list[int], Found]]:
    """`matched` has each pair's clean and corrupt positions."""
    starts = [
        min((target for _, target in row), default=len(prompt) - 1)
        for row, prompt in zip(matched, scoring.prompts, strict=True)
    ]
    read = [Site(letter, layer) for layer in wiring.layers for letter in wiring.heads]

    def seen(
        engine: Engine, side: int, examples: list[int], sites: list[Site]
    ) -> tuple[list[list[Token]], Seen]:
        tokens = number([pair[side] for pair in matched[i]] for i in examples)
        prompts = [(scoring.reference, scoring.prompts)[side][i] for i in examples]
        found = capture(engine.quiet(), prompts, [Placed(site, None, tokens) for site in sites])
        return tokens, dict(zip(sites, found, strict=True))

    def on_pairs(engine: Engine, examples: list[int]) -> Found:
        changes = wiring.outputs(seen(engine, 0, examples, wiring.sites())[1])
        tokens, corrupt = seen(engine, 1, examples, [*wiring.sites(), *read])
        changes -= wiring.outputs(corrupt)
        return work(Contrast(engine, wiring, scoring, examples, starts, tokens, corrupt, changes))

    return gradient_batches(engine, scoring, starts, 4 * len(wiring.senders), on_pairs)


def patch_paths(
    contrast: Contrast, senders: Sequence[int], groups: Sequence[Sequence[str]]
) -> tuple[Float[Tensor, " example"], Float[Tensor, "example sender group"]]:
    """The unedited scores, and each path's. NaN where the sender comes before no receiver."""
    upstream = {name: contrast.wiring.port_of(name).upstream for group in groups for name in group}
    reached = [[[n for n in group if s < upstream[n]] for group in groups] for s in senders]
    scores = contrast.scan(
        [contrast.delivered(name, contrast.changes[:, sender]) for name in names]
        for sender, row in zip(senders, reached, strict=True)
        for names in row
        if names
    )
    paths = torch.full((len(scores), len(senders), len(groups)), torch.nan)
    paths[:, torch.tensor([[bool(names) for names in row] for row in reached])] = scores[:, 1:]
    return scores[:, 0], paths
