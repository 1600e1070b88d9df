"""Task arithmetic: add, scale and negate what fine-tuning changed."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import xarray as xr

import lens_binding as lb
from lens_concepts.editing import weight_difference, with_random_signs
from lens_concepts.scores import losses
from lens_concepts.studies.base import CorpusStudy
from lens_concepts.tables import example

SCALES = (-1.0, -0.5, 0.0, 0.5, 1.0)
TARGET, ORDINARY, RANDOM = "target texts", "ordinary text", "target texts, random signs"


@dataclass(frozen=True, kw_only=True)
class Merge(CorpusStudy):
    """Add and subtract the difference between a tuned model's weights and its base model's."""

    tuned: lb.Data = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A fine-tuned copy of the model: anything that `lb.attach` takes."""
    data: lb.Data = None
    """Texts like those that it was tuned on, one a line. By default, an assistant's replies."""

    default_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M"
    check_model: ClassVar[str | None] = default_model  # which `tuned` was made from
    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 2}}

    def texts(self) -> list[str]:
        return list(
            dict.fromkeys(lb.read_corpus(example("replies") if self.data is None else self.data))
        )

    def check(self) -> None:
        super().check()
        self.texts()

    def run(self, lens: lb.Lens) -> lb.Result:
        target = [prompt.ids for prompt in lens.tokenise(self.texts()) if len(prompt) > 1]
        edit, expected, tuned = self._difference(lens, target)
        ordinary = self.ordinary(lens)
        noise = with_random_signs(edit, self.seed)

        def measure(change: lb.WeightEdit, texts: Any) -> np.ndarray:
            with lens.weights.edited(change):
                return losses(lens, texts)

        runs = {TARGET: (edit, target), ORDINARY: (edit, ordinary), RANDOM: (noise, target)}
        found = {
            name: {s: measure(s * own, texts) for s in SCALES}
            for name, (own, texts) in runs.items()
        }
        gains = {name: {s: own[0.0] - own[s] for s in SCALES} for name, own in found.items()}

        def claim(statement: str, scale: float) -> lb.Evidence:
            ours, control = (np.sign(scale) * gains[name][scale] for name in (TARGET, RANDOM))
            return lb.Evidence(
                statement=statement,
                rung="writable",
                measure=f"log p {'gained' if scale > 0 else 'lost'} a token",
                values=ours,
                controls={
                    "random signs": control,
                    ORDINARY: np.full(len(target), np.sign(scale) * gains[ORDINARY][scale].mean()),
                    "no edit": 0 * ours,
                },
                units=range(len(target)),
                min_margin=0.05,
            )

        evidence = [
            claim("Adding half of the difference makes the target texts likelier.", 0.5),
            claim("Subtracting half makes them less likely.", -0.5),
        ]
        curves = xr.DataArray(
            [[own[s].mean() for s in SCALES] for own in gains.values()],
            {"texts": list(gains), "scale": list(SCALES)},
        )
        return lb.Result(
            title="Task arithmetic",
            summary=f"The difference is {tuned} less {lens.name}. It is as large as the "
            "model, so it is not saved with this run: `weight_difference` makes it.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "reproduction_error": abs(found[TARGET][1.0] - expected).max(),
                "gain_at_half": gains[TARGET][0.5].mean(),
            },
            arrays={"gains": curves},
            figures=[
                lb.Figure.lines(
                    "Along the difference", curves, label="log p gained a token", dashed=[RANDOM]
                )
            ],
            provenance=lb.data_digest(target),
        )

    def _difference(self, lens: lb.Lens, texts: Any) -> tuple[lb.WeightEdit, np.ndarray, str]:
        """With the tuned model's losses and name. It is loaded as the base was, and not kept."""
        tuned = lens.attach(self.tuned)
        return weight_difference(lens, tuned), losses(tuned, texts), tuned.name
