"""Which heads write an operand's helix, and which read it?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import lens_binding as lb
from lens_arithmetic import helix
from lens_arithmetic.studies.helix import EXAMPLES, HelixStudy, at_operand, operands


@dataclass(frozen=True, kw_only=True)
class Trace(lb.TraceStudy, HelixStudy):
    """Trace the first operand's helix to the heads that write it and read it."""

    layer: int | None = None
    """By default the middle one."""

    presets: ClassVar[lb.Presets] = {"tiny": {"top": 2, "draws": 1}}

    def run(self, lens: lb.Lens) -> lb.Result:
        values, rng = operands(lens), np.random.default_rng(self.seed)
        fit, test = (values[rows] for rows in lb.split(values, [2, 1], self.seed))
        site = lb.residual((lens.shape.n_layers - 1) // 2 if self.layer is None else self.layer)
        x = lens.capture([f"{EXAMPLES}{a}" for a in fit], site, lb.Last())
        terms = helix.helix(fit, self.periods)
        varying = terms[:, terms.std(0) > 1e-6]  # the sine of period 2 is zero
        weights = lb.ridge(varying, x, penalty=1e-6).weights

        def sums(firsts: np.ndarray) -> lb.Aligned:
            own = rng.permutation(firsts)
            both, addends = (own, np.roll(own, 1)), rng.integers(10, 100, len(own))
            texts = (
                [f"{EXAMPLES}{a} + {b} =" for a, b in zip(side, addends, strict=True)]
                for side in both
            )
            totals = ([f" {total}" for total in side + addends] for side in both)
            return lb.Aligned(lb.Pairs(*texts, *totals), at_operand())

        return self.confirm(
            lens,
            lb.Subspace(weights.T, site, lens.name, x.mean(0)),
            sums(fit),
            sums(test),
            name="the operand's helix",
            note=f"Fitted to {len(fit)} numbers, and tested on sums that begin with {len(test)} "
            "others.",
        )
