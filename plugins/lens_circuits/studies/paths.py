"""Path patching, backwards from the logits."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import xarray as xr

import lens_binding as lb
from lens_circuits import views
from lens_circuits.confirm import smallest_margin
from lens_circuits.studies.base import PairStudy

INPUTS = {"q": "queries", "k": "keys", "v": "values"}


@dataclass(frozen=True)
class Stage:
    name: str
    receivers: Sequence[str]
    effect: xr.DataArray
    """Each sender's mean effect through those receivers, in discovery."""
    leaders: list[str]


@dataclass(frozen=True)
class Paths(PairStudy):
    """Find who sends to the logits, then who sends to those, and confirm each step on new pairs."""

    n: int = 60
    """How many pairs a built-in task makes. Half are for finding and half for confirming."""
    depth: int = 2
    """How many steps to go back from the logits."""
    top: int = 4
    """How many senders each step keeps."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 4, "top": 2}}

    def check(self) -> None:
        self.require(depth=1, top=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        graph, pairs = lens.graph(), self.pairs(lens)
        discovery, held_out = self.halves(pairs)
        stages = [self._stage(graph, discovery, {"the logits": ["logits"]})]
        while len(stages) < self.depth and (inputs := _inputs(lens, graph, stages[-1].leaders)):
            stages.append(self._stage(graph, discovery, inputs))

        clean, corrupt = (
            lens.score(side, discovery.answer, discovery.foil).mean()
            for side in (discovery.clean, discovery.corrupt)
        )
        roles, rng = self.roles(lens), random.Random(self.seed)
        evidence, tables = [], {}
        for stage in stages:
            rest = [
                name for name in stage.effect.sender.values.tolist() if name not in stage.leaders
            ]
            others = rng.sample(rest, min(len(rest), 3 * len(stage.leaders)))
            found = graph.patch_paths(held_out, [stage.receivers], stage.leaders + others)
            gains = (found - found.baseline).isel(receiver=0)
            evidence.append(
                lb.Evidence(
                    statement=f"The answer comes into {stage.name} from "
                    f"{' + '.join(stage.leaders)}.",
                    rung="causal",
                    measure="logit difference gained, summed over the senders",
                    values=gains.sel(sender=stage.leaders).sum("sender"),
                    controls={
                        "random senders": len(stage.leaders)
                        * gains.sel(sender=others).mean("sender"),
                        "no patch": np.zeros(len(held_out)),
                    },
                    units=held_out.units(),
                    min_margin=smallest_margin(float(clean - corrupt)),
                )
            )
            means = gains.mean("example")
            tables[f"Into {stage.name}"] = views.leaders(stage.leaders, stage.effect, means, roles)
        caption = "The logit difference gained, on the discovery split. The leaders are ringed."
        return lb.Result(
            title="Paths into the answer",
            summary="Each step patches every earlier head and MLP into the last step's leaders, "
            "and follows whichever of their inputs matters most.",
            claims=lb.judge_task([lb.task_evidence(lens, held_out), *evidence], self.seed),
            metrics={f"step_{n}_effect": e.values.mean() for n, e in enumerate(evidence, 1)},
            arrays={f"step_{n}": stage.effect for n, stage in enumerate(stages, 1)},
            tables=tables | {"What was scored": views.scored_tokens(lens, pairs)},
            figures=[
                lb.draw_nodes(f"Into {s.name}", s.effect, caption, label="effect", marked=s.leaders)
                for s in stages
            ],
            objects={"leaders": [stage.leaders for stage in stages]},
            provenance={"data_sha256": pairs.digest()},
        )

    def _stage(self, graph: lb.Graph, pairs: lb.Pairs, inputs: Mapping[str, list[str]]) -> Stage:
        found = graph.patch_paths(pairs, inputs.values())
        effects = (found - found.baseline).mean("example").drop_sel(sender="embed")
        stages = []
        for index, (name, receivers) in enumerate(inputs.items()):
            effect = effects.isel(receiver=index, drop=True).dropna("sender")
            leaders = effect.to_series().nlargest(min(self.top, max(1, len(effect) // 2)))
            stages.append(Stage(name, receivers, effect, list(leaders.index)))
        return max(stages, key=lambda stage: float(stage.effect.loc[stage.leaders].sum()))


def _inputs(lens: lb.Lens, graph: lb.Graph, senders: Sequence[str]) -> dict[str, list[str]]:
    """The ways into these senders that two heads or MLPs can reach."""
    heads = [head for name in senders if (head := lb.parse_head(name))]
    sharing, names = lens.shape.heads_per_key, ", ".join(map(lb.head_name, heads))
    inputs = {
        f"the {word} of {names}": [
            f"{layer}.{head if letter == 'q' else head // sharing} {letter}"
            for layer, head in heads
        ]
        for letter, word in INPUTS.items()
    }
    mlps = [name for name in senders if name.startswith("mlp")]
    return {
        name: list(dict.fromkeys(receivers))
        for name, receivers in (inputs | {", ".join(mlps): mlps}).items()
        if receivers and graph.edges.sel(receiver=receivers).any("receiver").sum() > 2
    }
