"""Where the model's own arithmetic gives out."""

import random
import re
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd

import lens_binding as lb
from lens_arithmetic.studies.chunks import subtraction

EXAMPLES = "Question: 815 - 302\nAnswer: 513\nQuestion: 74 - 39\nAnswer: 35\n"
DEEP, SHALLOW = "deep carry", "no carry"
DEEP_CARRY = 10**6  # it crosses two boundaries between three-digit chunks


@dataclass(frozen=True, kw_only=True)
class Limits(lb.Study):
    """Measure the model's own subtraction by length, and its counting across deep carries."""

    digits: tuple[int, ...] = (1, 2, 3, 4, 6, 10)
    n: int = 30
    """How many problems of each kind."""

    presets: ClassVar[lb.Presets] = {"tiny": {"digits": (1, 2), "n": 2}}

    def check(self) -> None:
        self.require(n=1)
        if not self.digits or not 1 <= min(self.digits) <= max(self.digits) <= 100:
            raise lb.LensError(f"digits is {self.digits}. Give lengths from 1 to 100.")

    def run(self, lens: lb.Lens) -> lb.Result:
        rng = random.Random(self.seed)
        differences = pd.concat(self._subtract(lens, rng, digits) for digits in self.digits)
        by_length = differences.groupby("digits")[["exact", "right prefix", "edit distance"]].mean()
        counted = {kind: self._count(lens, rng, kind) for kind in (SHALLOW, DEEP)}
        evidence = lb.Evidence(
            statement="Counting fails more often across a deep carry.",
            rung="decodable",
            measure="errors",
            values=~counted[DEEP].exact,
            controls={SHALLOW: ~counted[SHALLOW].exact},
            units=range(self.n),
            min_margin=0.1,
            published=lb.Published(0.8125, "Llama-3.1-8B", "Videla; its best setting"),
        )
        return lb.Result(
            title="The limits of the model's own arithmetic",
            summary="Greedy answers. In counting it sees four numbers in a row, and is stuck if it "
            "repeats the last.",
            claims=lb.judge([evidence], self.seed),
            metrics={
                "deep_carry_accuracy": counted[DEEP].exact.mean(),
                "stuck_copy_rate": counted[DEEP].stuck.mean(),
            },
            tables={
                "Subtraction": by_length,
                "Counting": pd.DataFrame({kind: rows.mean() for kind, rows in counted.items()}).T,
                "Answers": differences.reset_index(drop=True),
            },
            figures=[
                lb.Figure.lines(
                    "Subtraction by length",
                    by_length[["exact", "right prefix"]].to_xarray().to_dataarray("score"),
                    label="share",
                )
            ],
        )

    def _subtract(self, lens: lb.Lens, rng: random.Random, digits: int) -> pd.DataFrame:
        problems = [subtraction(rng, digits) for _ in range(self.n)]
        prompts = [f"{EXAMPLES}Question: {a} - {b}\nAnswer:" for a, b in problems]
        rows = []
        for (a, b), written in zip(problems, _numbers(lens, prompts, digits), strict=True):
            answer = str(a - b)
            shared = sum(answer.startswith(written[: n + 1]) for n in range(len(written)))
            scores = {
                "right prefix": shared / digits,
                "edit distance": edit_distance(answer, written),
            }
            rows.append(
                {"digits": digits, "answer": answer, "written": written, "exact": answer == written}
                | scores
            )
        return pd.DataFrame(rows)

    def _count(self, lens: lb.Lens, rng: random.Random, kind: str) -> pd.DataFrame:
        nexts = [rng.randrange(101, 1000) * DEEP_CARRY for _ in range(self.n)]
        if kind == SHALLOW:
            nexts = [n + 10 * rng.randrange(DEEP_CARRY // 10) + rng.randint(4, 9) for n in nexts]
        prompts = [", ".join(map(str, range(n - 4, n))) + "," for n in nexts]
        written, wanted = pd.Series(_numbers(lens, prompts, 9)), pd.Series(nexts)
        return pd.DataFrame(
            {"exact": written == wanted.astype(str), "stuck": written == (wanted - 1).astype(str)}
        )


def edit_distance(one: str, other: str) -> int:
    """Levenshtein's."""
    row = list(range(len(other) + 1))
    for i, letter in enumerate(one, 1):
        above, row = row, [i]
        for j, rival in enumerate(other):
            row.append(min(above[j] + (letter != rival), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def _numbers(lens: lb.Lens, prompts: list[str], digits: int) -> list[str]:
    """The digits with which each answer begins."""
    written = lens.generate(prompts, max_new_tokens=digits + 2)
    return [re.split("[^0-9]", text.strip())[0] for text in written]
