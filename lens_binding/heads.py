"""Recipes for sets of attention heads, the random sets that they must beat, and their picture."""

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from lens_binding.lens import Lens
from lens_binding.recipes.edits import Patch
from lens_binding.recipes.positions import Every, Positions
from lens_binding.recipes.recipe import Recipe
from lens_binding.recipes.site import Site
from lens_binding.results.figures import Figure

MAX_DRAWN_TOKENS = 128

Head = tuple[int, int]
"""(layer, head)"""
HeadOutputs = Mapping[Head, Tensor]
"""Each head's `z`, as (token, d_head)."""


def read_heads(
    lens: Lens, prompts: Any, heads: Iterable[Head], at: Positions | None = None
) -> HeadOutputs:
    """These heads' outputs at the chosen tokens, or at every one, from a single pass."""
    wanted = sorted(set(heads))
    sites = [Site("z", layer, head) for layer, head in wanted]
    return dict(zip(wanted, lens.capture(prompts, sites, at), strict=True))


def patch_heads(
    heads: Iterable[Head], outputs: HeadOutputs, at: Positions | None = None
) -> list[Recipe]:
    """Give these heads the outputs that they had in another run."""
    return [
        Recipe(Site("z", layer, head), at or Every(), Patch(outputs[layer, head]))
        for layer, head in heads
    ]


def mean_ablate_heads(
    heads: Iterable[Head], outputs: HeadOutputs, at: Positions | None = None
) -> list[Recipe]:
    """Knock these heads out: each gives its mean output, whatever the prompt."""
    means = {head: outputs[head].mean(0) for head in heads}
    return patch_heads(means, means, at)


def random_heads(
    like: Sequence[Head], among: Sequence[Head], draws: int, seed: int = 0
) -> dict[str, list[list[Head]]]:
    """Two controls, each `draws` sets as large as `like`: from anywhere, and from its layers."""
    rng = random.Random(seed)

    def beside() -> list[Head]:
        free, chosen = rng.sample(among, len(among)), []
        for layer, _ in like:  # from the nearest layer that has a head left
            chosen.append(min(free, key=lambda other: abs(other[0] - layer)))
            free.remove(chosen[-1])
        return chosen

    return {
        "random heads": [rng.sample(among, len(like)) for _ in range(draws)],
        "random heads, same layers": [beside() for _ in range(draws)],
    }


def head_name(head: Head) -> str:
    return f"{head[0]}.{head[1]}"


def parse_head(name: str) -> Head | None:
    """The head in a sender's or a receiver's name, if it has one: (9, 6) for "9.6" and "9.6 q"."""
    found = re.match(r"(\d+)\.(\d+)", name)
    return (int(found[1]), int(found[2])) if found else None


def draw_nodes(
    title: str, values: xr.DataArray, caption: str = "", *, label: str, marked: Iterable[str] = ()
) -> Figure:
    """A value for each sender, or for each receiver, as a map of the layers' heads and MLPs."""
    cells = {}
    for name in values[values.dims[0]].values.tolist():
        if head := parse_head(name):
            cells[name] = head[0], f"{name.partition(' ')[2]}{head[1]}"
        elif name.startswith("mlp"):
            cells[name] = int(name.split()[1]), "mlp"
    layers, columns = (
        list(dict.fromkeys(cell[axis] for cell in cells.values())) for axis in (0, 1)
    )
    places = {name: (layers.index(n), columns.index(column)) for name, (n, column) in cells.items()}
    grid = xr.DataArray(np.nan, {"layer": layers, "head": columns}, ("layer", "head"))
    for name, place in places.items():
        grid.values[place] = values.loc[name]
    rings = [places[name] for name in marked if name in places]
    return Figure.heatmap(title, grid, caption, label=label, marked=rings)


def draw_attention(lens: Lens, prompt: Any, heads: Sequence[Head]) -> Figure:
    """Where these heads look on one prompt, in CircuitsVis."""
    patterns = lens.capture([prompt], [Site("pattern", layer, head) for layer, head in heads])
    shown = slice(-MAX_DRAWN_TOKENS, None)
    return Figure.attention(
        "Where the top heads look",
        lens.tokens(prompt)[shown],
        np.stack([pattern[shown, shown] for pattern in patterns]),
        [head_name(head) for head in heads],
        f"Attention on one prompt (at most its last {MAX_DRAWN_TOKENS} tokens). Each row is a "
        "token, and shows where it looks. Point at a head to enlarge it, or click it.",
    )
