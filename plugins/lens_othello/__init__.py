"""Othello: the rules, game records, and the training of a small Othello-GPT."""

from lens_othello.games import Games, square_name
from lens_othello.records import read_games

__all__ = ["Games", "read_games", "square_name"]
