"""Steer with a concept vector, with a few heads, or with an in-context vector."""

import random
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
import xarray as xr

import lens_binding as lb
from lens_concepts.scores import parted, preference
from lens_concepts.steering import HeadProbes, Steering, concept_vectors, in_context_vector
from lens_concepts.studies.base import CorpusStudy, at_depth
from lens_concepts.tables import (
    Contrast,
    contrast_units,
    example,
    read_contrasts,
    three_ways,
)
from lens_concepts.vocabulary import direction_table

FITTED, RANDOM = "fitted", "random directions"
SHOWN = 6


class Candidate(NamedTuple):
    steering: Steering
    controls: Mapping[str, Sequence[Steering]] = {}
    """Besides random directions."""


@dataclass(frozen=True, kw_only=True)
class SteeringStudy(CorpusStudy):
    data: lb.Data = None
    """Your own pairs of texts: a table with the columns positive and negative. By default,
    sentiment."""
    scales: tuple[float, ...] = (0.25, 0.5, 1.0, 2.0)
    """The scales to try."""
    most_kl: float = 0.2
    """On ordinary text. The setting that steers most within this is chosen."""
    draws: int = 3
    """How many random directions the control averages."""

    @cached_property
    def contrasts(self) -> list[Contrast]:
        return read_contrasts(example("sentiment") if self.data is None else self.data)

    @abstractmethod
    def candidates(
        self, lens: lb.Lens, training: Sequence[Contrast], validation: Sequence[Contrast]
    ) -> dict[str, Candidate]:
        """The settings that the validation pairs choose among."""

    def check(self) -> None:
        self.require(draws=1, most_kl=0.0)
        super().check()
        if not self.scales or min(self.scales) <= 0:
            raise lb.LensError(f"scales is {self.scales}. Give one or more above zero.")
        three_ways(self.contrasts, self.seed)

    def run(self, lens: lb.Lens) -> lb.Result:
        training, validation, test = three_ways(self.contrasts, self.seed)
        choosing, judging = lb.split_rows(self.ordinary(lens, tokens=16), [1, 1], self.seed)
        candidates = self.candidates(lens, training, validation)
        tried = {name: [own.steering] for name, own in candidates.items()}
        search = (
            self._measure(lens, tried, validation, choosing)
            .mean(["example", "passage"])
            .to_dataframe()
        )
        mild = search[search.kl <= self.most_kl]
        name, scale = mild.effect.idxmax() if len(mild) else search.kl.idxmin()
        steering, others = candidates[name]

        turned = [steering.random(self.seed + draw) for draw in range(self.draws)]
        found = self._measure(lens, {FITTED: [steering], RANDOM: turned, **others}, test, judging)
        effect, kl = found.effect.sel(scale=scale), found.kl.sel(scale=scale).mean("passage")
        evidence = lb.Evidence(
            statement="Steering makes new positive texts likelier than their negative twins.",
            rung="writable",
            measure="log odds gained",
            values=effect.loc[FITTED],
            controls={
                "no steering": np.zeros(len(test)),
                **{n: effect.loc[n] for n in (RANDOM, *others)},
            },
            units=contrast_units(test),
            min_margin=0.25,
        )
        # Damage would favour the shorter or commoner text, whichever way the step goes.
        intact, reversed_ = preference(lens, test, [[], steering.recipes(-scale)]).T
        opposite = replace(
            evidence,
            statement="Steering the other way does the opposite.",
            measure="log odds lost",
            values=intact - reversed_,
            controls={"no steering": np.zeros(len(test))},
        )
        claims = lb.judge([evidence, opposite], self.seed)
        claim, chosen = claims[0], steering.scaled(scale)
        openings = list(dict.fromkeys(parted(contrast)[0] for contrast in test))[:SHOWN]
        return lb.Result(
            title="Steering by a concept",
            summary=f"Fitted to {len(training)} pairs. {len(validation)} more chose {name}, at a "
            f"scale of {scale:g}. The judge is the model's own probability of {len(test)} new "
            "pairs.",
            claims=claims,
            metrics={
                "steering_effect": claim.value,
                "steering_effect_low": claim.interval[0],
                "steering_effect_high": claim.interval[1],
                "random_effect": claim.controls[RANDOM],
                "kl": kl.loc[FITTED],
            },
            arrays={"effect": found.effect, "kl": found.kl},
            tables={
                "Side by side": chosen.compare(lens, openings, seed=self.seed),
                "The directions": _directions(lens, chosen),
                "The search, on validation pairs": search.reset_index(),
            },
            figures=[_curves(found.mean(["example", "passage"]))],
            objects={"steering": chosen},
            provenance=lb.data_digest(self.contrasts),
        )

    def _measure(
        self,
        lens: lb.Lens,
        groups: Mapping[str, Sequence[Steering]],
        contrasts: Sequence[Contrast],
        passages: Sequence[Sequence[int]],
    ) -> xr.Dataset:
        """Each group's mean effect on each pair, and its KL on each passage, at every scale."""
        scales = sorted(set(self.scales))
        variants = [own.recipes(s) for group in groups.values() for own in group for s in scales]
        scores = preference(lens, contrasts, [[], *variants])

        def by_group(values: np.ndarray) -> np.ndarray:
            ends = np.cumsum([len(group) for group in groups.values()])[:-1]
            members = np.split(values.T.reshape(-1, len(scales), len(values)), ends)
            return np.stack([own.mean(0) for own in members])

        return xr.Dataset(
            {
                "effect": (
                    ("setting", "scale", "example"),
                    by_group(scores[:, 1:] - scores[:, :1]),
                ),
                "kl": (
                    ("setting", "scale", "passage"),
                    by_group(lens.scan(passages, variants).values),
                ),
            },
            {"setting": list(groups), "scale": scales},
        )


