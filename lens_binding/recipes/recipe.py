"""A site, some tokens and an edit, as one value that prints and saves."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lens_binding.errors import LensError
from lens_binding.recipes.edits import Edit
from lens_binding.recipes.files import Saved
from lens_binding.recipes.positions import Every, Positions
from lens_binding.recipes.site import Site
from lens_binding.serialise import storable


@storable
@dataclass(frozen=True)
class Recipe(Saved):
    """`Recipe(Site("resid_post", 6), Last(), Add(vector))`. With no edit, it reads."""

    site: Site
    at: Positions = field(default_factory=Every)
    edit: Edit | None = None

    def __post_init__(self) -> None:
        for name, kind in {"site": Site, "at": Positions, "edit": Edit | None}.items():
            if not isinstance(getattr(self, name), kind):
                raise LensError(
                    f"A recipe's `{name}` cannot be a {type(getattr(self, name)).__name__}. "
                    "Write it as Recipe(lb.Site('resid_post', 6), lb.Last(), lb.Zero())."
                )


Recipes = Recipe | Sequence[Recipe]
"""One recipe, or several that apply together, in order."""


def as_list(recipes: Recipes) -> list[Recipe]:
    return [recipes] if isinstance(recipes, Recipe) else list(recipes)
