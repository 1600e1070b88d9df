"""Previous-token, duplicate-token and induction heads."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

import lens_binding as lb

SMALLEST_MARGIN = 0.1  # of a head's attention


@dataclass(frozen=True, kw_only=True)
class Detect(lb.Study):
    """Find previous-token, duplicate-token and induction heads, and confirm them on new tokens."""

    n: int = 20
    """How many sequences find the heads. As many confirm them."""
    length: int = 20
    """How many random tokens are repeated."""
    top: int = 3
    """How many heads of each kind to confirm."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 2, "length": 5, "top": 1}}

    def check(self) -> None:
        self.require(n=1, length=3, top=1)

    def run(self, lens: lb.Lens) -> lb.Result:
        scores = lb.detect_heads(lens, 2 * self.n, self.length, self.seed)
        found, held_out = scores[:, : self.n].mean("example"), scores[:, self.n :]
        unrepeated = lb.detect_heads(lens, self.n, self.length, self.seed + 1, repeated=False)
        evidence, rows, figures = [], [], []
        for kind in scores.kind.values.tolist():
            top = list(found.loc[kind].to_series().nlargest(self.top).index)
            cells = (slice(None), *np.transpose(top))
            controls = {"the average head": held_out.loc[kind].mean(["layer", "head"]).values}
            if kind != "previous token":
                controls["with nothing repeated"] = unrepeated.loc[kind].values[cells].mean(1)
            evidence.append(
                lb.Evidence(
                    statement=f"On average, the top {kind} heads look where such a head would.",
                    rung="decodable",
                    measure="attention to that token",
                    values=held_out.loc[kind].values[cells].mean(1),
                    controls=controls,
                    units=range(self.n),
                    min_margin=SMALLEST_MARGIN,
                )
            )
            rows += [(kind, lb.head_name(h), float(held_out.loc[kind, :, *h].mean())) for h in top]
            title = f"{kind.capitalize()} heads"
            figures.append(
                lb.Figure.heatmap(title, found.loc[kind], label="attention", marked=top, limit=1)
            )
        table = pd.DataFrame(rows, columns=["kind", "head", "attention held out"])
        best = table.groupby("kind", sort=False)["attention held out"].first()
        return lb.Result(
            title="Heads, by where they look",
            summary="On random tokens that repeat. A pattern says where a head looks, and not that "
            "the model uses it: `circuits --task induction` tests that.",
            claims=lb.judge(evidence, self.seed),
            metrics={f"{kind.replace(' ', '_')}_score": score for kind, score in best.items()},
            arrays={"scores": scores},
            tables={"Top heads": table},
            figures=figures,
        )