@dataclass(frozen=True, kw_only=True)
class Concepts(SteeringStudy):
    """Steer with the mean difference between positive and negative texts."""

    layers: tuple[int, ...] = ()
    """The layers to try. By default three, about the middle."""

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 2, "scales": (0.5,), "draws": 1}}

    def candidates(
        self, lens: lb.Lens, training: Sequence[Contrast], validation: Sequence[Contrast]
    ) -> dict[str, Candidate]:
        layers = self.layers or {at_depth(lens, share) for share in (0.3, 0.5, 0.7)}
        vectors = concept_vectors(lens, training, sorted(layers))
        return {f"layer {layer}": Candidate(own) for layer, own in vectors.items()}


@dataclass(frozen=True, kw_only=True)
class InContext(SteeringStudy):
    """Steer every layer with an in-context vector, keeping each activation's norm."""

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 2, "scales": (0.5,), "draws": 1}}

    def candidates(
        self, lens: lb.Lens, training: Sequence[Contrast], validation: Sequence[Contrast]
    ) -> dict[str, Candidate]:
        return {"every layer": Candidate(in_context_vector(lens, training))}


@dataclass(frozen=True, kw_only=True)
class Intervention(SteeringStudy):
    """Inference-time intervention: shift the heads whose outputs tell the two sides apart."""

    heads: tuple[int, ...] = (8, 24)
    """How many heads to try shifting: at most half of the model's."""
    scales: tuple[float, ...] = (1.0, 2.0, 4.0, 8.0)
    """The shifts to try, in standard deviations."""

    presets: ClassVar[lb.Presets] = {
        "tiny": {"passages": 2, "scales": (1.0,), "draws": 1, "heads": (2,)}
    }

    def check(self) -> None:
        if not self.heads or min(self.heads) < 1:
            raise lb.LensError(f"heads is {self.heads}. Give one or more counts, each 1 or more.")
        super().check()

    def candidates(
        self, lens: lb.Lens, training: Sequence[Contrast], validation: Sequence[Contrast]
    ) -> dict[str, Candidate]:
        probes, rng, found = (
            HeadProbes.fit(lens, training, validation),
            random.Random(self.seed),
            {},
        )
        ranked = probes.ranked()
        for count in {max(1, min(count, len(ranked) // 2)) for count in self.heads}:
            others = [probes.steering(lens, rng.sample(ranked, count)) for _ in range(self.draws)]
            found[f"{count} heads"] = Candidate(
                probes.steering(lens, ranked[:count]), {"random heads": others}
            )
        return found


def _directions(lens: lb.Lens, steering: Steering) -> pd.DataFrame:
    """Through the unembedding. A head's direction goes through its output matrix first."""
    vectors = [torch.empty(0, lens.shape.d_model)]
    for own in steering.directions:
        site, vector = own.site, own.basis.T
        if site.has_heads:
            vector = vector @ lens.weights["o", site.layer][site.heads]
            vector *= lens.weights.gain("ln1_post", site.layer or 0)
        vectors.append(vector)
    return direction_table(lens, torch.cat(vectors), [str(own.site) for own in steering.directions])


def _curves(means: xr.Dataset) -> lb.Figure:
    figure, scales = go.Figure(layout={"height": 400}), [f"× {s:g}" for s in means.scale.values]
    for name in means.setting.values.tolist():
        own, dash = means.sel(setting=name), "solid" if name == FITTED else "dash"
        figure.add_scatter(
            x=own.kl.values.tolist(),
            y=own.effect.values.tolist(),
            text=scales,
            name=name,
            line_dash=dash,
        )
    figure.update_xaxes(title="KL on ordinary text", type="log").update_yaxes(
        title="log odds gained"
    )
    return lb.Figure.plot(
        "Effect against disturbance", figure, "Held out, with a point for each scale."
    )
