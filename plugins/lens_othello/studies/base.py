"""What the studies share: their model, their games and their probes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import lens_binding as lb
from lens_othello.games import Games
from lens_othello.models import PUBLISHED, SMALL, check_plays_othello, load_model
from lens_othello.probing import SQUARES, Fitter, LayerProbes, role_rank_within
from lens_othello.records import as_games
from lens_othello.states import States

# Streams of games, apart from those that trained the model.
TRAIN, VALIDATION, TEST, REPEAT = 3, 4, 5, 6
PAPER_SHARE = 0.6
TINY = {"n_train": 20, "n_validation": 4, "n_test": 8, "steps": 5}


def published(value: float, note: str) -> lb.Published:
    return lb.Published(value, "the 25M-parameter Othello-GPT", note)


@dataclass(frozen=True, kw_only=True)
class BoardStudy(lb.Study):
    data: lb.Data = None
    """Your own games to test on: PGN, WTHOR or one transcript a line. The probes are still fitted,
    and every choice made, on random games."""
    transpose: bool = False
    """Swap the rows and columns of your games, for a model that learnt letters as rows."""
    n_train: int = 1500
    """How many games the probes are fitted to."""
    n_validation: int = 150
    """How many choose the layer."""
    n_test: int = 500
    """If your file has more, so many are drawn from it."""
    role_rank: int | None = None
    """Of the bilinear probe. By default, the highest within 60% of a linear probe's parameters."""
    steps: int = 300
    """Of a linear probe's fit. A factored probe takes three times as many."""

    default_model: ClassVar[str] = SMALL
    check_model: ClassVar[str | None] = SMALL

    @staticmethod
    def find_model(name: str) -> Any:
        ours = name in (SMALL, *PUBLISHED) or Path(name).expanduser().is_file()
        return load_model(name) if ours else name

    def check(self) -> None:
        self.require(n_train=2, n_validation=1, n_test=1, steps=1)
        if self.role_rank not in (None, *range(2, SQUARES + 1)):
            raise lb.LensError(f"role_rank is {self.role_rank!r}. Give 2 to {SQUARES}.")
        self.describe()

    def fitter(self, lens: lb.Lens) -> Fitter:
        return Fitter(self.steps, self.seed, lens.device)

    def rank_for(self, lens: lb.Lens) -> int:
        return self.role_rank or role_rank_within(PAPER_SHARE, lens.shape.d_model)

    @cached_property
    def test_games(self) -> Games:
        if self.data is None:
            return Games.random(self.n_test, [self.seed, TEST])
        games = as_games(self.data)
        drawn = games[
            np.sort(np.random.default_rng(self.seed).permutation(len(games))[: self.n_test])
        ]
        return drawn.transposed() if self.transpose else drawn

    def validation_games(self) -> Games:
        return Games.random(self.n_validation, [self.seed, VALIDATION])

    def training_states(self, lens: lb.Lens, layers: Iterable[int]) -> States:
        check_plays_othello(lens)
        return States.read(lens, Games.random(self.n_train, [self.seed, TRAIN]), layers)

    def probe_layers(self, lens: lb.Lens, layers: Iterable[int]) -> tuple[States, LayerProbes]:
        """A linear probe for each layer, and the training states at the best one."""
        train = self.training_states(lens, layers)
        validation = States.read(lens, self.validation_games(), train.activations)
        probes = LayerProbes.fit(self.fitter(lens), train, validation)
        return States(train.games, {probes.layer: train.activations[probes.layer]}), probes

    def describe(self) -> str:
        count = len(self.test_games)
        limited = " (n_test allows no more)" * (count == self.n_test)
        source = "random games" if self.data is None else f"of your games{limited}"
        return f"Fitted to {self.n_train:,} random games, and tested on {count:,} {source}."


@dataclass(frozen=True, kw_only=True)
class OneLayerStudy(BoardStudy):
    layer: int | None = None
    """By default, the one whose linear probe does best on the validation games."""

    def probe_layer(self, lens: lb.Lens) -> tuple[States, int, lb.LinearProbe]:
        layers = range(lens.shape.n_layers) if self.layer is None else [self.layer]
        train, probes = self.probe_layers(lens, layers)
        return train, probes.layer, probes.best

    def check(self) -> None:
        self.require(layer=0)
        super().check()


def digest(games: Games) -> dict[str, str]:
    """For a result's provenance."""
    return lb.data_digest(games.transcripts())
