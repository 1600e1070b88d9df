"""Many games at once, with the board and the legal moves after every move."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Integer, UInt64

import lens_binding as lb
from lens_othello import bitboards
from lens_othello.bitboards import BLACK_START, ONE, WHITE_START

MOVES = 60
ENDED = -1
EMPTY, OTHER, NEXT = range(3)
PLAYABLE = np.setdiff1d(np.arange(64), [27, 28, 35, 36])
"""The square of each token from 1 on. Token 0 is padding, as in the published Othello-GPT."""


def square_name(square: int) -> str:
    return f"{'abcdefgh'[square % 8]}{square // 8 + 1}"


@dataclass(frozen=True, eq=False)
class Games:
    """A pass is not a move: after one, the same colour moves again."""

    squares: Integer[np.ndarray, "game 60"]
    """−1 once the game, or its record, has ended."""
    own: UInt64[np.ndarray, "game 60"]
    """After each move, the discs of the player who moves next. At the end, who would have."""
    other: UInt64[np.ndarray, "game 60"]
    legal: UInt64[np.ndarray, "game 60"]
    black_is_next: Bool[np.ndarray, "game 60"]

    @classmethod
    def random(cls, n: int, seed: int | Sequence[int] = 0) -> "Games":
        """Each move is drawn uniformly from the legal ones."""
        draws = np.random.default_rng(seed).random((n, MOVES))

        def draw(turn: int, legal: np.ndarray) -> np.ndarray:
            nth = (draws[:, turn] * np.bitwise_count(legal)).astype(np.int8)
            return np.where(legal, bitboards.nth_square(legal, nth), ENDED)

        return _play(n, draw)

    @classmethod
    def replay(cls, records: Sequence[Sequence[int]], names: Sequence[str] = ()) -> "Games":
        """From lists of squares, which may stop early. `names` are for error messages."""
        names = names or [f"game {number}" for number in range(1, len(records) + 1)]
        squares = np.full((len(records), MOVES), ENDED)
        for name, row, record in zip(names, squares, records, strict=True):
            if not 0 < len(record) <= MOVES or not 0 <= min(record) <= max(record) < 64:
                raise lb.LensError(
                    f"{name} has {len(record)} moves. Give 1 to 60 squares, each 0 to 63."
                )
            row[: len(record)] = record

        def follow(turn: int, legal: np.ndarray) -> np.ndarray:
            moves = squares[:, turn]
            if len(illegal := np.flatnonzero(_bits(moves) & ~legal)):
                game = illegal[0]
                choices = np.flatnonzero(bitboards.unpack(legal[illegal])[0]).tolist()
                raise lb.LensError(
                    f"In {names[game]}, move {turn + 1} ({square_name(int(moves[game]))}) is "
                    f"illegal. Choose from: {', '.join(map(square_name, choices)) or 'none'}."
                )
            return moves

        return _play(len(records), follow)

    def __len__(self) -> int:
        return len(self.squares)

    def __getitem__(self, which: Any) -> "Games":
        return Games(*(np.atleast_2d(array[which]) for array in vars(self).values()))

    @property
    def played(self) -> Bool[np.ndarray, "game 60"]:
        return self.squares != ENDED

    def transposed(self) -> "Games":
        """Mirrored in the diagonal from a1, which leaves the start and the rules as they are."""
        rows, columns = np.divmod(self.squares, 8)
        mirrored = zip(8 * columns + rows, self.played, strict=True)
        return Games.replay([squares[played].tolist() for squares, played in mirrored])

    def transcripts(self) -> list[str]:
        """As players write them. Copies of one game have the same one, and count as one unit."""
        names = np.array([*map(square_name, range(64)), ""])
        return ["".join(moves) for moves in names[self.squares].tolist()]

    def tokens(self) -> Integer[np.ndarray, "game 60"]:
        return (1 + np.searchsorted(PLAYABLE, self.squares)) * self.played

    def boards(self) -> Integer[np.ndarray, "game 60 64"]:
        """After each move: EMPTY, NEXT for the player who moves next, or OTHER."""
        own, other = (bitboards.unpack(discs).view(np.int8) for discs in (self.own, self.other))
        return NEXT * own + OTHER * other

    def legal_tokens(self) -> Bool[np.ndarray, "game 60 61"]:
        """After each move, which tokens may follow."""
        legal = self.legal  # closing the centre's two gaps is far cheaper before unpacking
        packed = (legal % 2**27) | (((legal >> 29) % 2**6) << 27) | ((legal >> 37) << 33)
        return bitboards.unpack(packed << 1)[..., : MOVES + 1]


def _bits(squares: np.ndarray) -> np.ndarray:
    return (ONE << squares.clip(0).astype(np.uint64)) * (squares != ENDED)


def _play(n: int, choose: Callable[[int, np.ndarray], np.ndarray]) -> Games:
    own, other, black = np.full(n, BLACK_START), np.full(n, WHITE_START), np.ones(n, bool)
    legal, history = bitboards.legal_moves(own, other), []
    for turn in range(MOVES):
        squares = choose(turn, legal)
        move, moved = _bits(squares), squares != ENDED
        flipped = bitboards.flips(own, other, move)
        own, other = own | move | flipped, other ^ flipped
        replies = bitboards.legal_moves(other, own)
        legal = np.where(moved, replies, legal)
        stuck = np.flatnonzero(moved & (replies == 0))
        legal[stuck] = bitboards.legal_moves(own[stuck], other[stuck])
        changes = moved & ((replies != 0) | (legal == 0))  # unless the opponent has to pass
        own, other = np.where(changes, [other, own], [own, other])
        black = black ^ changes
        history.append((squares.astype(np.int8), own, other, legal, black))
    return Games(*(np.stack(column, axis=1) for column in zip(*history, strict=True)))
