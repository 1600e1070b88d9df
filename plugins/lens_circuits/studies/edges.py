"""Circuits of edges, and how faithful they are."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_circuits import faithfulness, views
from lens_circuits.circuit import Circuit
from lens_circuits.drawing import draw_circuit
from lens_circuits.studies.base import PairStudy

TUNED, INTEGRATED, PLAIN, RANDOM = "tuned EAP-IG", "EAP-IG", "EAP", "random"
MIB = lb.Published(1.85, "GPT-2", "untuned EAP-IG on MIB's own prompts, quoted second-hand")


@dataclass(frozen=True)
class Edges(PairStudy):
    """Rank every edge with EAP-IG, and test circuits of the best ones on held-out pairs."""

    steps: int = 5
    """Of the integrated gradient."""
    epochs: int = 1
    """How often the discovery pairs tune the ranking. With 0, it is plain EAP-IG."""
    size: int = 100
    """How many edges the circuit has that is drawn, saved and knocked out."""
    threshold: float | None = None
    """In place of so many, keep the edges whose EAP-IG score is this large."""
    draws: int = 2
    """How many random rankings the control averages."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 4, "steps": 2, "size": 10, "draws": 1}}

    def check(self) -> None:
        self.require(steps=2, epochs=0, size=1, draws=1)
        super().check()

    def unused(self) -> list[str]:
        return [*super().unused(), *["size"] * (self.threshold is not None)]

    def run(self, lens: lb.Lens) -> lb.Result:
        graph, pairs = lens.graph(), self.pairs(lens)
        discovery, held_out = self.halves(pairs)
        lens.check(replace(pairs, align="exact"))
        task = lb.task_evidence(lens, discovery)
        if (task.values - task.controls["corrupt prompts"]).mean() < task.min_margin:
            raise lb.LensError(
                "Clean prompts favour the answer no more than corrupt ones do, so there is no "
                "circuit to find. Check that the answer is the clean prompt's, or try a larger "
                "model."
            )
        # Circuits run on the clean prompts, so EAP does best with its gradient taken there.
        scores = {PLAIN: -graph.attribute(discovery.flipped(), steps=1)}
        scores[INTEGRATED] = graph.attribute(discovery, steps=self.steps)
        signed, unsigned = dict(scores), {name: abs(values) for name, values in scores.items()}
        ours = TUNED if self.epochs else INTEGRATED
        if self.epochs:
            tune = partial(
                graph.tune,
                discovery,
                sizes=faithfulness.sizes(graph),
                epochs=self.epochs,
                seed=self.seed,
            )
            signed[TUNED] = tune(scores[INTEGRATED], goal="raise")
            # An edge that cancels out along the path may still matter at its clean end.
            unsigned[TUNED] = tune(unsigned[INTEGRATED] + unsigned[PLAIN], goal="match")

        draws = np.random.default_rng(self.seed).random((self.draws, *graph.edges.shape))
        by_chance = faithfulness.curves(graph, held_out, {str(n): d for n, d in enumerate(draws)})
        chance = by_chance.mean("ranking").expand_dims(ranking=[RANDOM], axis=1)
        raised, matched = (
            xr.concat([faithfulness.curves(graph, held_out, rankings), chance], "ranking")
            for rankings in (signed, unsigned)
        )
        areas = pd.DataFrame(
            {
                "CPR": faithfulness.cpr(raised).to_series(),
                "CMD": faithfulness.cmd(matched).to_series(),
            }
        )

        chosen: dict[str, Any] = {"size": self.size, "ranking": unsigned[ours]}
        if self.threshold is not None:
            chosen = {"threshold": self.threshold}
        circuit = Circuit.choose(lens, scores[INTEGRATED], **chosen)
        lost, roles = circuit.knock_out(lens, held_out), self.roles(lens)
        others = [circuit.random(graph, self.seed + draw) for draw in range(self.draws)]
        evidence = [
            lb.task_evidence(lens, held_out),
            *_evidence(raised, matched, ours, held_out, bool(roles) and self.task == "ioi"),
            lb.Evidence(
                statement=f"The circuit of {len(circuit)} edges does more of the task than random "
                "ones.",
                rung="causal",
                measure="faithfulness",
                values=lost.whole,
                controls={
                    "random circuits": np.mean([c.faithfulness(lens, held_out) for c in others], 0)
                },
                units=held_out.units(),
                min_margin=0.5,
            ),
        ]
        return lb.Result(
            title="A circuit of edges",
            summary=f"{int(graph.edges.sum()):,} edges, ranked on {len(discovery)} pairs and "
            f"tested on {len(held_out)} others. A CPR above 1 means that cutting edges drives the "
            "answer harder than the model does; CMD says how closely circuits behave like the "
            "model. " + "These are our prompts, and not MIB's." * (self.data is None),
            claims=lb.judge_task(evidence, self.seed),
            metrics={
                "cpr": areas.CPR[ours],
                "cmd": areas.CMD[ours],
                "eap_ig_cpr": areas.CPR[INTEGRATED],
                "eap_ig_cmd": areas.CMD[INTEGRATED],
                "eap_cpr": areas.CPR[PLAIN],
                "eap_cmd": areas.CMD[PLAIN],
                "random_cpr": areas.CPR[RANDOM],
                "random_cmd": areas.CMD[RANDOM],
                "circuit_faithfulness": lost.whole.mean(),
            },
            arrays={
                "scores": scores[INTEGRATED],
                "cpr_ranking": signed[ours],
                "cmd_ranking": unsigned[ours],
                "signed": raised,
                "unsigned": matched,
                "knock_out": lost,
            },
            tables={
                "Areas, held out": areas,
                "Knocking each head out of the circuit": views.knock_outs(
                    lost, held_out.units(), roles
                ),
                "The circuit's edges": circuit.to_frame(),
                "What was scored": views.scored_tokens(lens, pairs),
            },
            figures=[
                draw_circuit(lens, circuit, held_out.clean[0]),
                _curve("Like the model? (CMD)", matched, "Edges ranked by magnitude. 1 is best."),
                _curve(
                    "How far can it be driven? (CPR)", raised, "The edges that help come first."
                ),
            ],
            objects={"circuit": circuit},
            provenance={"data_sha256": pairs.digest()},
        )


