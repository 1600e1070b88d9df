"""From a subspace to its heads: choose them on some pairs, and try to refute them on others."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from lens_binding.errors import LensError
from lens_binding.evidence.claims import Evidence, judge
from lens_binding.heads import draw_attention, draw_nodes, parse_head
from lens_binding.lens import Lens
from lens_binding.recipes.positions import Positions
from lens_binding.recipes.subspace import Subspace
from lens_binding.results.result import Result
from lens_binding.stimuli.pairs import Pairs

FITTED, RANDOM = "fitted", "random subspaces"
SMALLEST_SHARE, SMALLEST_GAIN = 0.05, 0.1


class Aligned(NamedTuple):
    """Pairs, with the tokens to trace as `lens.trace` takes them."""

    pairs: Pairs
    at: Positions | None = None
    source: Positions | None = None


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
    first = graph.trace(subspace, *discovery, draws=0).mean("example").sel(subspace=FITTED)
    writers, readers = _leaders(first.writes, top), _leaders(first.reads, top)
    if not (writers and readers):
        raise LensError(f"No head comes before {subspace}, or none after. Choose a middle layer.")
    found = graph.trace(subspace, *confirmation, draws=draws, exact=readers, seed=seed)
    written = _with_control(found.writes.sel(sender=writers))
    read = _with_control(found.reads.sel(receiver=readers))
    others = [s for s in _heads(found.sender) if s not in writers]
    typical = found.writes.sel(subspace=FITTED, sender=others).mean("sender").fillna(0)

    evidence = [
        Evidence(
            statement=f"{len(writers)} heads write {name} more than they write any other.",
            rung="decodable",
            measure="their share of its change",
            values=written.loc[FITTED].sum("sender"),
            controls={
                RANDOM: written.loc[RANDOM].sum("sender"),
                "as many other heads": len(writers) * typical,
            },
            units=held_out.units(),
            min_margin=SMALLEST_SHARE,
        ),
        Evidence(
            statement=f"{len(readers)} heads' inputs read it: swapping it in there moves the "
            "answer.",
            rung="causal",
            measure="logit difference gained, summed over the inputs",
            values=read.loc[FITTED].sum("receiver"),
            controls={RANDOM: read.loc[RANDOM].sum("receiver"), "no swap": np.zeros(len(held_out))},
            units=held_out.units(),
            min_margin=SMALLEST_GAIN,
        ),
    ]
    heads = list(dict.fromkeys(_query_head(lens, node) for node in (*writers, *readers)))
    return Result(
        title=f"The heads that write and read {name}",
        summary=f"{note} It has rank {subspace.rank}, at {subspace.site.hook}.\n"
        f"Writers: {', '.join(writers)}. Readers: {', '.join(readers)}.".lstrip(),
        claims=judge(evidence, seed),
        metrics={
            "writers_share": written.loc[FITTED].sum("sender").mean(),
            "readers_effect": read.loc[FITTED].sum("receiver").mean(),
        },
        arrays={"writes": found.writes, "reads": found.reads},
        tables={"Writers, held out": _table(written), "Readers, held out": _table(read)},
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


def _heads(names: xr.DataArray) -> list[str]:
    return [name for name in names.values.tolist() if parse_head(name)]


def _leaders(values: xr.DataArray, top: int) -> list[str]:
    ranked = values.to_series()[_heads(values[values.dims[0]])].nlargest(top)
    return list(ranked.index)


def _with_control(values: xr.DataArray) -> xr.DataArray:
    kinds = [
        values.sel(subspace=FITTED, drop=True),
        values.drop_sel(subspace=FITTED).mean("subspace"),
    ]
    return xr.concat(kinds, pd.Index([FITTED, RANDOM], dtype=object, name="subspace"))


def _table(values: xr.DataArray) -> pd.DataFrame:
    return values.mean("example").to_pandas().T.astype(float)


def _query_head(lens: Lens, node: str) -> tuple[int, int]:
    """A shared key or value head is drawn as the first head that uses it."""
    layer, head = parse_head(node) or (0, 0)
    return layer, head * (lens.shape.n_heads // lens.shape.n_kv_heads if node[-1] in "kv" else 1)
