"""Each text as a question, run up to the token at which its answer and its foil part."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Int
from torch import Tensor

import lens_binding as lb
from lens_fars.texts import Texts

COLUMNS = ("question", "answer", "foil")


@dataclass(frozen=True)
class Questions:
    prompts: list[lb.Prompt]
    answers: Int[Tensor, " text"]
    foils: Int[Tensor, " text"]

    @classmethod
    def of(cls, lens: lb.Lens, texts: Texts) -> "Questions":
        """Some tokenizers make the space before a digit a token, which then joins the prompt."""
        rows, questions = texts.table["where"].tolist(), texts.table.question
        sides = [
            lens.tokenise(list(map(_completed, questions, texts.table[side])), rows)
            for side in ("answer", "foil")
        ]
        prompts, answers, foils = zip(*map(_parting, *sides), strict=True)
        return cls(list(prompts), torch.tensor(answers), torch.tensor(foils))


def check_questions(texts: Texts) -> None:
    if not texts.has(*COLUMNS):
        raise lb.LensError(f"This needs questions. Add the columns {', '.join(COLUMNS)}.")


def _completed(question: str, answer: str) -> str:
    return question.rstrip(" ") + lb.spaced_answer(question, answer)


def _parting(right: lb.Prompt, wrong: lb.Prompt) -> tuple[lb.Prompt, int, int]:
    for index, (answer, foil) in enumerate(zip(right.ids, wrong.ids, strict=False)):
        if index and answer != foil:
            return replace(right, ids=right.ids[:index], text=None, spans=None), answer, foil
    raise lb.LensError(f"In {right}, one of the answer and foil begins the other. Change the foil.")
