"""Every position of some games that a model sees: the board, and the model's activations."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import lens_binding as lb
from lens_othello.games import EMPTY, NEXT, OTHER, Games
from lens_othello.network import CONTEXT


def prompts(games: Games, lengths: Iterable[int] | None = None) -> list[list[int]]:
    """Each game's tokens: its first so many, or all that fit the model's context."""
    lengths = games.played[:, :CONTEXT].sum(1).tolist() if lengths is None else lengths
    return [row[:length] for row, length in zip(games.tokens().tolist(), lengths, strict=True)]


@dataclass(frozen=True)
class States:
    games: Games
    activations: dict[int, Tensor]
    """(state, d_model) by layer, game after game."""

    @classmethod
    def read(cls, lens: lb.Lens, games: Games, layers: Iterable[int]) -> "States":
        """One forward pass serves every layer."""
        layers = list(layers)
        captured = lens.capture(prompts(games), [lb.residual(layer) for layer in layers])
        return cls(games, dict(zip(layers, captured, strict=True)))

    @cached_property
    def where(self) -> tuple[np.ndarray, ...]:
        """Each state's game, and its move from 0."""
        return np.nonzero(self.games.played[:, :CONTEXT])

    @cached_property
    def boards(self) -> Int[Tensor, "state 64"]:
        return torch.from_numpy(self.games.boards()[self.where])

    @cached_property
    def legal(self) -> Bool[Tensor, "state 61"]:
        return torch.from_numpy(self.games.legal_tokens()[self.where])

    @property
    def units(self) -> Int[np.ndarray, " state"]:
        return np.unique(self.games.transcripts(), return_inverse=True)[1][self.where[0]]

    def right(self, probe: lb.RoleProbe, layer: int) -> Bool[Tensor, "state 64"]:
        return probe.predict(self.activations[layer]).flatten(1) == self.boards

    def accuracy(self, probe: lb.RoleProbe, layer: int) -> Float[Tensor, " state"]:
        return self.right(probe, layer).float().mean(1)

    def chance_of_legal(self) -> Float[Tensor, " state"]:
        """For a player who knows only which squares are taken, and plays beside one."""
        taken = (self.boards != EMPTY).float().view(-1, 8, 8)
        beside = torch.nn.functional.max_pool2d(taken, 3, stride=1, padding=1) > taken
        return self.legal.sum(1) / beside.sum((1, 2))

    def move_list(self) -> Float[Tensor, "state 196"]:
        """What can be known without flipping a disc: whose each would be, and how late it is."""
        game, move = self.where
        black_moved = np.pad(self.games.black_is_next, ((0, 0), (1, 0)), constant_values=True)
        placed = np.zeros((*self.games.squares.shape, 64), np.int8)
        placed[:, 0, [28, 35]], placed[:, 0, [27, 36]] = 1, -1
        placed[game, move, self.games.squares[self.where]] = 2 * black_moved[self.where] - 1
        latest = torch.from_numpy(placed[self.where]).abs()
        black_next = torch.from_numpy(self.games.black_is_next[self.where])[:, None]
        colours = torch.from_numpy(placed.cumsum(1, dtype=np.int8)[self.where])
        sides = torch.where((colours > 0) == black_next, NEXT, OTHER) * (colours != 0)
        lateness = torch.from_numpy(move / CONTEXT)[:, None] ** torch.arange(1, 4)
        return torch.cat([sides == NEXT, sides == OTHER, latest, black_next, lateness], 1).float()
