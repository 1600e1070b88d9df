"""Games from PGN, WTHOR, or one transcript a line. A letter names a column, as players write it."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

import lens_binding as lb
from lens_othello.games import MOVES, Games

MAX_FILE_BYTES, MAX_GAMES = 200_000_000, 300_000
WTHOR_HEADER, WTHOR_RECORD = 16, 68

SQUARE = re.compile(r"[a-h][1-8]")
COMMENT = re.compile(r"\{[^}]*\}|^%.*$", re.MULTILINE)
TAGS = re.compile(r"(?:^[ \t]*\[\w+\s.*\n?)+", re.MULTILINE)
# Passes, move numbers, results, annotations and separators.
NO_MOVE = re.compile(r"pa(ss)?|\b\d+\.+|\b\d+(/2)?-\d+(/2)?\b|\$\d+|[\s,;*\"!?-]")

Record = tuple[str, list[int]]


def read_games(path: str | os.PathLike) -> Games:
    """A .wtb file is WTHOR, a file with [tags] is PGN, and any other has a game on each line."""
    path = Path(path).expanduser()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise lb.LensError(
                f"{path} is over the limit of {MAX_FILE_BYTES // 10**6} MB. Split it."
            )
        if path.suffix.lower() == ".wtb":
            found = _wthor(path.read_bytes(), path.name)
        else:  # only players' names, which are not read, can be in another encoding
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            text = COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
            found = (_pgn if TAGS.search(text) else _transcripts)(text, path.name)
    except OSError as error:
        raise lb.LensError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    # A blank line, or a game that was forfeited, has no moves.
    records = list(islice((record for record in found if record[1]), MAX_GAMES + 1))
    if len(records) > MAX_GAMES:
        raise lb.LensError(f"{path} is over the limit of {MAX_GAMES:,} games. Split it.")
    if not records:
        raise lb.LensError(f"{path} has no games. Add some, written as f5d6c3…")
    names, squares = zip(*records, strict=True)
    return Games.replay(squares, names)


def as_games(data: Games | str | os.PathLike | Sequence[str]) -> Games:
    """From a file's path, or a list of transcripts."""
    if isinstance(data, str | os.PathLike):
        return read_games(data)
    if not len(data) or not (isinstance(data, Games) or all(isinstance(t, str) for t in data)):
        raise lb.LensError("Give games as a file, as Games, or as a list of texts like 'f5d6c3'.")
    if isinstance(data, Games):
        return data
    return Games.replay([_record(f"game {n}", text)[1] for n, text in enumerate(data, 1)])


def _pgn(text: str, file: str) -> Iterator[Record]:
    before, *games = TAGS.split(text)
    for number, moves in enumerate([before, *games] if before.strip() else games, 1):
        yield _record(f"game {number} of {file}", re.sub(";.*", "", moves))


def _transcripts(text: str, file: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        yield _record(f"the game on line {number} of {file}", line.partition("#")[0])


def _record(name: str, written: str) -> Record:
    moves = NO_MOVE.sub("", written.lower())
    squares = [moves[start : start + 2] for start in range(0, len(moves), 2)]
    for number, square in enumerate(squares, 1):
        if not SQUARE.fullmatch(square):
            raise lb.LensError(
                f"In {name}, move {number} is {square!r}. Write squares as a1 to h8, in UTF-8."
            )
    return name, [
        8 * (int(row) - 1) + ord(column) - ord("a") for column, row in map(tuple, squares)
    ]


def _wthor(content: bytes, file: str) -> Iterator[Record]:
    count = int.from_bytes(content[4:8], "little")
    if len(content) != WTHOR_HEADER + count * WTHOR_RECORD:
        raise lb.LensError(
            f"{file} has {len(content)} bytes, which is not the {count} games that its header "
            "counts. Download it again."
        )
    codes = np.frombuffer(content, np.uint8, offset=WTHOR_HEADER).reshape(count, WTHOR_RECORD)
    for number, moves in enumerate(codes[:, -MOVES:], 1):
        name = f"game {number} of {file}"
        squares: list[int] = []
        for code in np.trim_zeros(moves, "b").tolist():
            row, column = divmod(code, 10)
            if not (1 <= row <= 8 and 1 <= column <= 8):
                raise lb.LensError(
                    f"In {name}, move {len(squares) + 1} has the code {code}, which is no square."
                )
            squares.append(8 * (row - 1) + column - 1)
        yield name, squares
