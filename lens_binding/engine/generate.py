"""Generation under edits. The same tokens are edited with the model's cache and without it."""

from collections.abc import Callable, Collection, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lens_binding.engine.batching import Batch, batches, pad
from lens_binding.engine.engine import Engine, Shortcut
from lens_binding.engine.placement import Row, Variant, edit_hooks
from lens_binding.stimuli.prompt import Prompt

Choose = Callable[[Tensor, list[int]], Tensor]
"""(next-token logits, the prompt that each row continues) -> the next tokens."""


def sampler(temperature: float | int, seed: int, n_prompts: int) -> Choose:
    """Greedy at temperature 0. Each prompt has its own stream, so batching changes nothing."""
    seeds = torch.randint(2**62, (n_prompts,), generator=torch.Generator().manual_seed(seed))
    streams = [torch.Generator().manual_seed(int(s)) for s in seeds] if temperature else []

    def choose(logits: Float[Tensor, "batch vocab"], examples: list[int]) -> Int[Tensor, " batch"]:
        if not temperature:
            return logits.argmax(-1)
        draws = torch.cat([torch.rand(1, generator=streams[i]) for i in examples])
        cumulative = (logits / temperature).softmax(-1).cumsum(-1)
        point = draws.to(logits.device)[:, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, point)[:, 0]

    return choose


def generate(
    engine: Engine,
    prompts: Sequence[Prompt],
    edits: Variant,
    steps: int,
    choose: Choose,
    stop_at: Collection[int] = (),
) -> list[list[int]]:
    """Each prompt's new tokens, up to the first of `stop_at`."""
    engine = engine.suited_to({placed.site for placed in edits})
    adapter, budget = engine.adapter, engine.budget
    cached = engine.may(Shortcut.KV_CACHE)
    written: list[list[int]] = [[] for _ in prompts]

    def capacity(length: int) -> int:
        unembedded = 1 if engine.may(Shortcut.UNEMBED) else length + steps
        fits = budget.rows_per_step(length + steps, length + steps * (not cached), unembedded)
        return min(fits, budget.rows_kept(length + steps))

    for examples in batches(list(map(len, prompts)), capacity, engine.may(Shortcut.PADDING)):
        tokens, mask = pad([prompts[i].ids for i in examples], adapter.device)
        cache = adapter.new_cache(len(examples)) if cached else None
        writing = set(examples)
        for step in range(steps):
            rows = [Row(i, len(prompts[i]), len(prompts[i]) + step, edits) for i in examples]
            logits = engine.forward(Batch(tokens, mask), edit_hooks(rows), 1, cache).all()
            new = choose(logits[:, -1], examples).to(tokens.device)
            for example, token in zip(examples, new.tolist(), strict=True):
                if token in stop_at:
                    writing.discard(example)
                if example in writing:
                    written[example].append(token)
            if not writing:
                break
            tokens = new[:, None] if cached else torch.cat([tokens, new[:, None]], dim=1)
            mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        engine.advance(float(len(examples)))
    return written
