"""The benchmark as the rows of a table, in the columns that users' own files have."""

import random
from collections.abc import Iterator
from itertools import islice
from string import Template

from lens_fars.benchmark import arithmetic, causes, logic, relations, space
from lens_fars.benchmark.concept import FORMS, Concept, Draw, Problem

DOMAINS = {
    "arithmetic": arithmetic.CONCEPTS,
    "logic": logic.CONCEPTS,
    "relational": relations.CONCEPTS,
    "causal": causes.CONCEPTS,
    "spatial": space.CONCEPTS,
}
PATIENCE = 20  # repeats in a row, after which the problems may grow


def generate(instances: int = 3, seed: int = 0) -> list[dict[str, str]]:
    """So many distinct problems of each concept, each in every form."""
    return [
        {"concept": concept.name, "form": form, "instance": str(number), "domain": domain}
        | _written(getattr(concept, form), problem)
        for domain, concepts in DOMAINS.items()
        for concept in concepts
        for number, problem in enumerate(islice(_problems(concept, seed), instances), 1)
        for form in FORMS
    ]


def _problems(concept: Concept, seed: int) -> Iterator[Problem]:
    draw, repeats = Draw(random.Random(f"{seed} {concept.name}")), 0
    seen: set[str] = set()
    while True:
        problem = concept.draw(draw)
        text = Template(concept.english).substitute(problem)
        answer = problem["answer"]
        if text in seen or len(str(answer)) > 1 or answer == problem.get("foil"):
            repeats += 1
            draw.room += repeats % PATIENCE == 0
            continue
        seen.add(text)
        repeats = 0
        if problem.get("foil") is None:
            problem["foil"] = draw.random.choice([n for n in range(2, 10) if n != answer])
        yield problem


def _written(template: str, problem: Problem) -> dict[str, str]:
    return {
        "text": Template(template).substitute(problem),
        "question": Template(template.partition("$answer")[0]).substitute(problem),
        "answer": str(problem["answer"]),
        "foil": str(problem["foil"]),
    }
