"""A few directions at one site of one model, whatever found them, and the edits made in them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.errors import LensError
from lens_binding.recipes.edits import Activations, Edit
from lens_binding.recipes.files import Saved
from lens_binding.recipes.positions import Every, Positions
from lens_binding.recipes.recipe import Recipe
from lens_binding.recipes.site import Site
from lens_binding.serialise import storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Saved):
    basis: Any
    """(width, rank). Independent columns are made orthonormal, in order."""
    site: Site
    model: str | None = None
    """The `lens.name` that it was fitted on. Other models refuse it, unless this is None."""
    origin: Any = None
    """Where its coordinates are zero: usually the mean activation. By default, zero."""

    def __post_init__(self) -> None:
        basis = _orthonormal(torch.as_tensor(self.basis).detach().cpu())
        origin = torch.zeros(len(basis)) if self.origin is None else torch.as_tensor(self.origin)
        if origin.shape != basis.shape[:1]:
            raise LensError(
                f"The origin has the shape {tuple(origin.shape)}. Give {len(basis)} numbers."
            )
        object.__setattr__(self, "basis", basis)
        object.__setattr__(self, "origin", origin.detach().to(basis))

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def __repr__(self) -> str:
        return f"Subspace(rank={self.rank}, site={self.site}, model={self.model!r})"

    # Geometry.

    def coordinates(
        self, activations: Float[Tensor, "*token width"]
    ) -> Float[Tensor, "*token rank"]:
        exact = self._exact(activations)
        return (exact - self.origin.to(exact)) @ self.basis.to(exact)

    def point(self, coordinates: Any) -> Float[Tensor, "*token width"]:
        """The activation that has these coordinates, and is the origin in every other way."""
        return self.origin + torch.as_tensor(coordinates).to(self.basis) @ self.basis.T

    def project(self, vectors: Float[Tensor, "*token width"]) -> Float[Tensor, "*token width"]:
        """The part of each vector that lies along the subspace."""
        exact = self._exact(vectors)
        return exact @ self.basis.to(exact) @ self.basis.to(exact).T

    def random(self, seed: int = 0) -> "Subspace":
        """A control: the same rank, site and origin, and directions drawn uniformly."""
        return replace(self, basis=np.random.default_rng(seed).normal(size=self.basis.shape))

    # Recipes at its own site.

    def ablate(self, at: Positions | None = None) -> Recipe:
        """Set the coordinates to the origin's."""
        return self.amplify(-1, at)

    def amplify(self, strength: float | int, at: Positions | None = None) -> Recipe:
        """Multiply the coordinates by 1 + strength."""
        return Recipe(self.site, at or Every(), Amplify(self, strength))

    def swap(self, donors: Any, at: Positions | None = None, strength: float | int = 1) -> Recipe:
        """Take the coordinates from other activations, and leave the rest alone."""
        return Recipe(self.site, at or Every(), Swap(self, donors, strength))

    def set(
        self, coordinates: Any, at: Positions | None = None, strength: float | int = 1
    ) -> Recipe:
        return self.swap(self.point(coordinates), at, strength)

    def check_model(self, name: str) -> None:
        if self.model not in (None, name):
            raise LensError(
                f"This subspace was fitted on {self.model}, not {name}. Fit it again or, if the "
                "two share their activations, use dataclasses.replace(subspace, model=None)."
            )

    def _exact(self, vectors: Tensor) -> Tensor:
        if vectors.shape[-1] != len(self.basis):
            raise LensError(
                f"{self} is {len(self.basis)} wide and the activations are {vectors.shape[-1]}. "
                "Use it at the site and model that it was fitted on."
            )
        return vectors.to(torch.promote_types(vectors.dtype, torch.float32))


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Amplify(Edit):
    subspace: Subspace
    strength: float | int

    def apply(self, current: Activations, values: Any) -> Activations:
        coordinates = self.subspace.coordinates(current)
        return current + self.strength * coordinates @ self.subspace.basis.to(coordinates).T


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Swap(Edit):
    subspace: Subspace
    values: Any
    strength: float | int = 1
    """How much of the way to go. Below zero, it moves away."""

    def apply(self, current: Activations, values: Any) -> Activations:
        return current + self.strength * self.subspace.project(values - current)


def _orthonormal(given: Tensor) -> Float[Tensor, "width rank"]:
    columns = (given[:, None] if given.ndim == 1 else given).double()
    usable = columns.ndim == 2 and columns.numel() and columns.isfinite().all()
    if not usable or torch.linalg.matrix_rank(columns, rtol=1e-7) < columns.shape[1]:
        raise LensError(
            f"A basis of the shape {tuple(given.shape)} spans no subspace of that rank. "
            "Give finite, independent directions as the columns of (width, rank)."
        )
    if torch.allclose(columns.T @ columns, torch.eye(columns.shape[1]).double(), atol=1e-6):
        return columns.float()  # untouched, so that a saved subspace comes back bit for bit
    q, r = torch.linalg.qr(columns)
    return (q * r.diagonal().sign()).float()
