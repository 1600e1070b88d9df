"""The headline study."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from sklearn.metrics import f1_score
from torch import Tensor

import lens_binding as lb
from lens_othello import pictures
from lens_othello.probing import CLASS_NAMES, SQUARES, LayerProbes, cosines
from lens_othello.states import States
from lens_othello.studies.base import TINY, BoardStudy, digest, published

ONE_POINT = 0.01
NO_FLIPS, UNTRAINED = "the moves, with no flips", "untrained model"


@dataclass(frozen=True, kw_only=True)
class Othello(BoardStudy):
    """Read the board from an Othello-GPT, with linear and tensor-product probes."""

    presets: ClassVar[lb.Presets] = {
        "full": {"n_train": 6000, "n_test": 1000, "steps": 600},
        "tiny": TINY,
    }

    def run(self, lens: lb.Lens) -> lb.Result:
        layers = range(lb.EMBEDDING, lens.shape.n_layers)
        train, linear = self.probe_layers(lens, layers)
        test, layer, rank = (
            States.read(lens, self.test_games, layers),
            linear.layer,
            self.rank_for(lens),
        )
        ranks: dict[str, Any] = {
            "bilinear": rank,
            "bilinear, full rank": SQUARES,
            "trilinear": (8, 8),
        }
        tprs = {
            n: self.fitter(lens).tpr(train.activations[layer], train.boards, r)
            for n, r in ranks.items()
        }
        probes: dict[str, lb.RoleProbe] = {"linear": linear.best, **tprs}
        decoded = {
            name: p.predict(test.activations[layer]).flatten(1) for name, p in probes.items()
        }
        right = {name: boards == test.boards for name, boards in decoded.items()}
        accuracy = {name: squares.float().mean(1) for name, squares in right.items()}
        by_layer = _by_layer(linear, test)
        share = tprs["bilinear"].n_parameters / linear.best.n_parameters

        legal = _top_move_is_legal(lens.unembed(test.activations[layers[-1]]), test)
        controls, legal_controls = self._controls(lens, train, test, linear)
        goes_on = test.legal.any(1).numpy()
        evidence = [
            lb.Evidence(
                statement="The model's top move is legal.",
                rung="decodable",
                measure="legal top moves",
                values=legal[goes_on],
                controls={name: values[goes_on] for name, values in legal_controls.items()},
                units=test.units[goes_on],
                min_margin=0.05,
            ),
            lb.Evidence(
                statement="A linear probe reads the board, beyond what the moves give away.",
                rung="decodable",
                measure="squares right",
                values=accuracy["linear"],
                controls=controls,
                units=test.units,
                min_margin=2 * ONE_POINT,
                published=published(0.99, "a replication of Lee, Viégas and Wattenberg; layer 5"),
            ),
            lb.Evidence(
                statement=f"A tensor-product probe with {share:.0%} of its parameters comes "
                "within one point of it.",
                rung="decodable",
                measure="squares right",
                values=accuracy["bilinear"],
                # The full rank can be any linear probe, and is fitted for as long as this one.
                controls={
                    f"{name}, less one point": accuracy[name] - ONE_POINT
                    for name in ("linear", "bilinear, full rank")
                },
                units=test.units,
                min_margin=0,
                published=published(0.983, "the same replication; 57.5% of the parameters"),
            ),
        ]
        similar = {name: cosines(probe, linear.best) for name, probe in tprs.items()}
        first_game = test.where[0] == 0
        return lb.Result(
            title="Othello: reading the board",
            summary=f"{self.describe()} The validation games chose layer {layer}.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "legal_move_rate": legal[goes_on].float().mean(),
                "linear_accuracy": accuracy["linear"].mean(),
                "tpr_accuracy": accuracy["bilinear"].mean(),
                "trilinear_accuracy": accuracy["trilinear"].mean(),
                "parameter_share": share,
                "layer": layer,
                "role_rank": rank,
            },
            arrays={
                "accuracy": by_layer,
                "cosines": xr.DataArray(
                    torch.stack(list(similar.values())),
                    {"probe": list(similar), "square": pictures.NAMES, "class": list(CLASS_NAMES)},
                ),
            },
            tables={f"The probes at layer {layer}": _comparison(probes, decoded, test)},
            figures=[
                pictures.draw_game(
                    test.games[0],
                    {f"{n.title()} probe": decoded[n][first_game] for n in ("linear", "bilinear")},
                ),
                _layer_figure(by_layer, controls),
                pictures.draw_maps(
                    "Accuracy by square",
                    {n: right[n].float().mean(0) for n in ("linear", "bilinear", "trilinear")},
                    f"At layer {layer}, over all the test positions.",
                ),
                _move_figure(
                    accuracy | {"legal top moves": legal.where(test.legal.any(1), torch.nan)}, test
                ),
                pictures.draw_maps(
                    "Do the factored probes find the linear one's directions?",
                    {
                        f"{name}: {kind}": values[:, index]
                        for name, values in similar.items()
                        for index, kind in enumerate(CLASS_NAMES)
                    },
                    "Signed cosines, after taking from each square's three directions their mean. "
                    "Each probe is fitted to the boards, and none to another probe.",
                ),
                pictures.draw_attention(lens, test.games[0], layer),
            ],
            objects={
                **probes,
                "subspace": tprs["bilinear"].subspace(lb.residual(layer), lens.name),
                "linear_by_layer": dict(linear.probes),
            },
            provenance=digest(test.games),
        )

    def _controls(
        self, lens: lb.Lens, train: States, test: States, linear: LayerProbes
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each position's accuracy, and whether its top move is legal, under each control."""
        layer, last, fit = linear.layer, lens.shape.n_layers - 1, self.fitter(lens).linear
        with lens.untrained(self.seed):
            untrained = fit(self.training_states(lens, [layer]).activations[layer], train.boards)
            blank = States.read(lens, test.games, {layer, last})
            guesses = lens.unembed(blank.activations[last])
        order = np.random.default_rng(self.seed).permutation(len(train.boards))
        listed = fit(train.move_list(), train.boards).predict(test.move_list())
        reading = {
            NO_FLIPS: (listed == test.boards).float().mean(1),
            UNTRAINED: blank.accuracy(untrained, layer),
            "embedding layer": test.accuracy(linear.probes[lb.EMBEDDING], lb.EMBEDDING),
            "permuted labels": test.accuracy(
                fit(train.activations[layer], train.boards[order]), layer
            ),
        }
        playing = {
            UNTRAINED: _top_move_is_legal(guesses, test),
            "a random square beside a disc": test.chance_of_legal(),
        }
        return reading, playing


