"""A set of edges, as a value that can be tested, saved and exported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb


@lb.storable
@dataclass(frozen=True, repr=False)
class Circuit(lb.Saved):
    edges: Sequence[tuple[str, str, float]]
    """Each sender, receiver and score, best first."""
    sharing: int = 1
    """How many heads share each key and value."""
    model: str | None = None
    """The `lens.name` that it was found on. Other models refuse it, unless this is None."""

    @classmethod
    def choose(
        cls,
        lens: lb.Lens,
        scores: xr.DataArray,
        *,
        size: int | None = None,
        threshold: float | int | None = None,
        ranking: xr.DataArray | None = None,
    ) -> "Circuit":
        """The best so many edges, or all that reach a threshold: by magnitude or `ranking`."""
        if (size is None) == (threshold is None) or (size or 0) < 0:
            raise lb.LensError("Give a circuit either a size, of 0 or more edges, or a threshold.")
        if scores.dims != ("sender", "receiver"):
            raise lb.LensError(f"The scores have the axes {scores.dims}. Sum away the positions.")
        ranked = (abs(scores) if ranking is None else ranking).to_series().dropna()
        ranked = ranked.sort_values(ascending=False, kind="stable")
        kept = scores.to_series()[
            (ranked.iloc[:size] if threshold is None else ranked[ranked >= threshold]).index
        ]
        edges = tuple(
            (sender, receiver, float(score)) for (sender, receiver), score in kept.items()
        )
        return cls(edges, lens.shape.heads_per_key, lens.name)

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        return f"Circuit({len(self)} edges from {len(self.heads)} heads, model={self.model!r})"

    @property
    def heads(self) -> list[str]:
        """Those that send along some edge, best first."""
        return list(dict.fromkeys(sender for sender, _, _ in self.edges if lb.parse_head(sender)))

    def owners(self, receiver: str) -> list[str]:
        """The nodes that a receiver belongs to. A shared key or value has those that send here."""
        if (head := lb.parse_head(receiver)) is None:
            return [receiver]
        count = 1 if receiver.endswith("q") else self.sharing
        group = [lb.head_name((head[0], head[1] * count + offset)) for offset in range(count)]
        return [name for name in group if name in self.heads] or group[:1]

    def without(self, sender: str) -> "Circuit":
        return replace(self, edges=tuple(edge for edge in self.edges if edge[0] != sender))

    def random(self, graph: lb.Graph, seed: int = 0) -> "Circuit":
        """A control: as many edges, from anywhere."""
        drawn = (
            graph.edges.to_series().loc[lambda exists: exists].sample(len(self), random_state=seed)
        )
        return replace(
            self, edges=tuple((sender, receiver, 0.0) for sender, receiver in drawn.index)
        )

    # Testing.

    def faithfulness(self, lens: lb.Lens, pairs: lb.Pairs) -> xr.DataArray:
        """For each pair. The mean is (circuit − corrupt) / (clean − corrupt)."""
        return self._shares(lens, pairs, [self]).isel(circuit=0, drop=True)

    def knock_out(self, lens: lb.Lens, pairs: lb.Pairs) -> xr.DataArray:
        """The faithfulness lost without each head, as (example, sender), from `whole`."""
        shares = self._shares(lens, pairs, [self, *map(self.without, self.heads)]).values
        axes = {"example": range(len(pairs)), "sender": self.heads}
        lost = xr.DataArray(shares[:, :1] - shares[:, 1:], axes)
        return lost.assign_coords(whole=("example", shares[:, 0]))

    def mask(self, graph: lb.Graph) -> xr.DataArray:
        """For `graph.score`."""
        kept = xr.zeros_like(graph.edges)
        for sender, receiver, _ in self.edges:
            kept.values[
                kept.get_index("sender").get_loc(sender),
                kept.get_index("receiver").get_loc(receiver),
            ] = True
        return kept

    def _shares(
        self, lens: lb.Lens, pairs: lb.Pairs, circuits: Sequence["Circuit"]
    ) -> xr.DataArray:
        if self.model not in (None, lens.name):
            raise lb.LensError(f"This circuit was found on {self.model}, not {lens.name}.")
        graph = lens.graph()
        masks = [np.zeros(graph.edges.shape), graph.edges, *(c.mask(graph) for c in circuits)]
        scores = graph.score(pairs, masks)
        gains = scores - scores.values[:, :1]
        if abs(gains.values[:, 1].mean()) < 1e-4:
            raise lb.LensError(
                "Clean and corrupt prompts score alike, which leaves nothing to keep."
            )
        return gains[:, 2:] / gains.values[:, 1].mean()

    # Exporting.

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.edges), columns=["sender", "receiver", "score"])

    def to_dot(self) -> str:
        """For Graphviz."""
        lines = []
        for sender, receiver, score in self.edges:
            letter = receiver[-1] if lb.parse_head(receiver) else ""
            look = (
                f'label="{letter}", color={"blue" if score > 0 else "red"}, tooltip="{score:.4g}"'
            )
            lines += [f'  "{sender}" -> "{owner}" [{look}];' for owner in self.owners(receiver)]
        return "\n".join(["digraph circuit {", "  rankdir=BT;", *lines, "}", ""])
