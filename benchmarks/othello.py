"""Random Othello games a second, against the tests' plain engine, in one run.

PYTHONPATH=tests python benchmarks/othello.py
"""

import plain_othello
from lens_othello import Games
from timing import timed


def with_labels(n):
    games = Games.random(n)
    return games.boards(), games.legal_tokens()


def main():
    plain = 500 / timed(lambda: plain_othello.random_games(500))[1]
    print("| Games | Plain, games/s | Ours, games/s | Ratio |\n" + "|---" * 4 + "|")
    for n in (1000, 10_000, 100_000):
        ours = n / timed(lambda n=n: with_labels(n))[1]
        print(f"| {n} | {plain:.0f} | {ours:.0f} | {ours / plain:.0f}× |")


if __name__ == "__main__":
    main()
