import re

import numpy as np
import pytest
from scipy import stats

import lens_binding as lb
import plain_othello
from lens_othello import Games, bitboards, read_games, square_name

WIPE_OUT = "d3 c3 b3 d2 e1 d6 d7 e3 f4"
PGN = (
    '[Event "Sète"]\n[Result "64-0"]\n1. D3 C3 2. B3 D2 {a slip} 3. E1 D6\n4. D7 E3 5. F4 64-0\n\n'
)
ANNOTATED = PGN.replace("{a slip}", "?! $4 {a slip,\n[%eval -3]} ; or c4\n%private\n")


def black_scores(games):
    """Black's discs at the end, with the empty squares given to the winner."""
    own, other = (np.bitwise_count(discs[:, -1]).astype(int) for discs in (games.own, games.other))
    black, white = np.where(games.black_is_next[:, -1], [own, other], [other, own])
    return (black + (64 - black - white) * (1 + np.sign(black - white)) // 2).tolist()


def names(games):
    return [" ".join(square_name(s) for s in row if s >= 0) for row in games.squares.tolist()]


def test_perft():
    own, other = np.array([bitboards.BLACK_START]), np.array([bitboards.WHITE_START])
    for expected in (4, 12, 56, 244, 1396, 8200, 55092, 390216):
        parents, squares = bitboards.unpack(bitboards.legal_moves(own, other)).nonzero()
        own, other, move = own[parents], other[parents], np.uint64(1) << squares.astype(np.uint64)
        flipped = bitboards.flips(own, other, move)
        own, other = other ^ flipped, own | move | flipped
        assert len(own) == expected


def test_boards_labels_and_legal_moves_equal_a_plain_engines():
    plain = plain_othello.random_games(60)
    games = Games.replay([[square for square, *_ in game] for game in plain])
    boards, legal, tokens = games.boards(), games.legal_tokens(), games.tokens()
    playable, passes = [s for s in range(64) if s not in (27, 28, 35, 36)], 0
    for number, game in enumerate(plain):
        for turn, (square, board, colour, moves) in enumerate(game):
            assert boards[number, turn].tolist() == [
                {0: 0, -colour: 1, colour: 2}[d] for d in board
            ]
            assert [playable[t - 1] for t in legal[number, turn].nonzero()[0]] == moves
            assert playable[tokens[number, turn] - 1] == square
            passes += board[square] == colour
    assert passes > 10


def test_random_games_are_legal_uniform_and_seeded():
    games = Games.random(2000, seed=1)
    again = Games.replay([row[row >= 0].tolist() for row in games.squares])
    assert (again.own == games.own).all()
    assert not games.legal[:, -1].any()
    assert (
        stats.chisquare(np.unique(games.squares[:, :2], axis=0, return_counts=True)[1]).pvalue
        > 0.01
    )
    assert names(Games.random(3, 1)) == names(games[:3]) != names(Games.random(3, 2))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pgn", (PGN * 2).encode("latin-1")),
        ("a.txt", ("\ufeff" + (PGN * 2).replace("\n", "\r\n")).encode()),
        ("a.txt", f"# two games\n{WIPE_OUT.replace(' ', '')}\n\n{WIPE_OUT.upper()}\n".encode()),
        ("a.csv", f'{WIPE_OUT.replace(" ", ",")},,\r\n,,\r\n"{WIPE_OUT}"'.encode()),
        ("a.pgn", ('[Event "forfeit"]\n*\n\n[Event "empty"]\n\n' + ANNOTATED * 2).encode()),
        ("a.txt", f"{WIPE_OUT.replace(' ', '-')}\n{WIPE_OUT.replace(' e1', 'PAe1')}".encode()),
        (
            "A.WTB",
            bytes([0] * 4 + [2] + [0] * 11)
            + 2 * bytes([0] * 8 + [34, 33, 32, 24, 15, 64, 74, 35, 46] + [0] * 51),
        ),
    ],
    ids=["pgn", "windows pgn", "lines", "spreadsheet", "annotated pgn", "dashes", "wthor"],
)
def test_each_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    games = read_games(tmp_path / name)
    assert names(games) == [WIPE_OUT] * 2
    assert black_scores(games) == [64, 64]
    assert not games.tokens()[:, 9:].any()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "f5d6\nf5d6a1", r"line 2 of a.txt, move 3 \(a1\) is illegal.*c3, c4"),
        ("a.txt", "f5 f5", r"move 2 \(f5\) is illegal"),
        ("a.txt", "f5 c4", r"move 2 \(c4\) is illegal"),
        ("a.txt", WIPE_OUT + " a1", "move 10 .* Choose from: none"),
        ("a.pgn", PGN + PGN.replace("E1", "Z1"), "game 2 of a.pgn, move 5 is 'z1'"),
        ("a.pgn", '[Event "a"]\n\n' + PGN.replace("E1", "A1"), "game 2 of a.pgn"),
        ("a.txt", "f5" * 61, "has 61 moves"),
        ("a.txt", "\n", "has no games"),
        ("a.wtb", "cut short", "Download it again"),
    ],
)
def test_bad_records_name_the_game_and_move(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(lb.LensError, match=message):
        read_games(tmp_path / name)


def test_transposing_mirrors_the_boards():
    games = Games.random(5)
    mirrored = games.transposed().boards().reshape(5, 60, 8, 8).swapaxes(2, 3)
    assert (mirrored.reshape(5, 60, 64) == games.boards()).all()


def test_tournament_games_replay_to_their_recorded_scores(outside_data):
    pgn, wthor = (
        outside_data / f"othello/tournament-{n}" for n in ("2021.pgn", "2025-first200.wtb")
    )
    recorded = re.findall(r'\[Result "(\d+)-', pgn.read_text(encoding="utf-8"))
    assert len(recorded) == 320
    assert black_scores(read_games(pgn)) == list(map(int, recorded))
    assert black_scores(read_games(wthor)) == list(wthor.read_bytes()[22::68])
