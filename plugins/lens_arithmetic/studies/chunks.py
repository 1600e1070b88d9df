"""The answer's chunks."""

import random
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd

import lens_binding as lb
from lens_arithmetic import helix
from lens_arithmetic.forcing import Forced, last_layer, top_tokens

EXAMPLE = "Question: 812,544 - 301,229\nAnswer: 511,315\n"
PERIODS = tuple(1000 / k for k in (1, 2, 5, 10, 20))
FEWEST_RIGHT = 100


def subtraction(rng: random.Random, digits: int) -> tuple[int, int]:
    """Both numbers and their difference have so many digits."""
    least = 10 ** (digits - 1)
    a = rng.randrange(2 * least, 10 * least)
    return a, rng.randint(least, a - least)


@dataclass(frozen=True, kw_only=True)
class Chunks(lb.Study):
    """Read each three-digit chunk of a difference before it is written, and compare readouts."""

    chunks: tuple[int, ...] = (2, 3, 4)
    """The lengths of the numbers, in chunks."""
    n: int = 200
    """How many subtractions of each length."""

    presets: ClassVar[lb.Presets] = {"tiny": {"chunks": (2,), "n": 12}}

    def check(self) -> None:
        self.require(n=12)
        if not self.chunks or not 2 <= min(self.chunks) <= max(self.chunks) <= 20:
            raise lb.LensError(f"chunks is {self.chunks}. Give lengths from 2 to 20.")

    def run(self, lens: lb.Lens) -> lb.Result:
        read = {length: self._read(lens, length) for length in self.chunks}
        fewest = min(int(right.sum()) for *_, right in read.values())
        forced = fewest < FEWEST_RIGHT
        rows, evidence = [], []
        for length, (x, values, right) in read.items():
            # Readouts from fewer examples are noisier, and so further apart: all get as many.
            kept = np.arange(self.n) if forced else np.flatnonzero(right)[:fewest]
            found, claim = self._probe(x[kept], values[kept])
            rows += [{"chunks": length, "model right": right.mean(), **row} for row in found]
            evidence.append(claim)
        table = pd.DataFrame(rows)
        note = (
            f"Teacher-forced: at some length the model gets only {fewest} right, so the right "
            "answers are written in for it."
            if forced
            else f"On {fewest} subtractions of each length that the model gets right."
        )
        return lb.Result(
            title="The answer's chunks",
            summary=note,
            claims=lb.judge(evidence, self.seed),
            metrics={"chunk_r2": table["R²"].mean(), "teacher_forced": forced},
            tables={"Readouts, and their smallest angles to the next chunk's": table},
        )

    def _read(self, lens: lb.Lens, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The activations before each chunk, the chunks, and whether the model gets the answer."""
        rng = random.Random(f"{self.seed} {length}")
        problems = [subtraction(rng, 3 * length) for _ in range(self.n)]
        questions = [f"{EXAMPLE}Question: {a:,} - {b:,}\nAnswer:" for a, b in problems]
        answers = [f" {a - b:,}" for a, b in problems]
        forced = Forced.of(lens, questions, answers)
        starts = len(questions[0]) + 1 + 4 * np.arange(length)
        firsts = lens.locate(
            forced.prompts, lb.Joined([lb.Span(s, s + 1) for s in starts.tolist()])
        )
        before = lb.Each([lb.At([position - 1 for position in row]) for row in firsts])
        site = last_layer(lens)
        x, steps = lens.capture(
            forced.prompts, [lb.Recipe(site, before), lb.Recipe(site, forced.predicting)]
        )
        values = np.array([list(map(int, answer.split(","))) for answer in answers])
        right = forced.exact(top_tokens(lens, steps) == forced.tokens)
        return x.view(self.n, length, -1).double().numpy(), values, right

    def _probe(self, x: np.ndarray, values: np.ndarray) -> tuple[list[dict[str, Any]], lb.Evidence]:
        rows, parts, bases = [], [], []
        order = np.random.default_rng(self.seed).permutation(len(x))
        for chunk in range(values.shape[1]):
            targets = helix.circles(values[:, chunk], PERIODS)
            made = [helix.decoded(x[:, chunk], y, self.seed) for y in (targets, targets[order])]
            parts.append([helix.explained(z, targets) for z in made])
            bases.append([lb.ridge(x[:, chunk], y).weights for y in (targets, targets[order])])
            rows.append({"chunk": chunk + 1, "R²": helix.r2(made[0], targets)})
        for row, (own, following) in zip(rows, pairwise(bases), strict=False):
            angles = (lb.principal_angles(a, b)[0] for a, b in zip(own, following, strict=True))
            row |= dict(zip(("angle", "angle, permuted labels"), angles, strict=True))
        (real, spread), (permuted, _) = np.sum(parts, axis=0)
        return rows, lb.Evidence(
            statement=f"With {values.shape[1]} chunks, each can be read before it is written.",
            rung="decodable",
            measure="R² of its circles",
            values=real,
            controls={"permuted labels": permuted, "the mean": 0 * real},
            denominator=spread,
            units=range(len(x)),
            min_margin=0.05,
            published=lb.Published(0.93, "Llama-3.1-8B", "Videla; right answers of four chunks"),
        )
