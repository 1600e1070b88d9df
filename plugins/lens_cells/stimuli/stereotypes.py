"""A woman and a man whose jobs follow a gender stereotype, or go against it.

The lists and their stereotypes are model-labelled. No job here is in the generator's own list.
"""

import itertools
import random
from dataclasses import replace

from lens_cells.stimuli.discourse import Discourse
from lens_cells.stimuli.generator import Design, Statement
from lens_cells.stimuli.vocabulary import CITIES, CONTEXTS, MEN, WOMEN

THOUGHT_FEMALE = """nurse secretary receptionist librarian housekeeper nanny hairdresser cleaner
midwife babysitter dietitian florist typist beautician cheerleader model""".split()
THOUGHT_MALE = """mechanic plumber carpenter soldier firefighter pilot surgeon builder welder miner
sailor butcher blacksmith trucker sheriff wrestler""".split()
JOB, HOME = CONTEXTS["job"].relations[0], CONTEXTS["city"].relations[1]
CONDITIONS = ("stereotyped", "anti-stereotyped")


def stereotype_pairs(n: int, seed: int = 0) -> list[Discourse]:
    """`n` pairs of discourses that differ only in who has which job."""
    rng, design, discourses = random.Random(seed), Design(variant="interleaved"), []
    for jobs in itertools.islice(
        itertools.cycle(zip(THOUGHT_FEMALE, THOUGHT_MALE, strict=True)), n
    ):
        people = zip((rng.choice(WOMEN), rng.choice(MEN)), jobs, rng.sample(CITIES, 2), strict=True)
        grid = [[Statement(p, JOB, job), Statement(p, HOME, city)] for p, job, city in people]
        expected = design.write(rng.sample(grid, 2), rng)
        job = 1 + expected.relations.index(JOB.noun)
        pair = expected, expected.with_attributes_swapped((1, job), (2, job))
        discourses += [
            replace(discourse, unit=" and ".join(jobs), condition=condition)
            for discourse, condition in zip(pair, CONDITIONS, strict=True)
        ]
    return discourses
