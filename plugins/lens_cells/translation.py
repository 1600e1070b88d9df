"""Ways to carry one condition's activations to another's decoder, and their ablations."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_cells.grid import cell_means

Sample = tuple[Float[Tensor, "_token width"], Int[Tensor, "_token 2"]]
"""Activations, and their cells."""
Carry = Callable[[Tensor], Tensor]


def translation(home: Sample, away: Sample) -> Float[Tensor, " width"]:
    """The mean difference between matching cells, which carries `away` to `home`."""
    here, there = _means(home), _means(away)
    if not (shared := sorted(here.keys() & there.keys())):
        raise lb.LensError("Two conditions have no cell in common. Give them matching cells.")
    return torch.stack([here[cell] - there[cell] for cell in shared]).mean(0)


def linear_map(away: Sample) -> tuple[list[tuple[int, ...]], lb.Probe]:
    """Ridge regression on one-hot cells. Times a home's cell means, it maps to that home."""
    distinct, which = away[1].unique(dim=0, return_inverse=True)
    probe = lb.ridge(away[0], torch.nn.functional.one_hot(which))
    return [tuple(cell) for cell in distinct.tolist()], probe


def carriers(
    home: Sample, away: Sample, fitted: tuple[list[tuple[int, ...]], lb.Probe], seed: int
) -> dict[str, Carry]:
    """Each is fitted on training data alone."""
    shift, means, centre = translation(home, away), _means(home), home[0].mean(0)
    turned = lb.rotate_randomly(shift, seed)
    stretch = 2 * torch.rand((), generator=torch.Generator().manual_seed(seed))
    cells, to_cells = fitted
    targets = torch.stack([means.get(cell, centre) for cell in cells])
    return {
        "no translation": lambda h: h,
        "translation": lambda h: h + shift,
        "label-free recentring": lambda h: h + centre - away[0].mean(0),
        "random direction": lambda h: h + turned,
        "random norm": lambda h: h + stretch * shift,
        "random vector": lambda h: h + stretch * turned,
        "translation alone": lambda h: shift.expand_as(h),
        "learned linear map": lambda h: to_cells(h) @ targets,
    }


def _means(sample: Sample) -> dict[tuple[int, ...], Tensor]:
    cells, means = cell_means(*sample)
    return dict(zip(map(tuple, cells.tolist()), means, strict=True))
