"""Ablation at matched energy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import xarray as xr
from torch import Tensor

import lens_binding as lb
from lens_fars.crossfit import at, choose_by_others
from lens_fars.questions import Questions, check_questions
from lens_fars.reading import read
from lens_fars.studies.base import EditStudy
from lens_fars.subspaces import FARS, Finder
from lens_fars.targets import NO_EDIT, Targets, as_long_as, lead

MEASURES = ["logit difference", "answer beats foil", "answer is top", "KL"]


@dataclass(frozen=True, kw_only=True)
class Ablate(EditStudy):
    """Remove the subspace, or as much of other directions, on questions and on unrelated text."""

    corpus: lb.Data = None
    """Unrelated text, a passage a line. By default it is sampled from the model."""
    passages: int = 48

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 2, "layers": (1,)}}

    def check(self) -> None:
        self.require(passages=2)
        super().check()
        check_questions(self.texts)
        if self.corpus is not None:
            lb.read_corpus(self.corpus)

    def run(self, lens: lb.Lens) -> lb.Result:
        questions, finders = Questions.of(lens, self.texts), self.finders()
        targets = Targets.read(lens, self.texts, questions.prompts, self.edited_layers(lens))
        choices = torch.stack([questions.answers, questions.foils], 1)[targets.rows]

        def outputs(logits: Tensor, examples: Tensor) -> Tensor:
            rows = examples.cpu()
            ahead, top = lead(logits, choices[rows]), logits.argmax(1).cpu() == choices[rows, 0]
            kl = lb.kl_divergence(targets.log_p[rows], logits.log_softmax(-1))
            return torch.column_stack([ahead, ahead > 0, top.to(logits.device), kl])

        steps = {layer: _removals(targets, layer, finders) for layer in targets.activations}
        edited = targets.scan(lens, steps, outputs).isel(donor=0).assign_coords(value=MEASURES)
        clean, edited = edited.sel(edit=NO_EDIT, drop=True)[:, 0], edited.drop_sel(edit=NO_EDIT)
        clean = clean.drop_vars("layer")
        lost = (clean - edited).sel(value="logit difference", drop=True).transpose("layer", ...)
        unrelated, labels = self._on_unrelated(lens, targets, finders, steps), targets.labels
        margin = lost.sel(edit=FARS) - lost.drop_sel(edit=FARS).mean("edit")
        layers = choose_by_others(margin.values, labels.concepts)
        chosen = dict(zip(finders, at(lost.values, layers).T, strict=True))

        right = clean.sel(value="answer beats foil")
        evidence = [
            lb.Evidence(
                statement="The model answers the questions.",
                rung="decodable",
                measure="answer beats foil",
                values=right,
                controls={"a guess": np.full(len(right), 0.5)},
                units=labels.concepts,
                min_margin=0.1,
            ),
            lb.Evidence(
                statement="Removing FARS harms the answers more than removing as much elsewhere.",
                rung="causal",
                measure="logit difference lost",
                values=chosen[FARS],
                controls={n: v for n, v in chosen.items() if n != FARS} | {NO_EDIT: 0 * right},
                units=labels.concepts,
                min_margin=0.1,
            ),
        ]
        claims, means = lb.judge_task(evidence, self.seed), edited.mean("target")
        table = means.to_dataset("value").assign({"KL, unrelated text": unrelated.mean("passage")})
        return lb.Result(
            title="Ablating the subspace",
            summary=f"{self.describe()} At the last token, one layer at a time, the coordinates "
            "are set to their mean. Every control moves each prompt exactly as far, and unrelated "
            "text is moved as far as the questions are on average. Each concept's layer is chosen "
            "on the other concepts.",
            claims=claims,
            metrics={
                "clean_accuracy": right.mean(),
                "ablated_accuracy": at(
                    edited.sel(edit=FARS, value="answer beats foil").T.values, layers
                ).mean(),
                "logit_difference_lost": chosen[FARS].mean(),
                "question_kl": means.sel(edit=FARS, value="KL").mean(),
                "unrelated_kl": unrelated.sel(edit=FARS).mean(),
            },
            arrays={"clean": clean, "edited": edited, "unrelated_kl": unrelated},
            tables={
                "Unedited, by form": clean.drop_sel(value="KL")
                .to_pandas()
                .groupby(labels.table.form.to_numpy())
                .mean(),
                "Ablated": table.to_dataframe().reset_index(),
            },
            figures=[
                lb.Figure.lines(
                    title, values.transpose("edit", "layer"), label=label, dashed=list(finders)[1:]
                )
                for title, label, values in [
                    ("Harm to the answers", "logit difference lost", lost.mean("target")),
                    ("Change on the questions", "KL", means.sel(value="KL")),
                    ("Change on unrelated text", "KL", unrelated.mean("passage")),
                ]
            ],
            provenance=self.texts.digest(),
        )

    def _on_unrelated(
        self,
        lens: lb.Lens,
        targets: Targets,
        finders: Mapping[str, Finder],
        removals: Mapping[int, Mapping[str, np.ndarray]],
    ) -> xr.DataArray:
        prompts = lens.tokenise(
            lb.ordinary_text(lens, self.passages, corpus=self.corpus, seed=self.seed)
        )
        texts, variants = self.texts, []
        for layer, x in read(lens, prompts, targets.activations).items():
            seen = targets.activations[layer]
            energy = np.square(removals[layer][FARS]).sum(-1).mean(keepdims=True)
            for find in finders.values():
                basis = find(seen, texts.concepts, texts.forms)
                step = as_long_as((x.mean(0) - x) @ basis @ basis.T, np.sqrt(energy))
                variants.append(lb.Recipe(lb.residual(layer), lb.Last(), lb.Add(step)))
        kl = lens.scan(prompts, variants).values.reshape(len(prompts), -1, len(finders))
        axes = {"layer": list(targets.activations), "edit": list(finders)}
        return xr.DataArray(kl, axes, ("passage", "layer", "edit"))


def _removals(targets: Targets, layer: int, finders: Mapping[str, Finder]) -> dict[str, np.ndarray]:
    mean = targets.activations[layer][targets.texts.folds != 0].mean(0)
    steps = {n: targets.projector(layer, f)(mean - targets.own(layer)) for n, f in finders.items()}
    matched = {name: as_long_as(step, steps[FARS])[None] for name, step in steps.items()}
    return matched | {NO_EDIT: 0 * matched[FARS]}
