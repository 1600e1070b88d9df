"""Does copying run through the subspace that two kinds of head share?"""

import random
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import xarray as xr

import lens_binding as lb
from lens_concepts.bridging import (
    bridge,
    copying_accuracy,
    only_in_keys,
    read_by,
    without_in_keys,
    written_by,
)

BRIDGE, RANDOM, OTHERS = "the bridge", "random subspaces", "random heads' bridge"
COMPARED_RANK = 10


@dataclass(frozen=True, kw_only=True)
class Bridge(lb.Study):
    """Pool what previous-token heads write and induction heads read, and cut it from the keys."""

    heads: int = 5
    """How many heads of each kind."""
    rank: int | None = None
    """By default, that of one head."""
    n: int = 20
    """How many random sequences find the heads. As many test the copying."""
    draws: int = 2
    """How many random subspaces the controls average."""

    presets: ClassVar[lb.Presets] = {"tiny": {"heads": 2, "n": 2, "draws": 1}}

    def check(self) -> None:
        self.require(heads=1, n=1, draws=1, rank=1)

    def run(self, lens: lb.Lens) -> lb.Result:
        if lens.shape.n_layers < 2:
            raise lb.LensError(
                "A bridge joins two layers, and this model has one. Use a deeper one."
            )
        scores = lb.detect_heads(lens, self.n, seed=self.seed).mean("example")
        readers = list(scores.loc["induction", 1:].to_series().nlargest(self.heads).index)
        earlier = scores.loc["previous token", : max(readers)[0] - 1]
        writers = list(earlier.to_series().nlargest(self.heads).index)
        rank, rng = self.rank or lens.shape.d_head, random.Random(self.seed)
        found = bridge(lens, writers, readers, rank)

        def elsewhere(heads: list[lb.Head]) -> list[lb.Head]:
            free = sorted(set(np.ndindex(scores.shape[1:])) - {*writers, *readers}) or heads
            like = heads[: len(free)]
            return lb.random_heads(like, free, 1, rng.randrange(2**31))[
                "random heads, same layers"
            ][0]

        subspaces = {
            BRIDGE: [found],
            RANDOM: [found.random(self.seed + draw) for draw in range(self.draws)],
            OTHERS: [
                bridge(lens, elsewhere(writers), elsewhere(readers), rank)
                for _ in range(self.draws)
            ],
        }
        layers = range(min(readers)[0], lens.shape.n_layers)
        sequences = lb.repeating_tokens(lens, self.n, seed=self.seed + 1)

        def accuracy(edit: lb.WeightEdit) -> np.ndarray:
            with lens.weights.edited(edit):
                return copying_accuracy(lens, sequences)

        intact = copying_accuracy(lens, sequences)
        removed, kept = (
            {
                name: np.mean([accuracy(edit(lens, s, layers)) for s in own], 0)
                for name, own in subspaces.items()
            }
            for edit in (without_in_keys, only_in_keys)
        )

        # The readers' own directions are in the bridge, so this asks about the writers' alone.
        rivals = [elsewhere(writers) for _ in range(self.draws)]
        written, *others = (
            intact - accuracy(without_in_keys(lens, bridge(lens, heads, [], rank), layers))
            for heads in (writers, *rivals)
        )

        def claim(statement: str, measure: str, values: dict[str, np.ndarray]) -> lb.Evidence:
            return lb.Evidence(
                statement=statement,
                rung="causal",
                measure=measure,
                values=values[BRIDGE],
                controls={name: values[name] for name in (RANDOM, OTHERS)},
                units=range(self.n),
                min_margin=0.1,
            )

        evidence = [
            claim(
                "Taking the bridge out of the keys stops copying.",
                "accuracy lost",
                {n: intact - own for n, own in removed.items()},
            ),
            claim("Keys that read only the bridge still copy.", "accuracy", kept),
            lb.Evidence(
                statement="What the previous-token heads write is part of what is needed.",
                rung="causal",
                measure="accuracy lost without it",
                values=written,
                controls={"what random heads write": np.mean(others, 0)},
                units=range(self.n),
                min_margin=0.1,
            ),
        ]
        return lb.Result(
            title="The bridge subspace",
            summary=f"Rank {found.rank}, in the keys of every head from layer {layers[0]} on. The "
            "test is to copy random tokens that repeat.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "copying_accuracy": intact.mean(),
                "without_bridge": removed[BRIDGE].mean(),
                "without_random": removed[RANDOM].mean(),
                "only_bridge": kept[BRIDGE].mean(),
            },
            figures=[_matches(lens, writers, readers)],
            objects={"bridge": found, "writers": writers, "readers": readers},
        )


def _matches(lens: lb.Lens, writers: list[lb.Head], readers: list[lb.Head]) -> lb.Figure:
    written = [written_by(lens, head, COMPARED_RANK) for head in writers]
    read = [read_by(lens, head, COMPARED_RANK) for head in readers]
    angles = [[lb.principal_angles(one, other)[0] for other in read] for one in written]
    axes = {"previous-token head": writers, "induction head": readers}
    return lb.Figure.heatmap(
        "How well the heads' subspaces match",
        xr.DataArray(
            np.cos(np.radians(angles)), {n: list(map(lb.head_name, own)) for n, own in axes.items()}
        ),
        f"The largest cosine between the top {COMPARED_RANK} directions of one's OV output and the "
        "other's QK key input.",
        label="cosine",
        limit=1,
    )
