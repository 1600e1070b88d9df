"""The oracle: Othello on a list of 64 squares, one game and one square at a time."""

import random

DIRECTIONS = [(dr, dc) for dr in (-1, 0, 1) for dc in (-1, 0, 1) if dr or dc]
BLACK, WHITE = 1, -1


def flipped(board, square, colour):
    found = []
    for dr, dc in DIRECTIONS if not board[square] else ():
        line, row, column = [], square // 8 + dr, square % 8 + dc
        while 0 <= row < 8 and 0 <= column < 8 and board[8 * row + column] == -colour:
            line.append(8 * row + column)
            row, column = row + dr, column + dc
        if 0 <= row < 8 and 0 <= column < 8 and board[8 * row + column] == colour:
            found += line
    return found


def legal(board, colour):
    return [square for square in range(64) if flipped(board, square, colour)]


def play(choose):
    """After each move: its square, the board, who is next, and their moves."""
    board, colour = [0] * 64, BLACK
    board[27] = board[36] = WHITE
    board[28] = board[35] = BLACK
    moves = legal(board, colour)
    while moves:
        square = choose(moves)
        for changed in [square, *flipped(board, square, colour)]:
            board[changed] = colour
        colour, moves = -colour, legal(board, -colour)
        if not moves and (again := legal(board, -colour)):
            colour, moves = -colour, again
        yield square, list(board), colour, moves


def random_games(n, seed=0):
    rng = random.Random(seed)
    return [list(play(rng.choice)) for _ in range(n)]
