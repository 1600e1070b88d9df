"""The metrics that users name, as scorers."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lens_binding.engine.engine import Engine
from lens_binding.engine.placement import Variant
from lens_binding.engine.scan import scan
from lens_binding.engine.scoring import (
    Answer,
    Answers,
    Metric,
    NextToken,
    Probability,
    Scorer,
    kl_from,
)
from lens_binding.errors import LensError, unknown
from lens_binding.model.text import answer_tokens
from lens_binding.stimuli.alignment import shared_start
from lens_binding.stimuli.pairs import as_choices
from lens_binding.stimuli.prompt import Prompt

METRICS = ("logit_diff", "log_prob", "prob", "kl")


@dataclass(frozen=True)
class Scoring:
    """A metric with all that it needs, checked for every prompt before any of them is run."""

    metric: str | Metric
    prompts: Sequence[Prompt]
    reference: Sequence[Prompt]
    """The prompts whose unedited predictions KL is measured from."""
    answers: Sequence[Any]
    foils: Sequence[Any]

    @classmethod
    def prepare(
        cls,
        model: Any,
        metric: str | Metric | None,
        prompts: Sequence[Prompt],
        answer: Any,
        foil: Any,
        reference: Sequence[Prompt],
    ) -> "Scoring":
        if metric is None:
            metric = "kl" if answer is None else "log_prob" if foil is None else "logit_diff"
        if callable(metric):
            _check_signature(metric)
        elif metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        scores_answers, scores_foils = metric in METRICS[:3], metric == "logit_diff"
        answers = _tokenised(model, prompts, "answer", answer) if scores_answers else []
        foils = _tokenised(model, prompts, "foil", foil) if scores_foils else []
        for prompt, right, wrong in zip(prompts, answers, foils, strict=False):
            if set(right) & set(wrong):
                raise LensError(f"The answer and foil of {prompt} are the same tokens. Change one.")
        return cls(metric, prompts, reference, answers, foils)

    def scan(
        self, engine: Engine, variants: Sequence[Variant]
    ) -> Float[Tensor, "example variant *value"]:
        """Score every prompt. KL goes a part at a time, since it keeps a vocabulary for each."""
        size = len(self.prompts)
        if self.metric == "kl":
            size = min(engine.ranks.gather(engine.budget.rows_of_logits(), size))
        parts = []
        for start in range(0, len(self.prompts), size):
            part = slice(start, start + size)
            sliced = [[replace(p, tokens=p.tokens[part]) for p in edits] for edits in variants]
            scorer = self.scorer(engine, range(len(self.prompts))[part])
            parts.append(scan(engine, self.prompts[part], sliced, scorer))
        return torch.cat(parts)

    def among(self, examples: Sequence[int]) -> "Scoring":
        """For these prompts alone. A function is still told each one's number among them all."""
        metric = self.metric
        columns = (self.prompts, self.reference, self.answers, self.foils)

        def renumbered(logits: Tensor, rows: Tensor) -> Any:
            return callable(metric) and metric(logits, rows.new_tensor(examples)[rows])

        kept = ([column[i] for i in examples] if column else column for column in columns)
        return Scoring(renumbered if callable(metric) else metric, *kept)

    def past_shared_start(self) -> "Scoring":
        """The same logit differences, with the start that answers share moved into the prompts."""
        if not self.foils:
            return self
        rows = []
        for *prompts, answers, foils in zip(
            self.prompts, self.reference, self.answers, self.foils, strict=True
        ):
            shared = shared_start([*answers, *foils])
            longer = (replace(p, ids=p.ids + shared, text=None, spans=None) for p in prompts)
            rows.append(
                (*longer, *([ids[len(shared) :] for ids in side] for side in (answers, foils)))
            )
        return Scoring(self.metric, *zip(*rows, strict=True))

    def endings(self, example: int) -> list[Answer]:
        """The beginnings of answers that follow this prompt, one for each text that is run."""
        if not self.answers:
            return [()]
        foils = [self.foils[example]] if self.foils else None
        return [reading.ending for reading in Answers([self.answers[example]], foils).readings]

    def scorer(self, engine: Engine, examples: Sequence[int]) -> Scorer:
        """The scorer for these examples, which it numbers from 0."""
        if callable(self.metric):
            return NextToken(self.metric, examples)
        if self.metric == "kl":
            local = range(len(examples))
            reference = [self.reference[i] for i in examples]
            logits = scan(engine.quiet(), reference, [()], NextToken(lambda x, _: x, local))
            return NextToken(kl_from(logits[:, 0]), local)
        answers = [self.answers[i] for i in examples]
        if self.metric == "logit_diff":
            return Answers(answers, [self.foils[i] for i in examples])
        return Probability(answers) if self.metric == "prob" else Answers(answers)


def _tokenised(model: Any, prompts: Sequence[Prompt], name: str, given: Any) -> list[Any]:
    if given is None or isinstance(given, str | int):
        given = [given] * len(prompts)
    if len(given) != len(prompts):
        raise LensError(
            f"There are {len(given)} of `{name}` for {len(prompts)} prompts. Match them."
        )
    return [
        answer_tokens(model, prompt, as_choices(prompt.row, name, choices))
        for prompt, choices in zip(prompts, given, strict=True)
    ]


def _check_signature(metric: Metric) -> None:
    try:
        inspect.signature(metric).bind("logits", "examples")
    except TypeError as error:
        raise LensError(
            "A metric takes (logits, examples): the next-token logits as (batch, vocab), and the "
            "index of the prompt that each row ran. Give it those two parameters."
        ) from error
