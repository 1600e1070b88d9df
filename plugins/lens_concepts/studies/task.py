"""Does one vector hold what a few examples teach?"""

import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

import pandas as pd
import torch
import xarray as xr

import lens_binding as lb
from lens_concepts.tables import Example, example, read_examples
from lens_concepts.tasks import answers_rightly, ask, task_vectors
from lens_concepts.vocabulary import direction_table

VECTOR, ZERO_SHOT, FEW_SHOT, OTHER = "task vector", "zero-shot", "few-shot", "another task's vector"
WAYS = {"replacing": False, "adding": True}
CONSTANT = "always the commonest output"


@dataclass(frozen=True, kw_only=True)
class Task(lb.Study):
    """Patch a few-shot prompt's last state into zero-shot prompts about new inputs."""

    task: Literal["capital", "french", "gerund", "previous-letter"] = "capital"
    """The built-in task, unless data is given."""
    data: lb.Data = None
    """Your own task: a table with the columns input and output."""
    shots: int = 5

    default_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-360M-Instruct"
    presets: ClassVar[lb.Presets] = {"tiny": {"shots": 1}}

    @cached_property
    def examples(self) -> list[Example]:
        return read_examples(example(self.task) if self.data is None else self.data)

    def check(self) -> None:
        self.require(shots=1)
        if len(self.examples) < 8:
            raise lb.LensError(
                f"There are {len(self.examples)} examples. Give 8, or 20 for a verdict."
            )

    def unused(self) -> list[str]:
        return [] if self.data is None else ["task"]

    def run(self, lens: lb.Lens) -> lb.Result:
        shown, validation, test = lb.split_rows(self.examples, [1, 1, 2], self.seed)
        vectors = task_vectors(
            lens, shown, range(lens.shape.n_layers), shots=self.shots, seed=self.seed
        )
        tried = [
            replace(vector, adds=adds) for adds in WAYS.values() for vector in vectors.values()
        ]
        search = lens.scan(
            [ask(own.input) for own in validation],
            [vector.recipe() for vector in tried],
            [f" {own.output}" for own in validation],
            metric="prob",
        ).values.mean(0)
        chosen, rng = tried[search.argmax()], random.Random(self.seed)
        layer = chosen.subspace.site.layer or 0
        rival = example(
            "gerund" if self.data is None and self.task != "gerund" else "previous-letter"
        )
        other = task_vectors(lens, rival, [layer], shots=self.shots, seed=self.seed)[layer]

        alone = [ask(own.input) for own in test]
        taught = [ask(own.input, rng.sample(shown, min(self.shots, len(shown)))) for own in test]
        runs = {
            VECTOR: (alone, [chosen.recipe()]),
            ZERO_SHOT: (alone, []),
            FEW_SHOT: (taught, []),
            OTHER: (alone, [replace(other, adds=chosen.adds).recipe()]),
        }
        right = pd.DataFrame(
            {n: answers_rightly(lens, p, test, under) for n, (p, under) in runs.items()}
        )

        [(commonest, _)] = Counter(own.output for own in test).most_common(1)
        right[CONSTANT] = [float(own.output == commonest) for own in test]

        def claim(statement: str, rung: str, name: str, controls: list[str]) -> lb.Evidence:
            return lb.Evidence(
                statement=statement,
                rung=rung,
                measure="accuracy",
                values=right[name],
                controls={control: right[control] for control in controls},
                units=right.index,
                min_margin=0.1,
            )

        evidence = [
            claim(
                "The model learns the task from a few examples.",
                "decodable",
                FEW_SHOT,
                [ZERO_SHOT, CONSTANT],
            ),
            claim(
                "The task vector alone makes it do the task.",
                "writable",
                VECTOR,
                [ZERO_SHOT, OTHER, CONSTANT],
            ),
        ]
        means = right.mean()
        floor = means[[ZERO_SHOT, CONSTANT]].max()
        gap = means[FEW_SHOT] - floor
        curve = xr.DataArray(
            search.reshape(len(WAYS), -1), {"way": list(WAYS), "layer": list(vectors)}
        )
        return lb.Result(
            title="A task vector",
            summary=f"{len(shown)} examples made it, {len(validation)} chose "
            f"{list(WAYS)[chosen.adds]} it in layer {layer}, and {len(test)} test it by greedy "
            "answers.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "task_vector_accuracy": means[VECTOR],
                "zero_shot_accuracy": means[ZERO_SHOT],
                "few_shot_accuracy": means[FEW_SHOT],
                **({"gap_recovered": (means[VECTOR] - floor) / gap} if gap > 0 else {}),
            },
            tables={
                "Through the unembedding": direction_table(
                    lens, torch.stack([chosen.state, other.state]), [VECTOR, OTHER]
                ),
                "Right answers": pd.DataFrame(test).join(right),
            },
            figures=[
                lb.Figure.lines("Choosing the layer", curve, "On validation.", label="probability")
            ],
            objects={"task_vector": chosen},
            provenance=lb.data_digest(self.examples),
        )
