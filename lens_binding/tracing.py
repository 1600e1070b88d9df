"""From a subspace to its heads: choose them on some pairs, and try to refute them on others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from lens_binding.errors import LensError
from lens_binding.evidence.claims import Evidence, judge_task
from lens_binding.heads import draw_attention, draw_nodes, parse_head
from lens_binding.lens import Lens
from lens_binding.recipes.positions import Positions
from lens_binding.recipes.subspace import Subspace
from lens_binding.results.result import Result
from lens_binding.stimuli.pairs import Pairs
from lens_binding.study import Study

FITTED = "fitted"
SMALLEST_SHARE, SMALLEST_GAIN = 0.05, 0.1


class Aligned(NamedTuple):
    """Pairs, with the tokens to trace as `lens.trace` takes them."""

    pairs: Pairs
    at: Positions | None = None
    source: Positions | None = None


@dataclass(frozen=True, kw_only=True)
class TraceStudy(Study):
    """A study that fits a subspace, and ends in `confirm_trace`."""

    top: int = 5
    """How many writers and readers to confirm."""
    draws: int = 3
    """How many random subspaces it must beat."""

    def check(self) -> None:
        self.require(top=1, draws=1)
        super().check()

    def confirm(self, *given: Any, **words: Any) -> Result:
        """`confirm_trace`, with this study's parameters."""
        return confirm_trace(*given, **words, top=self.top, draws=self.draws, seed=self.seed)


def confirm_trace(
    lens: Lens,
    subspace: Subspace,
    discovery: Aligned,
    confirmation: Aligned,
    *,
    name: str = "the subspace",
    note: str = "",
    top: int = 5,
    draws: int = 5,
    seed: int = 0,
) -> Result:
    """A whole result, with claims about the `top` writers and readers among the heads."""
    graph, held_out = lens.graph(), confirmation.pairs
    layer = subspace.site.layer or 0
    if not 0 < layer + (subspace.site.kind != "resid_pre") < lens.shape.n_layers:
        raise LensError(f"No head comes before {subspace}, or none after. Choose a middle layer.")
    every = graph.trace(subspace, *discovery, draws=draws, seed=seed).mean("example")
    # Any subspace has heads that favour it, so each control chooses its own.
    all_writers, all_readers = _leaders(every.writes, top), _leaders(every.reads, top)
    found = graph.trace(subspace, *confirmation, draws=draws, exact=all_readers, seed=seed)
    first, writers, readers = every.sel(subspace=FITTED), all_writers[FITTED], all_readers[FITTED]
    written, read = _totals(found.writes, all_writers), _totals(found.reads, all_readers)

    evidence = [
        task_evidence(lens, held_out),
        Evidence(
            statement=f"A few heads write more of {name} than any do of random subspaces.",
            rung="decodable",
            measure="the top writers' share in its change",
            values=written[FITTED],
            controls=_controls(written),
            units=held_out.units(),
            min_margin=SMALLEST_SHARE,
        ),
        Evidence(
            statement="Swapping it into the top readers' inputs moves the answer.",
            rung="causal",
            measure="logit difference gained, summed over the inputs",
            values=read[FITTED],
            controls=_controls(read) | {"no swap": np.zeros(len(held_out))},
            units=held_out.units(),
            min_margin=SMALLEST_GAIN,
        ),
    ]
    heads = list(dict.fromkeys(_query_head(lens, node) for node in (*writers, *readers)))
    return Result(
        title=f"The heads that write and read {name}",
        summary=f"{note} It has rank {subspace.rank}, at {subspace.site.hook}.\n"
        f"Writers: {', '.join(writers)}. Readers: {', '.join(readers)}.".lstrip(),
        claims=judge_task(evidence, seed),
        metrics={"writers_share": written[FITTED].mean(), "readers_effect": read[FITTED].mean()},
        arrays={"writes": found.writes, "reads": found.reads},
        tables={
            "Writers, held out": _table(found.writes.loc[:, :, writers]),
            "Readers, held out": _table(found.reads.loc[:, [FITTED], readers]),
        },
        figures=[
            draw_nodes(
                "Who writes it",
                first.writes,
                "Each one's share in how the coordinates differ between the discovery pairs. The "
                f"embedding's is {float(first.writes.loc['embed']):.2f}. The top heads are ringed.",
                label="share",
                marked=writers,
            ),
            draw_nodes(
                "Who reads it",
                first.reads,
                "The logit difference gained when one input alone gets the clean coordinates, "
                "estimated from the gradient. The ringed ones are patched on held-out pairs.",
                label="effect",
                marked=readers,
            ),
            draw_attention(lens, held_out.clean[0], heads),
        ],
        objects={"subspace": subspace, "writers": writers, "readers": readers},
        provenance={"data_sha256": held_out.digest()},
    )


def task_evidence(lens: Lens, pairs: Pairs, scores: Iterable[Any] = ()) -> Evidence:
    """Unless this holds, nothing else that is found on these pairs says how the task is done.

    `scores` are those of the clean prompts and the corrupt ones, if they are known already.
    """
    sides = pairs.clean, pairs.corrupt
    clean, corrupt = scores or (lens.score(side, pairs.answer, pairs.foil) for side in sides)
    return Evidence(
        statement="The model does the task: clean prompts favour the answer over the foil.",
        rung="decodable",
        measure="logit difference",
        values=clean,
        controls={"corrupt prompts": corrupt, "no preference": 0 * clean},
        units=pairs.units(),
        min_margin=SMALLEST_GAIN,
    )


def _leaders(values: xr.DataArray, top: int) -> dict[str, list[str]]:
    """Each subspace's, among the heads."""
    table = values.to_pandas()
    heads = table.loc[:, [parse_head(name) is not None for name in table.columns]]
    return {label: list(row.nlargest(top).index) for label, row in heads.iterrows()}


def _totals(values: xr.DataArray, chosen: Mapping[str, list[str]]) -> dict[str, np.ndarray]:
    return {label: values.loc[:, label, names].values.sum(1) for label, names in chosen.items()}


def _controls(totals: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each random subspace apart. They vary, and half of them would beat their own mean."""
    return {label: values for label, values in totals.items() if label != FITTED}


def _table(values: xr.DataArray) -> pd.DataFrame:
    return values.mean("example").to_pandas().T.astype(float)


def _query_head(lens: Lens, node: str) -> tuple[int, int]:
    """A shared key or value head is drawn as the first head that uses it."""
    layer, head = parse_head(node) or (0, 0)
    return layer, head * (lens.shape.heads_per_key if node[-1] in "kv" else 1)
