"""Does a decoder that was fitted in one condition read another?"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

import numpy as np
import torch
import xarray as xr
from torch import Tensor

import lens_binding as lb
from lens_cells.attributes import Attributes
from lens_cells.decoding import (
    PLACE_FEATURES,
    SMALLEST_MARGIN,
    Decoders,
    explained,
    from_places,
    spread,
)
from lens_cells.stimuli.discourse import Discourse, digest
from lens_cells.stimuli.generator import ContextName, Design, Form, Variant
from lens_cells.studies.base import DiscourseStudy, generate_splits, published, three_ways
from lens_cells.translation import carriers, linear_map

Axis = Literal["context", "form", "variant"]
Splits = list[list[Discourse]]
DRAWS = 8


@dataclass(frozen=True, kw_only=True)
class Transfer(DiscourseStudy):
    """Carry the cell decoder across contexts, forms and variants, with and without translation."""

    over: tuple[Axis, ...] = ("context", "form", "variant")
    """One matrix for each. With data there is one, over its forms or its `condition` column."""
    variant: Variant = "shuffled"
    """The variant for the matrices over contexts and forms."""
    n: int = 60
    """How many discourses to generate for each condition."""
    rank: int = 15
    layer: int | None = None
    """By default, the one that decodes the first condition's validation split best."""

    presets: ClassVar[lb.Presets] = {"tiny": {"over": ("form",), "n": 6, "rank": 2}}

    def check(self) -> None:
        self.require(n=6, rank=1)
        super().check()
        if not self.over or set(self.over) - set(get_args(Axis)):
            raise lb.LensError(f"`over` is {self.over!r}. Give a list of {get_args(Axis)}.")
        if self.data is not None:
            self._own_conditions()

    def run(self, lens: lb.Lens) -> lb.Result:
        axes: dict[str, dict[str, Splits]] = (
            {"condition": self._own_conditions()}
            if self.data is not None
            else {axis: self._generated(axis) for axis in self.over}
        )
        every = [splits for conditions in axes.values() for splits in conditions.values()]
        layers = range(lens.shape.n_layers) if self.layer is None else [self.layer]
        read = {tuple(part): Attributes.read(lens, part, layers) for part in every[0]}
        train, validation, _ = read.values()
        layer = Decoders.fit(train, validation, self.rank).layer
        for part in itertools.chain(*every):  # matrices share conditions, which are read once
            if tuple(part) not in read:
                read[tuple(part)] = Attributes.read(lens, part, [layer])

        matrices = {
            axis: _Matrix(
                {
                    name: [read[tuple(part)] for part in splits]
                    for name, splits in conditions.items()
                },
                layer,
                self.rank,
                self.seed,
            )
            for axis, conditions in axes.items()
        }
        arrays = {axis: matrix.r2() for axis, matrix in matrices.items()}
        across = xr.concat([_off_diagonal(r2) for r2 in arrays.values()], "over").assign_coords(
            over=list(arrays)
        )
        shown = ("no translation", "translation")
        return lb.Result(
            title="Transfer of the binding cells",
            summary=f"Decoders of rank {self.rank} at layer {layer}. R² averages both indices.",
            claims=lb.judge([e for a, m in matrices.items() for e in m.evidence(a)], self.seed),
            metrics={
                f"{axis}_{name}_r2": across.sel(over=axis, approach=method)
                for axis in arrays
                for name, method in zip(("untranslated", "translated"), shown, strict=True)
            },
            arrays=arrays | {f"{axis}_angles": m.angles() for axis, m in matrices.items()},
            tables={
                "Mean R² across conditions, by method": across.T.to_pandas().rename_axis(
                    columns=None
                )
            },
            figures=[
                lb.Figure.heatmap(
                    f"Across {axis}s, with {method}",
                    r2.sel(approach=method),
                    "Held-out R². A row's decoder reads each column's test discourses.",
                    label="R²",
                    limit=1,
                )
                for axis, r2 in arrays.items()
                for method in shown
            ],
            provenance=digest(*itertools.chain(*every)),
        )

    def _generated(self, axis: Axis) -> dict[str, Splits]:
        designs: dict[str, Design]
        if axis == "variant":
            designs = {
                name: replace(self, variant=name)
                for name in get_args(Variant)
                if name != "separated"
            }
            designs |= {
                f"separated {n}": replace(self, variant="separated", gap=n) for n in (1, 2, 3)
            }
            designs |= {f"mask {m}": replace(self, variant="plain", mask=m) for m in self._masks()}
        else:
            names = get_args(ContextName if axis == "context" else Form)
            designs = {name: replace(self, **{axis: name}) for name in names}
        return {
            name: generate_splits(design, three_ways(self.n), self.seed)
            for name, design in designs.items()
        }

    def _masks(self) -> list[str]:
        """A chequerboard below a full first row, and a staircase."""
        rules = (lambda e, r: e == 0 or (e + r) % 2, lambda e, r: r <= e + 1)
        rows, columns = range(self.entities), range(self.relations)
        return [
            "/".join("".join(str(int(rule(e, r))) for r in columns) for e in rows) for rule in rules
        ]

    def _own_conditions(self) -> dict[str, Splits]:
        own = self.own_discourses(get_args(Form))
        parts = lb.split([discourse.unit for discourse in own], three_ways(self.n), self.seed)
        conditions = {
            name: [[own[i] for i in part if own[i].condition == name] for part in parts]
            for name in dict.fromkeys(discourse.condition for discourse in own)
        }
        if len(conditions) < 2 or not all(map(all, conditions.values())):
            raise lb.LensError(
                f"The data's conditions are {list(conditions)}. Give a `condition` column with two "
                "or more, and enough discourses in each to train, validate and test."
            )
        return conditions


