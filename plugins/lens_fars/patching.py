"""Give a text's last token the coordinates of another's: the same problem, or another concept's."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import xarray as xr
from jaxtyping import Int
from torch import Tensor

import lens_binding as lb
from lens_fars.subspaces import FARS, RANDOM, VARIANCE, Finder
from lens_fars.targets import NO_EDIT, Targets, as_long_as, lead

FULL, BYSTANDER = "full replacement", "a third concept"
MATCHED = {f"{name}, as long as FARS": name for name in (VARIANCE, RANDOM)}
SUBSPACES = (FARS, VARIANCE, RANDOM)
RIVALS = (VARIANCE, RANDOM, FULL, *MATCHED)


def patches(
    targets: Targets, layer: int, donors: np.ndarray, finders: Mapping[str, Finder]
) -> dict[str, np.ndarray]:
    """Each edit's step. `donors` is (donor, target), of indices among the targets."""
    gaps = targets.own(layer)[donors] - targets.own(layer)
    steps = {name: targets.projector(layer, finders[name])(gaps) for name in SUBSPACES}
    matched = {name: as_long_as(steps[rival], steps[FARS]) for name, rival in MATCHED.items()}
    return steps | {FULL: gaps} | matched | {NO_EDIT: 0 * gaps}


def across_forms(
    lens: lb.Lens,
    targets: Targets,
    sources: Int[np.ndarray, "donor target"],
    steps_at: Callable[[int, np.ndarray], Mapping[str, np.ndarray]],
    top: int,
) -> xr.Dataset:
    """Patch each target from its own problem in each source form. NaN if there is no such text."""
    labels, usual = targets.labels, targets.log_p.topk(top).indices.numpy()
    donors = np.stack([labels.find(labels.concepts, forms, labels.instances) for forms in sources])

    def outputs(logits: Tensor, examples: Tensor) -> Tensor:
        kl = lb.kl_divergence(targets.log_p[examples.cpu()], logits.log_softmax(-1))
        return torch.column_stack([kl, logits.topk(top).indices])

    values = targets.scan(lens, {n: steps_at(n, donors) for n in targets.activations}, outputs)
    kl, tokens = values.isel(value=0), values.values[..., 1:, None]

    def overlap(reference: np.ndarray) -> xr.DataArray:
        return kl.copy(data=(tokens == reference[:, None, None, :, None]).sum((-2, -1)) / top)

    names, cells = np.array(labels.form_names), ("target", "donor")
    scores = {"overlap": overlap(usual[:, None]), "source_overlap": overlap(usual[donors.T])}
    return (
        xr.Dataset(scores | {"kl": kl})
        .where(xr.DataArray(donors.T >= 0, dims=cells))
        .assign_coords(
            concept=("target", labels.concepts),
            form=("target", names[labels.forms]),
            source=(cells, names[sources.T]),
        )
    )


def across_concepts(
    lens: lb.Lens,
    targets: Targets,
    answers: Int[Tensor, " target"],
    finders: Mapping[str, Finder],
    seed: int,
) -> xr.Dataset:
    """Patch each target from another concept in another form.

    If the output follows, it nears the output for the donor's problem in the target's own form.
    """
    numeric = np.array([lens.decode([token]).strip().isdigit() for token in answers.tolist()])
    donors, aims, bystanders = _other_concepts(targets, numeric, seed)

    choices = torch.stack([answers[aims], answers], 1)

    def outputs(logits: Tensor, examples: Tensor) -> Tensor:
        log_p, rows = logits.log_softmax(-1), examples.cpu()
        own, aimed = (lb.kl_divergence(targets.log_p[r], log_p) for r in (rows, aims[rows]))
        return torch.column_stack([lead(log_p, choices[rows]), aimed < own, own])

    def steps_at(layer: int) -> dict[str, np.ndarray]:
        both = patches(targets, layer, torch.stack([donors, bystanders]).numpy(), finders)
        steps = {name: step[:1] for name, step in both.items() if name != RANDOM}
        return steps | {BYSTANDER: as_long_as(both[FARS][1:], steps[FARS])}

    values = targets.scan(lens, {n: steps_at(n) for n in targets.activations}, outputs).isel(
        donor=0
    )
    gain = values[..., 0] - values[..., 0].sel(edit=NO_EDIT, drop=True)
    scores = {"gain": gain, "follows": values[..., 1], "kl": values[..., 2]}
    found = xr.Dataset(scores, {"concept": ("target", targets.labels.concepts)})
    return found.isel(target=(donors >= 0).numpy())


def _other_concepts(targets: Targets, numeric: np.ndarray, seed: int) -> Sequence[Tensor]:
    """For each target: a donor, its problem in the target's form, and a third concept's text.

    The third has the donor's kind of answer, or "a digit is due" would pass for a concept.
    """
    labels, random = targets.labels, np.random.default_rng(seed)
    chosen = np.full((3, len(labels)), -1)
    for target, (concept, form) in enumerate(zip(labels.concepts, labels.forms, strict=True)):
        aims = labels.find(labels.concepts, np.full(len(labels), form), labels.instances)
        usable = (labels.concepts != concept) & (labels.forms != form) & (aims >= 0)
        candidates = random.permutation(np.flatnonzero(usable))
        first = candidates[:1]
        alike = numeric[aims[candidates]] == numeric[aims[first]]
        others = candidates[alike & (labels.concepts[candidates] != labels.concepts[first])]
        if len(others):
            chosen[:, target] = candidates[0], aims[candidates[0]], others[0]
    if (chosen < 0).all():
        raise lb.LensError(
            "No text has two other concepts to swap in. Add concepts, and "
            "state each instance in several forms."
        )
    return torch.from_numpy(chosen).unbind()
