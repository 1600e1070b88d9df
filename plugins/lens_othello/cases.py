"""Imagined changes to real positions, and how far a model's moves are from the changed board's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.ndimage
import torch
from jaxtyping import Bool, Float, Integer
from torch import Tensor

import lens_binding as lb
from lens_othello import bitboards
from lens_othello.games import EMPTY, NEXT, OTHER, PLAYABLE, Games
from lens_othello.network import CONTEXT
from lens_othello.states import prompts

SHORTEST = 20
PREDICTED = 0.01  # the probability above which a model counts as offering a move
ROUNDS = 200
# Neighbours within each board of a stack, and none between boards.
TOUCHING = np.pad(np.ones((1, 3, 3), bool), ((1, 1), (0, 0), (0, 0)))


@dataclass(frozen=True)
class Cases:
    """In each, some discs are all flipped or all removed, which changes the legal moves."""

    games: Games
    lengths: Integer[np.ndarray, " case"]
    squares: Integer[np.ndarray, "case edit"]
    before: Integer[np.ndarray, "case 64"]
    after: Integer[np.ndarray, "case 64"]

    @classmethod
    def draw(cls, games: Games, n: int, n_squares: int, seed: Any = 0) -> "Cases":
        """The games take turns, so each gives one case at most if there are enough of them."""
        random, longest = np.random.default_rng(seed), games.played[:, :CONTEXT].sum(1)
        check_long_enough(games)
        game = np.resize(random.permutation(np.flatnonzero(longest >= SHORTEST)), n)
        lengths, squares = np.zeros(n, int), np.zeros((n, n_squares), int)
        before, after = np.zeros((2, n, 64), np.int8)
        boards, wanted = games.boards(), np.arange(n)
        for _ in range(ROUNDS):
            lengths[wanted] = random.integers(SHORTEST, longest[game[wanted]] + 1)
            before[wanted] = boards[game[wanted], lengths[wanted] - 1]
            squares[wanted], after[wanted] = _changed(before[wanted], n_squares, random)
            wanted = wanted[~_usable(before[wanted], after[wanted])]
            if not len(wanted):
                break
        kept = np.setdiff1d(np.arange(n), wanted)
        return cls(games[game[kept]], lengths[kept], squares[kept], before[kept], after[kept])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def prompts(self) -> list[list[int]]:
        return prompts(self.games, self.lengths.tolist())

    @property
    def sources(self) -> Integer[np.ndarray, "case edit"]:
        return np.take_along_axis(self.before, self.squares, 1).astype(int)

    @property
    def targets(self) -> Integer[np.ndarray, "case edit"]:
        return np.take_along_axis(self.after, self.squares, 1).astype(int)

    def errors(self, lens: lb.Lens, variants: Any) -> np.ndarray:
        """(case, variant): the moves offered but illegal on the changed board, and the reverse."""
        legal = torch.from_numpy(legal_squares(self.after)[:, PLAYABLE])

        def count(logits: Tensor, cases: Tensor) -> Tensor:
            return ((move_probabilities(logits) > PREDICTED) != legal.to(cases.device)[cases]).sum(
                1
            )

        return lens.scan(self.prompts, variants, metric=count).values


def check_long_enough(games: Games) -> None:
    if not games.played[:, SHORTEST - 1].any():
        raise lb.LensError(f"No game has {SHORTEST} moves, which an edit needs. Add longer games.")


def move_probabilities(logits: Float[Tensor, "*case 61"]) -> Float[Tensor, "*case 60"]:
    return logits[..., 1:].softmax(-1)


def legal_squares(boards: Integer[np.ndarray, "case 64"]) -> Bool[np.ndarray, "case 64"]:
    """For the player who is next or, if they must pass, the other."""
    own, other = bitboards.pack(boards == NEXT), bitboards.pack(boards == OTHER)
    moves = bitboards.legal_moves(own, other)
    return bitboards.unpack(np.where(moves, moves, bitboards.legal_moves(other, own)))


def _changed(boards: np.ndarray, n_squares: int, random: Any) -> tuple[np.ndarray, np.ndarray]:
    editable = (boards != EMPTY) & np.isin(np.arange(64), PLAYABLE)
    squares = np.argsort(~editable + random.random(boards.shape))[:, :n_squares]
    flipped = NEXT + OTHER - np.take_along_axis(boards, squares, 1)
    changed, flips = boards.copy(), random.random((len(boards), 1)) < 0.5
    np.put_along_axis(changed, squares, np.where(flips, flipped, EMPTY), 1)
    return squares, changed


def _usable(before: np.ndarray, after: np.ndarray) -> Bool[np.ndarray, " case"]:
    """The legal moves change, some remain, and the discs still touch, as in any real game."""
    old, new = legal_squares(before), legal_squares(after)
    groups = scipy.ndimage.label(after.reshape(-1, 8, 8), TOUCHING)[0].reshape(-1, 64)
    connected = ((groups == groups.max(1, keepdims=True)) | (after == EMPTY)).all(1)
    return (old != new).any(1) & old.any(1) & new.any(1) & connected
