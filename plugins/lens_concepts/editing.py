"""Weight edits: projecting a behaviour out of the MLPs, and the difference between two models."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lens_binding as lb
from lens_concepts.steering import read_sides


def unwanted_subspaces(
    lens: lb.Lens, contrasts: Any, layers: Iterable[int], rank: int = 2
) -> list[lb.Subspace]:
    """Uppaal et al.: after each block, how the negative texts differ from the positive ones."""
    sites, subspaces = list(map(lb.residual, layers)), []
    for site, (positive, negative) in zip(sites, read_sides(lens, contrasts, sites), strict=True):
        # All text has the mean direction, and a model that loses it writes nonsense.
        mean, differences = F.normalize(positive.mean(0), dim=0), negative - positive
        differences -= torch.outer(differences @ mean, mean)
        axes = torch.linalg.svd(differences, full_matrices=False).Vh[:rank].T
        signs = torch.where((differences @ axes).sum(0) < 0, -1, 1)
        subspaces.append(lb.Subspace(axes * signs, site, lens.name))
    return subspaces


def project_out(lens: lb.Lens, subspaces: Iterable[lb.Subspace]) -> lb.WeightEdit:
    """The MLP of each subspace's layer no longer writes along it."""
    changes = []
    for subspace in subspaces:
        layer = subspace.site.layer or 0
        inside, outside = through_gain(subspace.basis, lens.weights.gain("ln2_post", layer))
        changes.append((("mlp_out", layer), -lens.weights["mlp_out", layer] @ inside, outside.T))
    return lb.WeightEdit(changes, lens.name)


def through_gain(basis: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of a projection in the stream, as seen from across a norm."""
    return basis * gain[:, None], (basis / gain[:, None]).nan_to_num(0, 0, 0)


def weight_difference(base: lb.Lens, tuned: lb.Lens) -> lb.WeightEdit:
    """Ilharco et al.'s task vector: added to the base model, it gives the tuned one."""
    before, after = base.weights, tuned.weights
    if list(before) != list(after) or any(before[n].shape != after[n].shape for n in before):
        raise lb.LensError(f"{tuned.name} is not built like {base.name}. Give a tuned copy of it.")
    differences = ((name, after[name] - before[name]) for name in before)
    if not (changes := [(name, change) for name, change in differences if change.any()]):
        raise lb.LensError(f"{tuned.name} has the weights of {base.name}. Give a tuned copy of it.")
    return lb.WeightEdit(changes, base.name)


def with_random_signs(edit: lb.WeightEdit, seed: int = 0) -> lb.WeightEdit:
    """A control: each change is as large, but the last factor points elsewhere."""
    generator, changes = torch.Generator().manual_seed(seed), []
    for *rest, last in edit.changes:
        changes.append((*rest, last * (2 * torch.randint(2, last.shape, generator=generator) - 1)))
    return replace(edit, changes=changes)
