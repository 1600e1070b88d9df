"""Generation under edits. The same tokens are edited with the model's cache and without it."""

from collections.abc import Callable, Collection, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lens_binding.engine.batching import Batch, pad
from lens_binding.engine.engine import Engine, Shortcut
from lens_binding.engine.placement import Row, Variant, edit_hooks
from lens_binding.stimuli.prompt import Prompt

MOST_SPREAD = 4  # steps' worth of tokens in the prompts' own pass

Choose = Callable[[Tensor, list[int], int], Tensor]
"""(next-token logits, the prompt that each row continues, the step) -> the next tokens."""


def sampler(temperature: float | int, seed: int, n_prompts: int, steps: int) -> Choose:
    """Greedy at temperature 0. Each prompt has its own draws, so batching changes nothing."""
    if not temperature:
        return lambda logits, examples, step: logits.argmax(-1)
    seeds = torch.randint(2**62, (n_prompts,), generator=torch.Generator().manual_seed(seed))
    streams = (torch.Generator().manual_seed(own) for own in seeds.tolist())
    draws = torch.stack([torch.rand(steps, generator=stream) for stream in streams])

    def choose(
        logits: Float[Tensor, "batch vocab"], examples: list[int], step: int
    ) -> Int[Tensor, " batch"]:
        cumulative = (logits / temperature).softmax(-1).cumsum(-1)
        point = draws[examples, step, None].to(logits.device) * cumulative[:, -1:]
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

    def capacity(length: int) -> int:
        unembedded = 1 if engine.may(Shortcut.UNEMBED) else length + steps
        # A cached step has one token a row, and reads all of the weights however few rows it has.
        computed, spread = (length, min(steps, MOST_SPREAD)) if cached else (length + steps, 1)
        fits = budget.rows_per_step(length + steps, computed, unembedded, spread)
        return min(fits, budget.rows_kept(length + steps))

    def work(engine: Engine, examples: list[int]) -> dict[int, list[int]]:
        tokens, mask = pad([prompts[i].ids for i in examples], adapter.device)
        cache = adapter.new_cache(len(examples)) if cached else None
        writing, written = set(examples), {example: list[int]() for example in examples}
        for step in range(steps):
            rows = [Row(i, len(prompts[i]), len(prompts[i]) + step, edits) for i in examples]
            logits = engine.forward(Batch(tokens, mask), edit_hooks(rows), 1, cache).all()
            new = choose(logits[:, -1], examples, step).to(tokens.device)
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

    parts = engine.each_batch(list(map(len, prompts)), capacity, work, (prompts, steps), steps > 1)
    every = {example: ids for _, written in parts for example, ids in written.items()}
    return [every[example] for example in range(len(prompts))]
