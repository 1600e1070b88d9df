"""The exact calculator, and what it is asked."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

LARGEST = 9999
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "mul": operator.mul,
    "mod": operator.mod,
    "gcd": math.gcd,
    "lcm": math.lcm,
}


class Call(NamedTuple):
    op: str
    a: int
    b: int

    @property
    def is_possible(self) -> bool:
        in_range = 0 <= min(self.a, self.b) <= max(self.a, self.b) <= LARGEST
        return in_range and not (self.op == "mod" and self.b == 0)

    def answer(self) -> int:
        return OPERATIONS[self.op](self.a, self.b)

    def canonical(self) -> "Call":
        """Only a remainder cares about its operands' order."""
        return self if self.op == "mod" else Call(self.op, *sorted((self.a, self.b)))

    def __str__(self) -> str:
        return f"{self.op}({self.a}, {self.b})"
