"""The `circuits` study."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import lens_binding as lb
from lens_circuits import views
from lens_circuits.confirm import Confirmation, Selection
from lens_circuits.studies.base import PairStudy

TITLES = {
    "ioi": "The heads that identify an indirect object",
    "greater-than": "The heads that compare years",
    "induction": "The heads that continue a repeated sequence",
}


@dataclass(frozen=True)
class Circuits(PairStudy):
    """Find the attention heads behind a behaviour, and confirm them on held-out pairs."""

    top: int = 10
    """How many heads to confirm."""
    draws: int = 10
    """How many random sets of heads each control averages."""
    _: KW_ONLY
    screen: int | None = None
    """Estimate every head's effect from one gradient, and patch only so many of the largest."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 8, "top": 2, "draws": 2}}

    def check(self) -> None:
        self.require(top=1, draws=1, screen=self.top)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        pairs = self.pairs(lens)
        found_on, tested_on = lb.split(pairs.units(), [1, 1], self.seed)
        discovery, held_out = pairs[found_on], pairs[tested_on]

        sweep = lens.sweep(discovery, over="head", screen=self.screen)
        effect = (sweep - sweep.baseline).mean("example", skipna=False)
        clean = lens.score(discovery.clean, discovery.answer, discovery.foil)
        measured = effect if self.screen is None else effect.where(effect.exact, 0)
        selection = Selection.from_effects(measured, self.top, self.draws, self.seed)
        confirmation = Confirmation.measure(lens, selection, discovery, held_out)
        claims = lb.judge_task(
            confirmation.evidence(float((clean - sweep.baseline).mean())), self.seed
        )

        roles = self.roles(lens)
        scored = views.scored_tokens(lens, pairs)
        held_out_arrays = ("clean", "corrupt", "alone", "restored", "knocked_out")
        return lb.Result(
            title=TITLES[self.task]
            if self.data is None
            else "The heads that tell your pairs apart",
            summary="Top heads (layer.head), with their effect on the logit difference:\n"
            + ", ".join(
                f"{lb.head_name(head)} ({selection.effects[head]:+.2f})" for head in selection.top
            )
            + views.mistakes(scored),
            claims=claims,
            metrics=self._metrics(confirmation, roles),
            arrays={
                "sweep": sweep.assign_coords(example=found_on),
                **{
                    key: getattr(confirmation, key).assign_coords(example=tested_on)
                    for key in held_out_arrays
                },
            },
            tables={
                "Top heads": views.top_heads(confirmation, roles),
                "What was scored": scored,
            },
            figures=[
                views.head_map(effect, selection.top),
                lb.draw_attention(lens, held_out.clean[0], selection.top),
                views.token_attributions(lens, held_out, selection.helpers),
            ],
            objects={"top_heads": selection.top, "helping_heads": selection.helpers},
            provenance={"data_sha256": pairs.digest()},
        )

    def _metrics(self, confirmation: Confirmation, roles: dict[str, str]) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if roles:
            effects = confirmation.selection.effects
            leaders = sorted(effects, key=lambda head: -abs(effects[head]))[:10]
            key = f"{self.task.replace('-', '_')}_top10_in_circuit"
            metrics[key] = sum(lb.head_name(head) in roles for head in leaders)
        clean, corrupt = confirmation.clean.mean(), confirmation.corrupt.mean()
        gap = clean - corrupt
        return metrics | {
            "clean_accuracy": (confirmation.clean > 0).mean(),
            "clean_logit_diff": clean,
            "corrupt_logit_diff": corrupt,
            "share_restored": (confirmation.restored[:, 0].mean() - corrupt) / gap.where(gap > 0),
        }
