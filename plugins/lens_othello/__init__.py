"""Othello-GPT: the rules, the models, and probes that read and write the board."""

from lens_othello.cases import Cases
from lens_othello.editing import BoardEditor
from lens_othello.games import Games, square_name
from lens_othello.models import load_model
from lens_othello.records import read_games
from lens_othello.states import States
from lens_othello.studies.edit import Edit
from lens_othello.studies.geometry import Geometry
from lens_othello.studies.othello import Othello
from lens_othello.studies.ranks import Ranks

__all__ = [
    "BoardEditor",
    "Cases",
    "Edit",
    "Games",
    "Geometry",
    "Othello",
    "Ranks",
    "States",
    "load_model",
    "read_games",
    "square_name",
]
