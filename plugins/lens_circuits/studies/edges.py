"""Circuits of edges, and how faithful they are."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_circuits import faithfulness, views
from lens_circuits.circuit import Circuit
from lens_circuits.drawing import draw_circuit
from lens_circuits.studies.base import PairStudy

TUNED, INTEGRATED, PLAIN, RANDOM = "tuned EAP-IG", "EAP-IG", "EAP", "random"
MIB = "GPT-2", "MIB's EAP-IG, on MIB's own prompts"


@dataclass(frozen=True)
class Edges(PairStudy):
    """Rank every edge with EAP-IG, and test circuits of the best ones on held-out pairs."""

    steps: int = 5
    """Of the integrated gradient."""
    epochs: int = 2
    """How often the discovery pairs tune the ranking. With 0, it is plain EAP-IG."""
    size: int = 100
    """How many edges the circuit has that is drawn, saved and knocked out."""
    threshold: float | None = None
    """Keep the edges whose rank value reaches this, in place of so many."""
    draws: int = 2
    """How many random rankings the control averages."""

    def check(self) -> None:
        self.require(steps=2, epochs=0, size=1, draws=1)
        super().check()

    def unused(self) -> list[str]:
        return [*super().unused(), *["size"] * (self.threshold is not None)]

    def run(self, lens: lb.Lens) -> lb.Result:
        graph, pairs = lens.graph(), self.pairs(lens)
        discovery, held_out = self.halves(pairs)
        scores = {PLAIN: graph.attribute(discovery, steps=1)}
        scores[INTEGRATED] = graph.attribute(discovery, steps=self.steps)
        signed, unsigned = dict(scores), {name: abs(values) for name, values in scores.items()}
        ours = TUNED if self.epochs else INTEGRATED
        for rankings, goal in [(signed, "raise"), (unsigned, "match")] if self.epochs else ():
            start, sizes = rankings[INTEGRATED], faithfulness.sizes(graph)
            rankings[TUNED] = graph.tune(
                discovery, start, sizes, goal=goal, epochs=self.epochs, seed=self.seed
            )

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

        size = self.size if self.threshold is None else None
        circuit = Circuit.choose(
            lens, scores[INTEGRATED], size=size, threshold=self.threshold, ranking=unsigned[ours]
        )
        lost = circuit.knock_out(lens, held_out)
        roles = self.roles(lens)
        return lb.Result(
            title="A circuit of edges",
            summary=f"{int(graph.edges.sum()):,} edges, ranked on {len(discovery)} pairs and "
            f"tested on {len(held_out)} others. A CPR above 1 means that cutting edges drives the "
            "answer harder than the model does; CMD says how closely circuits behave like the "
            "model. " + "These are our prompts, and not MIB's." * (self.data is None),
            claims=lb.judge(
                _evidence(raised, matched, ours, held_out, self._is_like_mib(roles)), self.seed
            ),
            metrics={
                "cpr": areas.CPR[ours],
                "cmd": areas.CMD[ours],
                "eap_cpr": areas.CPR[PLAIN],
                "eap_cmd": areas.CMD[PLAIN],
                "random_cpr": areas.CPR[RANDOM],
                "random_cmd": areas.CMD[RANDOM],
                "circuit_faithfulness": lost.whole.mean(),
            },
            arrays={
                "scores": scores[INTEGRATED],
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

    def _is_like_mib(self, roles: dict[str, str]) -> bool:
        return bool(roles) and self.task == "ioi"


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
        replace(driven, published=lb.Published(1.85, *MIB)) if like_mib else driven,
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