def _evidence(
    raised: xr.DataArray, matched: xr.DataArray, ours: str, pairs: lb.Pairs, like_mib: bool
) -> list[lb.Evidence]:
    gap = raised.sel(fraction=1, ranking=ours, drop=True)
    toward = np.sign(float(gap.mean())) or 1.0
    areas = toward * raised.integrate("fraction")
    closeness = toward * gap - abs(matched - gap).integrate("fraction")

    def claim(statement: str, measure: str, values: xr.DataArray, margin: float) -> lb.Evidence:
        return lb.Evidence(
            statement=statement,
            rung="causal",
            measure=measure,
            values=values.sel(ranking=ours),
            controls={name: values.sel(ranking=name) for name in (PLAIN, RANDOM)},
            denominator=toward * gap,
            units=pairs.units(),
            min_margin=margin,
        )

    driven = claim(
        "Its circuits keep more of the answer than EAP's and random ones.", "CPR", areas, 0.1
    )
    return [
        replace(driven, published=MIB) if like_mib else driven,
        claim(
            "They stay nearer to the model, pair by pair.",
            "1 − CMD, taken for each pair",
            closeness,
            0.01,
        ),
    ]


def _curve(title: str, gains: xr.DataArray, caption: str) -> lb.Figure:
    values = faithfulness.faithfulness(gains).rename(fraction="share of the edges kept")
    return lb.Figure.lines(title, values, caption, label="faithfulness", dashed=[RANDOM], log=True)
