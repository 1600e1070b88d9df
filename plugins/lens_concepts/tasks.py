"""Task vectors (Hendel et al.): a few-shot prompt's last state, patched into a zero-shot prompt."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_concepts.steering import Step
from lens_concepts.tables import Example, read_examples


@lb.storable
@dataclass(frozen=True, eq=False, repr=False)
class Become(lb.Patch):
    subspace: lb.Subspace
    """So that another model refuses it."""


@lb.storable
@dataclass(frozen=True, eq=False)
class TaskVector(lb.Saved):
    subspace: lb.Subspace
    """Along what the demonstrations add. Its origin is the zero-shot state."""
    state: Float[Tensor, " d_model"]
    adds: bool = False
    """Add what the demonstrations add, and so keep what the state holds of the query."""

    def recipe(self) -> lb.Recipe:
        """For a prompt that `ask` wrote."""
        step = Step(self.subspace, float((self.state - self.subspace.origin).norm()))
        edit = step if self.adds else Become(self.state, self.subspace)
        return lb.Recipe(self.subspace.site, lb.Last(), edit)


def ask(query: str, shown: Sequence[Example] = ()) -> str:
    return "".join(f"{own.input} -> {own.output}\n" for own in shown) + f"{query} ->"


def task_vectors(
    lens: lb.Lens,
    examples: Any,
    layers: Iterable[int],
    *,
    shots: int = 5,
    prompts: int = 8,
    seed: int = 0,
) -> dict[int, TaskVector]:
    """For each layer, the mean over a few prompts, each with a dummy query of its own."""
    examples, rng = read_examples(examples), random.Random(seed)
    if len(examples) < 2:
        raise lb.LensError("A task vector needs two examples or more. Add some.")
    drawn = [rng.sample(examples, min(shots + 1, len(examples))) for _ in range(prompts)]
    sites = {layer: lb.residual(layer) for layer in layers}
    texts = [ask(dummy.input, shown * few) for few in (1, 0) for dummy, *shown in drawn]
    vectors, captured = {}, lens.capture(texts, list(sites.values()), lb.Last())
    for (layer, site), x in zip(sites.items(), captured, strict=True):
        few_shot, zero_shot = x.view(2, prompts, -1).mean(1)
        vectors[layer] = TaskVector(
            lb.Subspace(few_shot - zero_shot, site, lens.name, zero_shot), few_shot
        )
    return vectors


def answers_rightly(
    lens: lb.Lens,
    prompts: Sequence[str],
    examples: Sequence[Example],
    under: Sequence[lb.Recipe] = (),
) -> np.ndarray:
    """Whether the greedy answer is the output, with no more of a word after it."""
    longest = max(len(lens.answer_ids(ask("a"), [f" {own.output}"])[0]) for own in examples)
    written = lens.generate(prompts, under=under, max_new_tokens=longest + 1)
    rests = (
        text.lstrip(" ").partition(own.output) for text, own in zip(written, examples, strict=True)
    )
    return np.array(
        [bool(found) and not before and not rest[:1].isalnum() for before, found, rest in rests],
        float,
    )
