"""Recipes resolved against prompts, and the hooks that carry them out on a batch."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lens_binding.errors import LensError
from lens_binding.model.adapter import Adapter, Hook
from lens_binding.recipes.edits import Activations, Edit
from lens_binding.recipes.recipe import Recipe, Recipes, as_list
from lens_binding.recipes.site import Site
from lens_binding.stimuli.prompt import Prompt


class Token(NamedTuple):
    position: int
    slot: int
    """Its row among the edit's values, or in what a capture returns."""


@dataclass(frozen=True, eq=False)
class Placed:
    site: Site
    edit: Edit | None
    tokens: Sequence[Sequence[Token]]
    """The chosen tokens of each prompt."""
    continues: bool = False
    """Whether the tokens after each prompt are edited too."""


Variant = Sequence[Placed]
"""The edits of one run."""


class Row(NamedTuple):
    """One row of a batch."""

    example: int
    prompt_length: int
    end: int
    """The position after the batch's last column, counted from this prompt's first token."""
    variant: Variant

    def chosen(self, placed: Placed) -> list[Token]:
        following = range(self.prompt_length, self.end) if placed.continues else ()
        within = (token for token in placed.tokens[self.example] if token.position < self.end)
        return [*within, *(Token(position, 0) for position in following)]


def place(adapter: Adapter, recipe: Recipe, prompts: Sequence[Prompt]) -> Placed:
    adapter.check(recipe.site)
    if subspace := getattr(recipe.edit, "subspace", None):
        subspace.check_model(adapter.describe()["model"])
    found = recipe.at.find_all(prompts)
    tokens, count = number(found), sum(map(len, found))
    values = getattr(recipe.edit, "values", None)
    per_token = values is not None and values.ndim > recipe.site.feature_axes
    if values is not None and per_token and len(values) != count:
        raise LensError(
            f"{recipe.edit} has values for {len(values)} tokens, but {count} are chosen. Give one "
            "activation for them all, or one for each, as `lens.capture` returns them."
        )
    return Placed(recipe.site, recipe.edit, tokens, recipe.at.continues and not per_token)


def place_reads(
    adapter: Adapter, recipes: Sequence[Recipe], prompts: Sequence[Prompt]
) -> list[Placed]:
    """Reads at one `Positions` share their tokens: beside a small model, listing them is slow."""
    for recipe in recipes:
        adapter.check(recipe.site)
    distinct = {id(recipe.at): recipe.at for recipe in recipes}
    tokens = {key: number(at.find_all(prompts)) for key, at in distinct.items()}
    return [Placed(recipe.site, None, tokens[id(recipe.at)]) for recipe in recipes]


def place_edits(adapter: Adapter, recipes: Recipes, prompts: Sequence[Prompt]) -> list[Placed]:
    for recipe in as_list(recipes):
        if not isinstance(recipe, Recipe) or recipe.edit is None:
            raise LensError(f"{recipe!r} edits nothing. Give a recipe with an edit, as lb.Zero().")
    return [place(adapter, recipe, prompts) for recipe in as_list(recipes)]


def number(positions: Iterable[Sequence[int]]) -> list[list[Token]]:
    """Give each prompt's positions consecutive slots."""
    tokens, slot = [], 0
    for chosen in positions:
        tokens.append([Token(position, slot + offset) for offset, position in enumerate(chosen)])
        slot += len(chosen)
    return tokens


class Selection:
    """The cells of a batch at which one placed recipe acts."""

    def __init__(self, placed: Placed, rows: Iterable[tuple[int, Row]]) -> None:
        self.placed = placed
        cells = [
            (index, token.position - row.end, token.slot)
            for index, row in rows
            for token in row.chosen(placed)
        ]
        self.cells = torch.tensor(cells, dtype=torch.long).reshape(-1, 3)

    def moved_to(self, placed: Placed) -> "Selection":
        """The same cells, for another recipe with the same tokens."""
        twin = copy.copy(self)
        twin.placed = placed
        return twin

    def index(self, activation: Tensor) -> tuple[tuple[Tensor | int, ...], Tensor]:
        """The index into `activation` and the slots. A pass may show only the last few tokens."""
        visible = self.cells[self.cells[:, 1] >= -activation.shape[1]]
        rows, columns, _ = visible.to(activation.device).unbind(1)
        heads = self.placed.site.heads
        if isinstance(heads, tuple):
            chosen = torch.tensor(heads, dtype=torch.long, device=activation.device)
            return (rows[:, None], columns[:, None], chosen), visible[:, 2]
        return (rows, columns) if heads is None else (rows, columns, heads), visible[:, 2]

    def edit(self, activation: Tensor) -> None:
        edit, site = self.placed.edit, self.placed.site
        index, slots = self.index(activation)
        if edit is None or not len(slots):
            return
        current: Activations = activation[index]
        values = getattr(edit, "values", None)
        if values is not None:
            if values.ndim > site.feature_axes:
                values = values[slots.to(values.device)]
            if site.is_attention and values.ndim:  # captured keys run to the longest prompt
                values = F.pad(values, (0, current.shape[-1] - values.shape[-1]))
            _check_fits(self.placed, values, current)
            values = values.to(current)
        activation[index] = edit.apply(current, values).to(current)


def edit_hooks(rows: Sequence[Row]) -> dict[str, Hook]:
    """One hook a site, which gives each row its own variant's edits."""
    members: dict[int, list[tuple[int, Row]]] = defaultdict(list)
    for index, row in enumerate(rows):
        members[id(row.variant)].append((index, row))
    selections: dict[str, list[Selection]] = defaultdict(list)
    for group in members.values():
        for placed in group[0][1].variant:
            selections[placed.site.hook].append(Selection(placed, group))
    return {name: _editor(chosen) for name, chosen in selections.items()}


def tokens_second(site: Site, activation: Tensor) -> Tensor:
    """A view of the activation as (batch, token, ...)."""
    if activation.ndim < 3 or (activation.ndim > 3) != site.has_heads:
        raise LensError(
            f"{site.hook!r} has the shape {tuple(activation.shape)}, in which tokens cannot be "
            "told apart. Choose a hook with a short name, or write this one by hand."
        )
    return activation.transpose(1, 2) if site.is_attention else activation


def _editor(selections: Sequence[Selection]) -> Hook:
    site = selections[0].placed.site

    def edit(activation: Tensor) -> Tensor:
        # On a bridge, resid_mid is only the MLP's input: a copy would miss the skip connection.
        edited = activation if site.kind == "resid_mid" else activation.clone()
        for selection in selections:
            selection.edit(tokens_second(site, edited))
        return edited

    return edit


def _check_fits(placed: Placed, values: Tensor, current: Tensor) -> None:
    sizes = zip(reversed(values.shape), reversed(current.shape), strict=False)
    if values.ndim > current.ndim or any(given not in (1, wanted) for given, wanted in sizes):
        raise LensError(
            f"{placed.edit} does not fit {placed.site}, where a token's activation has the shape "
            f"{tuple(current.shape[1:])}. Give values of that shape."
        )
