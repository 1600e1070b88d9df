"""The rules, on arrays of 64-bit boards. Bit 8 × row + column is a square, and bit 0 is a1."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Integer, UInt64

Boards = UInt64[np.ndarray, "*board"]

ONE = np.uint64(1)
BLACK_START, WHITE_START = np.uint64(1 << 28 | 1 << 35), np.uint64(1 << 27 | 1 << 36)
# Only a vertical line can flip a disc in the outer columns, and leaving them out stops wrap-around.
INNER_COLUMNS = np.uint64(0x7E7E7E7E7E7E7E7E)


def legal_moves(own: Boards, other: Boards) -> Boards:
    ends = np.zeros_like(own)
    for _, beyond in _runs(own, other):
        ends |= beyond
    return ends & ~(own | other)


def flips(own: Boards, other: Boards, move: Boards) -> Boards:
    flipped = np.zeros_like(own)
    for run, beyond in _runs(move, other):
        flipped |= run * ((beyond & own) != 0)
    return flipped


def nth_square(boards: Boards, n: Integer[np.ndarray, "*board"]) -> Integer[np.ndarray, "*board"]:
    """Each board's nth square, from 0, by bisection."""
    square = np.zeros_like(boards)
    for half in map(np.uint64, (32, 16, 8, 4, 2, 1)):
        below = np.bitwise_count(boards & ((ONE << (square + half)) - ONE))
        square += half * (below <= n)
    return square.astype(np.int8)


def unpack(boards: Boards) -> Bool[np.ndarray, "*board 64"]:
    octets = np.ascontiguousarray(boards, "<u8")[..., None].view(np.uint8)
    return np.unpackbits(octets, axis=-1, bitorder="little").view(bool)


def pack(squares: Bool[np.ndarray, "*board 64"]) -> Boards:
    return np.packbits(squares, axis=-1, bitorder="little").view("<u8")[..., 0]


def _runs(start: Boards, other: Boards) -> Iterator[tuple[Boards, Boards]]:
    """In each direction: the unbroken line of `other` beside `start`, and it moved on by one."""
    shifts: tuple[Callable[..., np.ndarray], ...] = (np.left_shift, np.right_shift)
    for step in map(np.uint64, (1, 7, 8, 9)):
        passable = other if step == 8 else other & INNER_COLUMNS
        for shift in shifts:
            run = shift(start, step) & passable
            for _ in range(5):
                run |= shift(run, step) & passable
            yield run, shift(run, step)
