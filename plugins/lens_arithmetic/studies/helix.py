"""The operands' helix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import plotly.graph_objects as go
import xarray as xr

import lens_binding as lb
from lens_arithmetic import helix
from lens_arithmetic.reading import sites

EXAMPLES = "12 + 35 = 47\n61 + 28 = 89\n"
HELIX, PCA, FULL, UNEDITED = "helix", "PCA", "the whole activation", "no edit"
RIVALS = ("polynomial", "shuffled numbers")
FOURIER_PERIODS = (2, 3, 5, 7, 10, 20, 50, 100)
PATCHED_LAYERS = 4


@dataclass(frozen=True, kw_only=True)
class HelixStudy(lb.Study):
    periods: tuple[int, ...] = (2, 5, 10, 100)

    default_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"  # GPT-2 cannot add

    def check(self) -> None:
        if not 0 < len(self.periods) <= 20 or min(self.periods) < 2:
            raise lb.LensError(f"periods is {self.periods}. Give up to 20 numbers, each 2 or more.")


@dataclass(frozen=True, kw_only=True)
class Helix(HelixStudy):
    """Fit a helix to two-digit operands, and patch it in against PCA and a polynomial."""

    def run(self, lens: lb.Lens) -> lb.Result:
        values, layers = operands(lens), range(lens.shape.n_layers)
        captured = lens.capture([f"{EXAMPLES}{a}" for a in values], sites(layers), at_operand())
        xs = {
            n: x.reshape(len(values), -1).double().numpy()
            for n, x in zip(layers, captured, strict=True)
        }
        fits = {layer: self._fits(values, x) for layer, x in xs.items()}
        r2 = xr.DataArray(
            [[helix.r2(made, xs[n]) for made in fits[n].values()] for n in layers],
            {"layer": list(layers), "fit": list(fits[0])},
        )
        patched = sorted({len(layers) * n // (PATCHED_LAYERS + 1) for n in range(PATCHED_LAYERS)})
        gains = self._patch(lens, values, {n: fits[n] | {FULL: xs[n]} for n in patched})

        choose, test = lb.split(values, [1, 2], self.seed)
        layer = max(layers, key=lambda n: helix.r2(fits[n][HELIX][choose], xs[n][choose]))
        parts = {
            name: helix.explained(made[test], xs[layer][test]) for name, made in fits[layer].items()
        }
        best = int(gains.sel(fit=HELIX)[choose].mean("number").idxmax())
        gain = gains.sel(layer=best)[test]

        def patching(statement: str, rivals: list[str]) -> lb.Evidence:
            return lb.Evidence(
                statement=statement,
                rung="causal",
                measure="log odds gained by the patched operand's sum",
                values=gain.sel(fit=HELIX),
                controls={name: gain.sel(fit=name) for name in rivals},
                units=test,
                min_margin=0.1,
            )

        evidence = [
            lb.Evidence(
                statement="A helix fits the operand's activations.",
                rung="decodable",
                measure="R² on new numbers",
                values=parts[HELIX][0],
                controls={name: parts[name][0] for name in RIVALS},
                denominator=parts[HELIX][1],
                units=test,
                min_margin=0.05,
            ),
            patching("Patching it in changes the sum.", [*RIVALS, UNEDITED]),
            patching("It does so better than as many principal components.", [PCA]),
        ]
        fourier = self._fourier(values, xs)
        return lb.Result(
            title="The operands' helix",
            summary=f"{len(values)} numbers, each made by a fit to others. A third of them chose "
            f"layer {layer} for the fit and layer {best} for patching.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "helix_r2": r2.sel(layer=layer, fit=HELIX),
                "patching_gain": gain.sel(fit=HELIX).mean(),
            },
            arrays={"r2": r2, "fourier_r2": fourier, "gains": gains},
            figures=[
                self._draw(values, xs, layer),
                lb.Figure.lines(
                    "Fits by layer", r2.T, "All but the circles have as many terms.", label="R²"
                ),
                lb.Figure.heatmap("Reading each period's circle", fourier, label="R²", limit=1),
                lb.Figure.lines(
                    "Patching by layer", gains.mean("number").T, label="log odds gained"
                ),
            ],
        )

    def _fits(self, values: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
        basis = helix.helix(values, self.periods)
        rank = int(np.linalg.matrix_rank(basis))
        bases = {
            HELIX: basis,
            "circles": helix.circles(values, self.periods),
            "polynomial": helix.polynomial(values, rank),
            "shuffled numbers": np.random.default_rng(self.seed).permutation(basis),
        }
        fits = {name: helix.fitted(terms, x, self.seed) for name, terms in bases.items()}
        return fits | {PCA: helix.principal(x, rank, self.seed)}

    def _fourier(self, values: np.ndarray, xs: Mapping[int, np.ndarray]) -> xr.DataArray:
        targets, count = helix.circles(values, FOURIER_PERIODS), len(FOURIER_PERIODS)
        read = (helix.decoded(x, targets, self.seed) for x in xs.values())
        scores = [
            [helix.r2(z[:, n::count], targets[:, n::count]) for n in range(count)] for z in read
        ]
        return xr.DataArray(scores, {"layer": list(xs), "period": list(FOURIER_PERIODS)})

    def _patch(
        self, lens: lb.Lens, values: np.ndarray, fits: Mapping[int, Mapping[str, np.ndarray]]
    ) -> xr.DataArray:
        """Into a sum with another first operand. Both sums' answers are scored whole."""
        random = np.random.default_rng(self.seed)
        others, addends = (
            np.roll(values, random.integers(11, len(values) - 10)),
            random.integers(10, 100, len(values)),
        )
        prompts = [f"{EXAMPLES}{a} + {b} =" for a, b in zip(others, addends, strict=True)]
        variants = [
            lb.Recipe(
                lb.Site("resid_post", layer),
                at_operand(),
                lb.Patch(x.reshape(-1, lens.shape.d_model)),
            )
            for layer, made in fits.items()
            for x in made.values()
        ]
        answers, foils = ([f" {total}" for total in first + addends] for first in (values, others))
        scores = lens.scan(prompts, [*variants, []], answers, foils).values
        gains = (scores[:, :-1] - scores[:, -1:]).reshape(len(values), len(fits), -1)
        axes = {
            "number": values,
            "layer": list(fits),
            "fit": [*next(iter(fits.values())), UNEDITED],
        }
        return xr.DataArray(np.pad(gains, ((0, 0), (0, 0), (0, 1))), axes)

    def _draw(self, values: np.ndarray, xs: Mapping[int, np.ndarray], layer: int) -> lb.Figure:
        targets, frames = helix.helix(values, [10]), []
        for n, activations in xs.items():
            z, x, y = helix.decoded(activations, targets, self.seed).round(3).T.tolist()
            marker = {
                "color": (values % 10).tolist(),
                "colorscale": "Phase",
                "cmin": 0,
                "cmax": 10,
                "size": 4,
            }
            points = go.Scatter3d(
                x=x, y=y, z=z, text=values.astype(str).tolist(), marker=marker, line_color="#c5ccd6"
            )
            frames.append(go.Frame(data=[points], name=str(n)))
        return lb.Figure.frames(
            "The helix of period 10",
            go.Figure(frames[layer].data, {"height": 560}, frames),
            "Each number's size, cosine and sine, as read by a probe that never saw it. The colour "
            "is its last digit.",
            label="Layer",
            start=layer,
        )


def at_operand() -> lb.Positions:
    return lb.Span(len(EXAMPLES), len(EXAMPLES) + 2)


def operands(lens: lb.Lens) -> np.ndarray:
    """Those from 10 to 99 that have the usual number of tokens."""
    values = np.arange(10, 100)
    counts = [len(found) for found in lens.locate([f"{EXAMPLES}{a}" for a in values], at_operand())]
    return values[counts == np.bincount(counts).argmax()]
