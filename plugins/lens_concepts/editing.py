"""Weight edits: projecting a behaviour out of the MLPs, and the difference between two models."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

import lens_binding as lb
from lens_concepts.steering import read_sides


def unwanted_subspaces(
    lens: lb.Lens, contrasts: Any, layers: Iterable[int], rank: int = 2
) -> list[lb.Subspace]:
    """Uppaal et al.: in each MLP's output, how the negative texts differ from the positive ones."""
    sites, subspaces = [lb.Site("post", layer) for layer in layers], []
    for site, neurons in zip(sites, read_sides(lens, contrasts, sites), strict=True):
        positive, negative = neurons @ lens.weights["mlp_out", site.layer]
        # All text has the mean direction, and a model that loses it writes nonsense.
        mean, differences = F.normalize(positive.mean(0), dim=0), negative - positive
        differences -= torch.outer(differences @ mean, mean)
        axes = torch.linalg.svd(differences, full_matrices=False).Vh[:rank].T
        signs = torch.where((differences @ axes).sum(0) < 0, -1, 1)
        subspaces.append(lb.Subspace(axes * signs, lb.residual(site.layer or 0), lens.name))
    return subspaces


def project_out(lens: lb.Lens, subspaces: Iterable[lb.Subspace]) -> lb.WeightEdit:
    """The MLP of each subspace's layer no longer writes along it."""
    names = ((("mlp_out", own.site.layer), own.basis) for own in subspaces)
    return lb.WeightEdit(
        [(name, -lens.weights[name] @ basis, basis.T) for name, basis in names], lens.name
    )


def weight_difference(base: lb.Lens, tuned: lb.Lens) -> lb.WeightEdit:
    """Ilharco et al.'s task vector: added to the base model, it gives the tuned one."""
    before, after = base.weights, tuned.weights
    if base.shape != tuned.shape or list(before) != list(after):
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
