"""Format-agnostic reasoning subspaces: what a model keeps of a concept, whatever its form."""

from lens_fars.benchmark.generator import generate
from lens_fars.reading import read
from lens_fars.studies.ablate import Ablate
from lens_fars.studies.fars import Fars
from lens_fars.studies.gap import Gap
from lens_fars.studies.models import Models
from lens_fars.studies.patch import Patch
from lens_fars.studies.unseen import Unseen
from lens_fars.subspaces import find_subspace
from lens_fars.texts import Texts

__all__ = [
    "Ablate",
    "Fars",
    "Gap",
    "Models",
    "Patch",
    "Texts",
    "Unseen",
    "find_subspace",
    "generate",
    "read",
]
