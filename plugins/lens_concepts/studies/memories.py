"""Do an MLP's keys and values belong together?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch

import lens_binding as lb
from lens_concepts.memories import key_triggers, largest_sub_updates, value_vectors
from lens_concepts.studies.base import CorpusStudy, at_depth
from lens_concepts.vocabulary import listed, promoted, top_tokens

TESTED, LISTED, DRAWN = 256, 20, 4


@dataclass(frozen=True, kw_only=True)
class Memories(CorpusStudy):
    """Find what fires an MLP's neurons, what they write, and which ones a prompt uses most."""

    layer: int | None = None
    """By default, at five sixths of the depth."""
    prompt: str = "The recipe calls for two cups of"
    """Whose largest sub-updates are listed."""
    passages: int = 128
    """How many passages to search."""

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 8}}

    def run(self, lens: lb.Lens) -> lb.Result:
        layer = at_depth(lens, 5 / 6) if self.layer is None else self.layer
        updates = largest_sub_updates(lens, self.prompt, layer)
        triggers, values = (
            key_triggers(lens, self.ordinary(lens, 32), layer),
            value_vectors(lens, layer),
        )
        neurons = np.random.default_rng(self.seed).permutation(len(values))[:TESTED].tolist()
        logits, following = promoted(lens, values[neurons]), triggers.contexts[neurons, :, -1]

        def percentile(tokens: torch.Tensor) -> np.ndarray:
            above = [(logits < own[:, None]).float().mean(1) for own in logits.gather(1, tokens).T]
            return torch.stack(above).mean(0).numpy()

        own = percentile(following)
        evidence = lb.Evidence(
            statement="A neuron's value promotes the tokens that follow its key's triggers.",
            rung="decodable",
            measure="their rank in the vocabulary, from 0 to 1",
            values=own,
            controls={"another neuron's triggers": percentile(following.roll(1, 0))},
            units=neurons,
            min_margin=0.05,
        )
        best = [neurons[index] for index in np.argsort(-own)[:LISTED]]
        table = pd.DataFrame(
            {
                "neuron": best,
                "fired most by": [triggers.text(lens, neuron) for neuron in best],
                "promotes": map(listed, top_tokens(lens, values[best], 8)),
            }
        )
        shown = updates.neuron[:DRAWN].tolist()
        active = lens.capture([self.prompt], lb.Site("post", layer))[:, shown].T
        return lb.Result(
            title=f"Layer {layer}'s MLP as a memory",
            summary=f"{len(neurons)} random neurons are tested, each on its {following.shape[1]} "
            "strongest triggers.",
            claims=lb.judge([evidence], self.seed),
            metrics={"trigger_rank": own.mean()},
            tables={
                "The neurons that agree best": table,
                "The prompt's largest sub-updates": updates,
            },
            figures=[
                lb.Figure.tokens(
                    "Where the prompt's top neurons fire",
                    [[f"{neuron}: ", *lens.tokens(self.prompt)[1:]] for neuron in shown],
                    [np.append(0, row[1:]) for row in active.numpy()],
                )
            ],
        )
