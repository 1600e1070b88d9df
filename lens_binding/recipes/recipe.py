"""A site, some tokens and an edit, as one value that prints and saves."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from lens_binding.errors import LensError, first_line
from lens_binding.recipes.edits import Edit
from lens_binding.recipes.positions import Every, Positions
from lens_binding.recipes.site import Site
from lens_binding.serialise import decode, encode, storable


@storable
@dataclass(frozen=True)
class Recipe:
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

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        """Write one safetensors file."""
        path = Path(path)
        if path.exists() and not overwrite:
            raise LensError(f"{path} exists. Choose another name, or pass overwrite=True.")
        tensors: dict[str, np.ndarray] = {}
        metadata = {"format": "1", "recipe": json.dumps(encode(self, tensors))}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(safetensors.numpy.save(tensors, metadata))
            draft.replace(path)

    @staticmethod
    def load(path: str | os.PathLike) -> "Recipe":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                node = json.loads((file.metadata() or {})["recipe"])
            tensors = safetensors.numpy.load_file(path)
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise LensError(
                f"{path} is not a saved recipe ({first_line(error)}). Check the path."
            ) from error
        return decode(node, tensors)


Recipes = Recipe | Sequence[Recipe]
"""One recipe, or several that apply together, in order."""


def as_list(recipes: Recipes) -> list[Recipe]:
    return [recipes] if isinstance(recipes, Recipe) else list(recipes)
