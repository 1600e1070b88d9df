"""The Hessian method of Feng et al. (2024), with a randomised low-rank estimate.

Binding is erased from two-entity prompts. A vector x is then added to one name and y to its
attribute, and ∂²F/∂x∂y says which pairs of directions bring the right answers back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import einops
import torch
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import at_attributes
from lens_cells.stimuli.case import Case
from lens_cells.stimuli.discourse import Discourse, last_token, occurrences
from lens_cells.stimuli.generator import Design

OVERSAMPLING = 4
MENTIONS = {"first": 0, "last": -1}

Objective = Callable[[Tensor, Tensor], Tensor]


def at_names(discourse: Discourse, mention: str = "first") -> lb.Positions:
    starts = [occurrences(discourse.text, name)[MENTIONS[mention]] for name in discourse.entities]
    return lb.Joined(
        [last_token(n, n + len(name)) for n, name in zip(starts, discourse.entities, strict=True)]
    )


def erased_binding(lens: lb.Lens, n: int, seed: int) -> Objective:
    """F(x, y): the mean probability of the right answer, over both questions of `n` discourses."""
    discourses = Design(entities=2, relations=1, order="canonical").generate(n, seed, half=0)
    # With each word in both places, the mean difference between the places holds no word.
    mirrored = [
        d.with_names_swapped(1, 2).with_attributes_swapped((1, 1), (2, 1)) for d in discourses
    ]
    sites = [lb.residual(layer) for layer in range(max(1, lens.shape.n_layers - 1))]

    def tokens(texts: Sequence[Discourse]) -> lb.Positions:
        return lb.Each([at_names(discourse) + discourse.at() for discourse in texts])

    both = discourses + mirrored
    captured = lens.capture([discourse.prompt for discourse in both], sites, tokens(both))
    seen = einops.rearrange(captured, "l (n role e) d -> l n role e d", role=2, e=2)
    erased = (seen - seen.mean(1, keepdim=True) + seen.mean((1, 3), keepdim=True))[:, :n]
    sizes = seen.norm(dim=-1).mean((1, 2, 3))
    cases = [
        Case(discourse, (entity, 1), "direct") for discourse in discourses for entity in (1, 2)
    ]
    at = tokens([case.discourse for case in cases])

    def objective(x: Tensor, y: Tensor) -> Tensor:
        nudge = torch.stack([x, 0 * x, y, 0 * y]).unflatten(0, (2, 2))
        recipes = [
            lb.Recipe(
                site, at, lb.Patch((values + size * nudge).repeat_interleave(2, 0).flatten(0, 2))
            )
            for site, values, size in zip(sites, erased, sizes, strict=True)
        ]
        prompts, answers = [case.prompt for case in cases], [case.answer for case in cases]
        return lens.differentiable_score(prompts, answers, metric="prob", under=recipes).mean()

    return objective


def mixed_hessian(
    objective: Objective, width: int, rank: int, seed: int = 0
) -> tuple[Float[Tensor, "width rank"], Float[Tensor, " rank"]]:
    """The leading left singular vectors and values, from 2 × (rank + 4) backward passes."""
    with torch.enable_grad():
        x, y = (torch.zeros(width, requires_grad=True) for _ in range(2))
        by_x, by_y = torch.autograd.grad(objective(x, y), (x, y), create_graph=True)

    def times(gradient: Tensor, other: Tensor, vectors: Tensor) -> Tensor:
        return torch.stack(
            [torch.autograd.grad(gradient, other, v, retain_graph=True)[0] for v in vectors]
        )

    sketch = torch.randn(
        min(width, rank + OVERSAMPLING), width, generator=torch.Generator().manual_seed(seed)
    )
    span = torch.linalg.qr(times(by_y, x, sketch).T).Q
    left, values, _ = torch.linalg.svd(times(by_x, y, span.T), full_matrices=False)
    return (span @ left)[:, :rank], values[:rank]


class Setting(NamedTuple):
    layer: int
    rank: int
    mention: str


@dataclass(frozen=True)
class HessianBinder:
    """Gives each attribute b to the name a with the largest aᵀUS²Uᵀb."""

    weighted: Float[Tensor, "width rank"]
    """US, up to the chosen rank."""
    setting: Setting
    centre: Float[Tensor, " width"]

    @classmethod
    def fit(
        cls, lens: lb.Lens, validation: Sequence[Discourse], n: int, rank: int, seed: int
    ) -> "HessianBinder":
        """The validation discourses choose the layer, the rank, and which mention of a name."""
        directions, values = mixed_hessian(
            erased_binding(lens, n, seed), lens.shape.d_model, rank, seed
        )
        truth = torch.tensor([fact.cell[0] for discourse in validation for fact in discourse.facts])
        candidates = {}
        for (layer, mention), (names, attributes) in _read(
            lens, validation, range(lens.shape.n_layers)
        ).items():
            for k in range(1, len(values) + 1):
                binder = cls(
                    directions[:, :k] * values[:k], Setting(layer, k, mention), attributes.mean(0)
                )
                candidates[binder.setting] = (
                    binder,
                    int((binder._bind(validation, names, attributes) == truth).sum()),
                )
        return max(candidates.values(), key=lambda candidate: candidate[1])[0]

    def entities(self, lens: lb.Lens, discourses: Sequence[Discourse]) -> Tensor:
        """The entity index of every attribute."""
        layer, _, mention = self.setting
        return self._bind(discourses, *_read(lens, discourses, [layer])[layer, mention])

    def _bind(self, discourses: Sequence[Discourse], names: Tensor, attributes: Tensor) -> Tensor:
        a = (names @ self.weighted).split([len(d.entities) for d in discourses])
        b = ((attributes - self.centre) @ self.weighted).split([len(d.facts) for d in discourses])
        return 1 + torch.cat([(own @ theirs.T).argmax(0) for own, theirs in zip(a, b, strict=True)])


def _read(
    lens: lb.Lens, discourses: Sequence[Discourse], layers: Sequence[int]
) -> dict[tuple[int, str], tuple[Tensor, Tensor]]:
    """Names and attributes, at unit length, by layer and by which mention of the name is read."""
    places = [
        *(lb.Each([at_names(d, m) for d in discourses]) for m in MENTIONS),
        at_attributes(discourses),
    ]
    reads = [lb.Recipe(lb.residual(layer), at) for layer in layers for at in places]
    captured = iter(lens.capture([discourse.prompt for discourse in discourses], reads))
    found: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
    for layer in layers:
        *names, attributes = (torch.nn.functional.normalize(next(captured), dim=1) for _ in places)
        found |= {(layer, m): (seen, attributes) for m, seen in zip(MENTIONS, names, strict=True)}
    return found