class _Matrix:
    """Every condition's decoder on every condition's test split, by each method."""

    def __init__(
        self, conditions: Mapping[str, Sequence[Attributes]], layer: int, rank: int, seed: int
    ) -> None:
        self.names, self.site = list(conditions), lb.residual(layer)
        self.tests = [splits[2] for splits in conditions.values()]
        samples = [(train.activations[layer], train.cells) for train, _, _ in conditions.values()]
        self.fits = [lb.pls(*sample, rank, standardise=True) for sample in samples]
        maps = [linear_map(sample) for sample in samples]
        # Like the translation, these controls see the labels of the condition that is read.
        places = [from_places(*splits) for splits in conditions.values()]
        self.scores: dict[tuple[int, int], dict[str, Tensor]] = {}
        for home, away in itertools.product(range(len(samples)), repeat=2):
            probe, test = self.fits[home].probe(), self.tests[away]
            h, seeds = test.activations[layer], range(seed, seed + DRAWS)
            draws = [carriers(samples[home], samples[away], maps[away], n) for n in seeds]
            guesses = {
                name: torch.stack([probe(way[name](h)) for way in draws]) for name in draws[0]
            }
            guesses |= {name: guess[None] for name, guess in places[away].items()}
            self.scores[home, away] = {
                name: explained(guess, test.cells).mean((0, 2)) for name, guess in guesses.items()
            }

    def r2(self) -> xr.DataArray:
        values = [
            [float(v.mean()) for v in by_method.values()] for by_method in self.scores.values()
        ]
        axes = {
            "fitted on": self.names,
            "tested on": self.names,
            "approach": list(self.scores[0, 0]),
        }
        return xr.DataArray(np.reshape(values, (len(self.names), len(self.names), -1)), axes)

    def angles(self) -> xr.DataArray:
        """The mean principal angle between two conditions' planes of the first two components."""
        planes = [fit.subspace(self.site, rank=2) for fit in self.fits]
        degrees = [[lb.principal_angles(a, b).mean() for b in planes] for a in planes]
        return xr.DataArray(degrees, {"one": self.names, "other": self.names})

    def evidence(self, axis: str) -> list[lb.Evidence]:
        def visiting(method: str) -> Tensor:
            """For each test token, the mean over the other conditions' decoders."""
            count = range(len(self.names))
            return torch.cat(
                [
                    torch.stack(
                        [self.scores[home, away][method] for home in count if home != away]
                    ).mean(0)
                    for away in count
                ]
            )

        claims = {
            f"With translation, a decoder reads another {axis} better than position does.": [
                *PLACE_FEATURES,
                "translation alone",
            ],
            f"Translation improves its reading of another {axis}.": [
                "no translation",
                "random direction",
                "random vector",
            ],
        }
        return [
            lb.Evidence(
                statement=statement,
                rung="decodable",
                measure="held-out R²",
                values=visiting("translation"),
                controls={method: visiting(method) for method in controls},
                denominator=torch.cat([spread(test.cells).mean(1) for test in self.tests]),
                units=[unit for test in self.tests for unit in test.units],
                min_margin=SMALLEST_MARGIN,
                published=published(0.96, "the lowest reported") if axis == "context" else None,
            )
            for statement, controls in claims.items()
        ]


def _off_diagonal(r2: xr.DataArray) -> xr.DataArray:
    return r2.where(r2["fitted on"] != r2["tested on"]).mean(["fitted on", "tested on"])
