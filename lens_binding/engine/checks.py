"""Try each shortcut on a tiny input, and keep those that agree with a plain hooked forward pass."""

from dataclasses import dataclass

import torch
from accelerate.utils.memory import should_reduce_batch_size
from jaxtyping import Float, Int
from torch import Tensor

from lens_binding import products
from lens_binding.engine.batching import Budget
from lens_binding.engine.capture import capture
from lens_binding.engine.engine import Engine, Logits, Shortcut
from lens_binding.engine.generate import generate
from lens_binding.engine.placement import place
from lens_binding.engine.scan import scan
from lens_binding.engine.scoring import Reading, Scorer
from lens_binding.errors import first_line
from lens_binding.model.adapter import Adapter
from lens_binding.recipes.edits import Scale
from lens_binding.recipes.positions import At
from lens_binding.recipes.recipe import Recipe
from lens_binding.recipes.site import Site
from lens_binding.stimuli.prompt import Prompt

BUILDS_ON = {
    Shortcut.RESUME: Shortcut.UNEMBED,
    Shortcut.PREFIX: Shortcut.RESUME,
    Shortcut.SHARED_QKV: Shortcut.RESUME,
}
# The error allowed, as a share of the outputs' spread, by bytes per number.
TOLERANCE = {2: 0.05, 4: 1e-3, 8: 1e-3}


@dataclass(frozen=True)
class Checked:
    kept: frozenset[Shortcut]
    dropped: dict[str, str]
    """Each dropped shortcut, and why."""

    @staticmethod
    def none(reason: str) -> "Checked":
        return Checked(frozenset(), {shortcut.value: reason for shortcut in Shortcut})


def check_shortcuts(adapter: Adapter) -> Checked:
    if adapter.shape.n_ctx < 4:
        return Checked.none("the context is too short to check it")
    plain = _probe(adapter, frozenset())

    def objection(shortcuts: frozenset[Shortcut]) -> str | None:
        try:
            outputs = zip(_probe(adapter, shortcuts), plain, strict=True)
            worst = max(_excess(fast, expected, adapter.dtype) for fast, expected in outputs)
        except Exception as error:
            if should_reduce_batch_size(error):
                raise  # no fault of the shortcuts, and the verdict would be kept
            return f"it raised {first_line(error)}"
        return None if worst <= 1 else f"its error was {worst:.3g} times the tolerance"

    is_wide = adapter.shape.d_model >= products.NARROWEST
    suits_onednn = is_wide and adapter.device.type == "cpu" and products.onednn_is_faster()
    offered = [shortcut for shortcut in Shortcut if shortcut != Shortcut.ONEDNN or suits_onednn]
    if objection(frozenset(offered)) is None:
        return Checked(frozenset(offered), {})
    kept: frozenset[Shortcut] = frozenset()
    dropped = {}
    for shortcut in offered:
        base = BUILDS_ON.get(shortcut)
        reason = f"it builds on {base}" if base in dropped else objection(kept | {shortcut})
        if reason:
            dropped[shortcut.value] = reason
        else:
            kept |= {shortcut}
    return Checked(kept, dropped)


class _BothReadouts(Scorer):
    def __init__(self, n_prompts: int) -> None:
        self.readings = [Reading(index) for index in range(n_prompts)]

    def read(self, logits: Logits, readings: Int[Tensor, " batch"]) -> Float[Tensor, "batch logit"]:
        every = logits.all()[:, -1]
        some = logits.of(torch.arange(min(32, every.shape[1])).expand(len(every), -1))
        # Repeated, so that a few wrong logits are not lost among the vocabulary's right ones.
        return torch.cat([every, some.repeat(1, every.shape[1] // some.shape[1])], dim=1)


def _probe(adapter: Adapter, shortcuts: frozenset[Shortcut]) -> list[Tensor]:
    """A scan, a capture and two steps of generation, on two prompts of unequal length."""
    engine, shape = Engine(adapter, shortcuts, Budget(adapter), retries=False), adapter.shape
    length, middle = min(6, shape.n_ctx - 1), shape.n_layers // 2
    ids = torch.randint(shape.d_vocab, (2, length), generator=torch.Generator().manual_seed(0))
    prompts = [Prompt(tuple(ids[i, : length - i].tolist()), "check") for i in range(2)]
    changes = [("resid_pre", middle, -1.0), *(("resid_post", 0, factor) for factor in (-1.0, 0.5))]
    edits = [
        place(adapter, Recipe(Site(hook, layer), At(-2), Scale(factor)), prompts)
        for hook, layer, factor in changes
    ]
    read = place(adapter, Recipe(Site("resid_post", middle), At(-2)), prompts)
    steps: list[list[Tensor]] = [[], []]

    def force(logits: Tensor, examples: list[int], step: int) -> Tensor:
        for example, row in zip(examples, logits, strict=True):
            steps[example].append(row)
        return ids[examples, 0]

    with engine.multiplying():
        generate(engine, prompts, edits[:1], 2, force)
        scores = scan(engine, prompts, [(), *([edit] for edit in edits)], _BothReadouts(2))
        captured = capture(engine, prompts, [read], edits[:1])
    return [scores, *captured, torch.stack(steps[0] + steps[1])]


def _excess(fast: Tensor, plain: Tensor, dtype: torch.dtype) -> float:
    """The worst row's error, in units of what rounding could explain."""
    fast, plain = fast.float().cpu(), plain.float().cpu()
    error = (fast - plain).square().mean(-1).sqrt()
    rounding = 2 * torch.finfo(dtype).eps * plain.square().mean(-1).sqrt()
    allowed = TOLERANCE[dtype.itemsize] * plain.std(-1) + rounding
    return float((error / allowed.clamp(min=1e-12)).nan_to_num(torch.inf).max())
