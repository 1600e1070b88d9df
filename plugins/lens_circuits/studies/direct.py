"""Who writes the answer straight into the logits, and at what depth can it be read?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import lens_binding as lb
from lens_circuits import views
from lens_circuits.confirm import smallest_margin
from lens_circuits.logit_lens import answer_by_layer, logit_lens
from lens_circuits.studies.base import PairStudy


@dataclass(frozen=True)
class Direct(PairStudy):
    """Split the logit difference among the heads and MLPs, and read it layer by layer."""

    top: int = 5
    """How many heads and MLPs to confirm."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 8, "top": 2}}

    def check(self) -> None:
        self.require(top=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        graph, pairs = lens.graph(), self.pairs(lens)
        discovery, held_out = self.halves(pairs)
        found, clean, corrupt = (
            graph.direct_effects(prompts, part.answer, part.foil)
            for prompts, part in [
                (discovery.clean, discovery),
                (held_out.clean, held_out),
                (held_out.corrupt, held_out),
            ]
        )
        effect = found.mean("example")
        top = list(effect.to_series().drop("embed").nlargest(min(self.top, len(effect) // 2)).index)
        evidence = lb.Evidence(
            statement="Together, the top writers put the answer straight into the logits.",
            rung="decodable",
            measure="their direct part in the logit difference",
            values=clean.sel(sender=top).sum("sender"),
            controls={
                "the same on corrupt prompts": corrupt.sel(sender=top).sum("sender"),
                "as many others": len(top) * clean.drop_sel(sender=top).mean("sender"),
                "none": np.zeros(len(held_out)),
            },
            units=held_out.units(),
            min_margin=smallest_margin(float(found.total.mean())),
        )
        by_layer = answer_by_layer(lens, held_out)
        return lb.Result(
            title="Direct logit attribution",
            summary=f"The top writers are {', '.join(top)}. The parts and the rest sum to the "
            "logit difference. The rest is the biases, and the curvature that comes with capped "
            "logits, sets of answers or answers of several tokens.",
            claims=lb.judge_task([lb.task_evidence(lens, held_out), evidence], self.seed),
            metrics={
                "clean_logit_diff": clean.total.mean(),
                "sum_of_parts": clean.sum("sender").mean(),
                "rest": clean.rest.mean(),
            },
            arrays={"clean": clean, "corrupt": corrupt, "logit_lens": by_layer},
            tables={
                "Top writers": views.leaders(top, effect, clean.mean("example"), self.roles(lens)),
                "The logit lens on one prompt": logit_lens(lens, held_out.clean[0]),
                "What was scored": views.scored_tokens(lens, pairs),
            },
            figures=[
                lb.draw_nodes(
                    "Direct effects", effect, "On the discovery split.", label="logits", marked=top
                ),
                lb.Figure.lines(
                    "The logit lens",
                    by_layer.mean("example"),
                    "The answer against the foil, at the token where they part, after each layer. "
                    "Layer −1 is the embedding.",
                    label="logit difference",
                    dashed=["corrupt"],
                ),
            ],
            provenance={"data_sha256": pairs.digest()},
        )
