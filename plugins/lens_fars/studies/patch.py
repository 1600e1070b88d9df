"""Patching across forms, and across concepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_fars import patching
from lens_fars.crossfit import at, choose_by_others
from lens_fars.patching import BYSTANDER, FULL, MATCHED, RIVALS
from lens_fars.questions import COLUMNS, Questions, check_questions
from lens_fars.studies.base import EditStudy, published
from lens_fars.subspaces import FARS, VARIANCE
from lens_fars.targets import NO_EDIT, Targets

SWAP_CONTROLS = [BYSTANDER, *MATCHED]


@dataclass(frozen=True, kw_only=True)
class Patch(EditStudy):
    """Swap the subspace between forms, and between concepts to see whether the output follows."""

    prompts: Literal["auto", "questions", "texts"] = "auto"
    """Patch where the answer is due, or at the end of the whole text as the paper does. By default,
    the questions if there are any."""
    top: int = 10
    """How many of the likeliest next tokens are compared."""

    presets: ClassVar[lb.Presets] = {"tiny": {"layers": (1,)}}

    def check(self) -> None:
        self.require(top=1)
        super().check()
        if self._asks():
            check_questions(self.texts)
        if not self.texts[self.texts.folds == 0].table.duplicated(["concept", "instance"]).any():
            raise lb.LensError(
                "No test instance is in two forms. Give one problem's forms one instance."
            )

    def _asks(self) -> bool:
        return self.texts.has(*COLUMNS) if self.prompts == "auto" else self.prompts == "questions"

    def run(self, lens: lb.Lens) -> lb.Result:
        texts, finders, n_forms = self.texts, self.finders(), len(self.texts.form_names)
        questions = Questions.of(lens, texts) if self._asks() else None
        prompts = questions.prompts if questions else texts.prompts(lens)
        targets = Targets.read(lens, texts, prompts, self.edited_layers(lens))
        answers = questions.answers[targets.rows] if questions else targets.log_p.argmax(1)
        swapped = patching.across_concepts(lens, targets, answers, finders, self.seed)
        kept = patching.across_forms(
            lens,
            targets,
            (targets.labels.forms + np.arange(1, n_forms)[:, None]) % n_forms,
            lambda layer, donors: patching.patches(targets, layer, donors, finders),
            min(self.top, lens.shape.d_vocab),
        )
        by_target = kept.mean("donor").dropna("target")
        overlap = by_target.overlap.mean("layer")
        gain, follows = map(_at_best_layer, (swapped.gain, swapped.follows))
        kl = by_target.kl.mean("layer")
        tests = {
            f"FARS less each rival, over concepts: {name}": _paired(values, rivals)
            for name, values, rivals in [
                ("overlap", overlap, RIVALS),
                ("KL", kl, RIVALS),
                ("swap gain", gain, [VARIANCE, FULL, *SWAP_CONTROLS]),
            ]
        }
        means = by_target.mean(["target", "layer"]).to_pandas()
        return lb.Result(
            title="Patching the subspace",
            summary=f"{self.describe()} {len(targets.rows)} "
            f"{'questions' if questions else 'texts'} are patched at their last token, one layer "
            "at a time. Doing nothing keeps an overlap of 1, so only the last two claims can show "
            "that the model uses the subspace. For them, each concept's layer is chosen on the "
            "other concepts. The others average the layers.",
            claims=lb.judge(_evidence(overlap, gain, follows), self.seed),
            metrics={
                "fars_overlap": means.overlap[FARS],
                "pca_overlap": means.overlap[VARIANCE],
                "full_overlap": means.overlap[FULL],
                "swap_gain": gain.sel(edit=FARS).mean(),
                "swap_follows": follows.sel(edit=FARS).mean(),
            },
            arrays={str(name): kept[name] for name in kept}
            | {f"swap_{name}": swapped[name] for name in swapped},
            tables={
                "The same problem from another form": means,
                **tests,
                "Another concept swapped in": swapped.mean("target").to_dataframe().reset_index(),
                "By concept": _by_concept(overlap, gain, texts.concept_names),
            },
            figures=_figures(kept, swapped),
            provenance=texts.digest(),
        )


def _at_best_layer(gain: xr.DataArray) -> xr.DataArray:
    """(target, edit), at the layer where FARS leads its controls most on the other concepts."""
    rivals = gain.sel(edit=SWAP_CONTROLS)
    lead = gain.sel(edit=FARS) - rivals.isel(edit=rivals.mean("target").argmax("edit"))
    layers = choose_by_others(lead.T.values, gain.concept.values)
    return gain.isel(layer=0, drop=True).copy(data=at(gain.transpose("layer", ...).values, layers))


def _paired(values: xr.DataArray, rivals: Sequence[str]) -> pd.DataFrame:
    differences = {name: values.sel(edit=FARS) - values.sel(edit=name) for name in rivals}
    return lb.paired_tests(differences, values.concept)


def _evidence(
    overlap: xr.DataArray, gain: xr.DataArray, follows: xr.DataArray
) -> list[lb.Evidence]:
    def claim(
        statement: str, values: xr.DataArray, controls: list[str], **more: Any
    ) -> lb.Evidence:
        return lb.Evidence(
            statement=statement,
            rung="causal",
            values=values.sel(edit=FARS),
            controls={name: values.sel(edit=name) for name in controls},
            units=values.concept,
            **more,
        )

    kept = {"measure": "overlap with the unedited top tokens", "min_margin": 0.02}

    half = xr.full_like(follows.sel(edit=[FARS]), 0.5).assign_coords(edit=["half"])
    return [
        claim(
            "Swapping FARS between forms disturbs the output less than the paper's rivals do.",
            overlap,
            [VARIANCE, FULL],
            published=published(0.93, "five models of 1.6B to 8B", "the middle of 0.90 to 0.96"),
            **kept,
        ),
        claim(
            "It disturbs it less than other steps of the same length.", overlap, [*MATCHED], **kept
        ),
        claim(
            "With another concept swapped in, the output moves towards that concept's answer.",
            gain,
            [*SWAP_CONTROLS, NO_EDIT],
            measure="logit difference gained by the donor's answer",
            min_margin=0.25,
        ),
        claim(
            "In most cases the output follows: it ends nearer the donor's than its own.",
            xr.concat([follows, half], "edit"),
            [*SWAP_CONTROLS, "half"],
            measure="cases that follow, by KL",
            min_margin=0.0,
            published=published(0.05, "GPT-2 XL", "every position patched, within one form"),
        ),
    ]


def _by_concept(overlap: xr.DataArray, gain: xr.DataArray, names: Any) -> pd.DataFrame:
    overlaps, gains = (values.groupby("concept").mean().to_pandas() for values in (overlap, gain))
    table = overlaps[[FARS, VARIANCE, FULL]].add_prefix("overlap, ")
    return table.assign(**{"gain, FARS": gains[FARS]}).rename(index=dict(enumerate(names)))


def _figures(kept: xr.Dataset, swapped: xr.Dataset) -> list[lb.Figure]:
    by_layer = kept.mean(["target", "donor"]).transpose("edit", "layer")
    swaps = swapped.mean("target").transpose("edit", "layer")
    dashed = [*SWAP_CONTROLS, NO_EDIT]
    pairs = kept.mean("layer").to_dataframe().groupby(["edit", "source", "form"]).overlap.mean()
    return [
        lb.Figure.lines(
            "What is left of the output",
            by_layer.overlap,
            "After a patch from the same problem in another form.",
            label="overlap",
            dashed=dashed,
        ),
        lb.Figure.lines("How far the output moves", by_layer.kl, label="KL", dashed=dashed),
        lb.Figure.lines(
            "Does the output follow another concept?",
            swaps.gain,
            "How much the donor's answer gains on the target's own. Without questions, a text's "
            "answer is the model's top token. The donor is in another form.",
            label="logit difference",
            dashed=dashed,
        ),
        *(
            lb.Figure.heatmap(
                f"Overlap by pair of forms: {name}",
                pairs[name].to_xarray().rename(form="target"),
                "Averaged over the layers.",
                label="overlap",
                limit=1,
            )
            for name in (FARS, VARIANCE, FULL)
        ),
    ]