def _top_move_is_legal(logits: Float[Tensor, "state 61"], test: States) -> Float[Tensor, " state"]:
    return test.legal.gather(1, logits.argmax(1, keepdim=True))[:, 0].float()


def _by_layer(linear: LayerProbes, test: States) -> xr.DataArray:
    rows = [test.right(probe, layer).float().mean(0) for layer, probe in linear.probes.items()]
    return xr.DataArray(torch.stack(rows), {"layer": list(linear.probes), "square": pictures.NAMES})


def _comparison(
    probes: Mapping[str, lb.RoleProbe], decoded: Mapping[str, Tensor], test: States
) -> pd.DataFrame:
    linear, pairs = probes["linear"], torch.cartesian_prod(torch.arange(3), torch.arange(3)).T
    rows = {}
    for name, probe in probes.items():
        counts = (3 * test.boards + decoded[name]).flatten().bincount(minlength=9)
        rows[name] = {
            "parameters": probe.n_parameters,
            "accuracy, %": 100 * float(counts[::4].sum() / counts.sum()),
            "macro F1": f1_score(*pairs, average="macro", sample_weight=counts, zero_division=0),
            "whole boards right": float((decoded[name] == test.boards).all(1).float().mean()),
            "mean cosine with linear": float(cosines(probe, linear).mean()),
        }
    return pd.DataFrame.from_dict(rows, "index")


def _layer_figure(by_layer: xr.DataArray, controls: Mapping[str, Tensor]) -> lb.Figure:
    means = by_layer.mean("square")
    levels = {name: controls[name].mean().item() for name in (NO_FLIPS, UNTRAINED)}
    lines = {"linear probe": means, **{name: 0 * means + level for name, level in levels.items()}}
    return lb.Figure.lines(
        "Accuracy by layer",
        xr.Dataset(lines).to_dataarray("probe"),
        "On the test games. Layer −1 is the embedding. The untrained model is probed at the chosen "
        "layer.",
        label="squares right",
        dashed=list(levels),
    )


def _move_figure(values: Mapping[str, Tensor], test: States) -> lb.Figure:
    table = pd.DataFrame({name: column.numpy() for name, column in values.items()})
    means = table.groupby(test.where[1] + 1).mean()
    return lb.Figure.lines(
        "Accuracy by move",
        xr.DataArray(means.T, dims=("series", "move")),
        "Late positions have more discs, more flips behind them, and more passes.",
        label="share right",
    )
