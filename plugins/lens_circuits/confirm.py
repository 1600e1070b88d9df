"""Test heads that were chosen on one split against random heads, on another."""

import random
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

import lens_binding as lb
from lens_binding import Head, mean_ablate_heads, patch_heads, read_heads

PAIRS_AT_ONCE = 32  # bounds the clean activations that are held
SMALLEST_SHARE = 0.1  # of the gap between clean and corrupt, for a margin to matter
SMALLEST_MARGIN = 0.1  # in logits, for a model with no gap to speak of


def smallest_margin(gap: float) -> float:
    return max(SMALLEST_SHARE * abs(gap), SMALLEST_MARGIN)


@dataclass(frozen=True)
class Selection:
    """The chosen heads, and the random ones that they must beat."""

    effects: dict[Head, float]
    """Every head's mean effect on the discovery split."""
    top: list[Head]
    others: list[Head]
    """As many random heads as `top`, from the rest."""
    sets: dict[str, list[list[Head]]]
    """The top heads that help, as "top", and the random sets of each control."""

    @classmethod
    def from_effects(cls, effect: xr.DataArray, top: int, draws: int, seed: int) -> "Selection":
        effects = {(layer, head): float(v) for (layer, head), v in np.ndenumerate(effect.values)}
        if len(effects) < 2:
            raise lb.LensError(
                "This model has one head, which leaves no control. Use a larger one."
            )
        ranked = sorted(effects, key=lambda head: -abs(effects[head]))
        count = min(top, len(ranked) // 2)
        leaders, rest = ranked[:count], sorted(ranked[count:])
        helpers = [h for h in leaders if effects[h] > 0] or [max(leaders, key=effects.__getitem__)]
        sets = {"top": [helpers], **lb.random_heads(helpers, rest, draws, seed)}
        return cls(effects, leaders, random.Random(seed + 1).sample(rest, count), sets)

    @property
    def helpers(self) -> list[Head]:
        return self.sets["top"][0]


@dataclass(frozen=True)
class Confirmation:
    """Logit differences on the held-out pairs."""

    selection: Selection
    task: lb.Evidence
    clean: xr.DataArray
    corrupt: xr.DataArray
    alone: xr.DataArray
    """(example, variant): the corrupt run with one head patched: `top`, then `others`."""
    restored: xr.DataArray
    """(example, variant): the corrupt run with a set of heads patched."""
    knocked_out: xr.DataArray
    """(example, variant): the clean run with a set of heads mean-ablated."""

    @classmethod
    def measure(
        cls, lens: lb.Lens, selection: Selection, discovery: lb.Pairs, held_out: lb.Pairs
    ) -> "Confirmation":
        singles = [[head] for head in selection.top + selection.others]
        sets = [heads for group in selection.sets.values() for heads in group]
        used = {head for heads in singles + sets for head in heads}
        sample = discovery[:: 1 + len(discovery) // (2 * PAIRS_AT_ONCE)]
        typical = read_heads(lens, sample.clean, used, lens.align(sample)[0])
        if not all(map(len, typical.values())):
            raise lb.LensError(
                "Clean and corrupt are one prompt in the pairs that the heads were chosen on. "
                "Make each corrupt prompt differ from its clean one."
            )

        patched, ablated = [], []
        for start in range(0, len(held_out), PAIRS_AT_ONCE):
            pairs = held_out[start : start + PAIRS_AT_ONCE]
            source, target = lens.align(pairs)
            outputs = read_heads(lens, pairs.clean, used, source)
            patches = [patch_heads(heads, outputs, target) for heads in singles + sets]
            ablations = [mean_ablate_heads(heads, typical, source) for heads in sets]
            patched.append(lens.scan(pairs.corrupt, [[], *patches], pairs.answer, pairs.foil))
            ablated.append(lens.scan(pairs.clean, [[], *ablations], pairs.answer, pairs.foil))

        on_corrupt, on_clean = (
            xr.concat(parts, "example").assign_coords(example=range(len(held_out)))
            for parts in (patched, ablated)
        )
        clean, corrupt = (scores.isel(variant=0, drop=True) for scores in (on_clean, on_corrupt))
        set_names = [name for name, group in selection.sets.items() for _ in group]
        head_names = [lb.head_name(head) for [head] in singles]
        return cls(
            selection,
            lb.task_evidence(lens, held_out, (clean, corrupt)),
            clean,
            corrupt,
            alone=on_corrupt[:, 1 : 1 + len(singles)].assign_coords(variant=head_names),
            restored=on_corrupt[:, 1 + len(singles) :].assign_coords(variant=set_names),
            knocked_out=on_clean[:, 1:].assign_coords(variant=set_names),
        )

    def evidence(self, discovery_gap: float) -> list[lb.Evidence]:
        selection = self.selection
        margin = smallest_margin(discovery_gap)
        signs = np.sign([selection.effects[head] for head in selection.top + selection.others])
        as_predicted = ((self.alone - self.corrupt) * signs).values
        top = len(selection.top)

        def against_random_sets(statement: str, measure: str, change: xr.DataArray) -> lb.Evidence:
            means = {n: change.values[:, change.variant == n].mean(1) for n in selection.sets}
            return lb.Evidence(
                statement=statement,
                rung="causal",
                measure=measure,
                values=means.pop("top"),
                controls=means,
                units=self.task.units,
                min_margin=margin,
            )

        return [
            replace(self.task, min_margin=margin),
            lb.Evidence(
                statement=f"Patched one at a time, the top {top} heads act as in discovery.",
                rung="causal",
                measure="mean effect in the predicted direction",
                values=as_predicted[:, :top].mean(1),
                controls={"random heads": as_predicted[:, top:].mean(1)},
                units=self.task.units,
                min_margin=margin / top,
            ),
            against_random_sets(
                "Patching the helpful ones together brings the answer back.",
                "logit difference gained",
                self.restored - self.corrupt,
            ),
            against_random_sets(
                "Knocking them out weakens the answer on clean prompts.",
                "logit difference lost",
                -(self.knocked_out - self.clean),
            ),
        ]
