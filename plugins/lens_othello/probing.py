"""Board probes: fitting them, sizing them and comparing their directions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_othello.states import States

SQUARES, CLASSES = 64, 3
FILLER_RANK = 2  # a softmax over three classes has two degrees of freedom
CLASS_NAMES = ("empty", "opponent", "next to move")


@dataclass(frozen=True)
class Fitter:
    steps: int
    """For a linear probe. A factored one starts from random embeddings, and takes more."""
    seed: int = 0
    device: str = "cpu"
    penalty: float | int = lb.LinearProbe.penalty

    def linear(self, x: Tensor, boards: Tensor, rank: int | None = None) -> lb.LinearProbe:
        probe = lb.LinearProbe(rank, **self._settings(factored=rank is not None))
        return probe.fit(x.to(self.device), boards, [CLASSES])

    def tpr(self, x: Tensor, boards: Tensor, rank: int | tuple[int, int]) -> lb.TPRProbe:
        """Bilinear, or trilinear if given a rank for the rows and one for the columns."""
        probe = lb.TPRProbe(rank, FILLER_RANK, **self._settings(factored=True))
        labels = boards if isinstance(rank, int) else boards.view(-1, 8, 8)
        return probe.fit(x.to(self.device), labels, [CLASSES])

    def _settings(self, factored: bool) -> dict[str, Any]:
        steps = 3 * self.steps if factored else self.steps
        return {"steps": steps, "seed": self.seed, "penalty": self.penalty}


@dataclass(frozen=True)
class LayerProbes:
    """A linear probe for each layer, and the layer that the validation games choose."""

    probes: Mapping[int, lb.LinearProbe]
    validation: Mapping[int, float]

    @classmethod
    def fit(cls, fitter: Fitter, train: States, validation: States) -> "LayerProbes":
        probes = {layer: fitter.linear(x, train.boards) for layer, x in train.activations.items()}
        return cls(probes, {n: float(validation.accuracy(p, n).mean()) for n, p in probes.items()})

    @property
    def layer(self) -> int:
        return max((n for n in self.probes if n != lb.EMBEDDING), key=self.validation.__getitem__)

    @property
    def best(self) -> lb.LinearProbe:
        return self.probes[self.layer]


def role_rank_within(share: float | int, width: int) -> int:
    """The highest rank at which a bilinear probe has at most this share of a linear one's size."""
    budget = share * (width + 1) * SQUARES * CLASSES - CLASSES * FILLER_RANK
    return max(1, int(budget / ((width + 1) * FILLER_RANK + SQUARES)))


def square_directions(probe: lb.RoleProbe) -> Float[Tensor, "width 64 3"]:
    return probe.directions().reshape(-1, SQUARES, CLASSES)


def cosines(one: lb.RoleProbe, other: lb.RoleProbe) -> Float[Tensor, "64 3"]:
    """Signed, between the two probes' directions for each square and class."""
    return torch.cosine_similarity(square_directions(one), square_directions(other), dim=0)
