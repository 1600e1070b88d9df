"""The built-in tasks, as seeded pairs that line up under the tokenizer in hand."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

import lens_binding as lb

NAMES = """Mary John Tom James Dan Martin Amy Anna Paul Sarah David Laura Mark Emma Peter Alice Jack
Kate Sam Lucy Ben Rose Adam Jane Eric Lisa Scott Rachel Kevin Helen Ryan Julia""".split()
PLACES = "store garden school park station office market library hospital beach".split()
THINGS = "book ring drink ticket letter ball key snack hat pen".split()
IOI_OPENINGS = (
    "When {0} and {1} went to the {place},",
    "After {0} and {1} arrived at the {place},",
    "While {0} and {1} were waiting at the {place},",
    "Yesterday {0} and {1} met at the {place}, and",
    "Once {0} and {1} had left the {place},",
    "On Monday, {0} and {1} walked to the {place}.",
    "As {0} and {1} were leaving the {place},",
    "The friends {0} and {1} spent an hour at the {place}.",
    "Before {0} and {1} reached the {place},",
    "That evening {0} and {1} stopped by the {place}, where",
)
IOI_ENDINGS = (
    " {subject} gave a {thing} to",
    " {subject} handed the {thing} to",
    " {subject} offered a {thing} to",
)
EVENTS = """war reign dynasty siege famine alliance truce expedition feud revolt drought voyage
occupation marriage partnership rivalry plague campaign exile treaty blockade crisis trial dispute
construction decline friendship migration rebellion negotiation""".split()
WORDS = """apple river stone cloud horse glass paper night chair bread tiger metal forest window
coffee island garden silver doctor engine market winter bottle candle mirror pencil rabbit castle
orange planet ticket wheel flower bridge sugar button monkey cotton desert guitar hammer jacket
lemon ocean pepper rocket shadow temple valley yellow""".split()


def ioi(lens: lb.Lens, n: int = 120, seed: int = 0) -> lb.Pairs:
    """Indirect objects. The corrupt prompt repeats the other name, so the answer swaps."""
    rng, names = random.Random(seed), _of_one_length(lens, NAMES, at_least=4)
    templates = [opening + ending for opening in IOI_OPENINGS for ending in IOI_ENDINGS]
    rng.shuffle(templates)
    rows = []
    for template in itertools.islice(itertools.cycle(templates), n):
        receiver, giver = rng.sample(names, 2)
        order = rng.sample([receiver, giver], 2)
        fill = {"place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        clean, corrupt = (template.format(*order, subject=s, **fill) for s in (giver, receiver))
        rows.append((clean, corrupt, f" {receiver}", f" {giver}", template))
    return lb.Pairs(*zip(*rows, strict=True))


def greater_than(lens: lb.Lens, n: int = 120, seed: int = 0) -> lb.Pairs:
    """An end year after the start year. The corrupt prompt starts in 01, ruling out none."""
    rng, years = random.Random(seed), _years_split_at_the_century(lens)
    rows = []
    for event in itertools.islice(itertools.cycle(rng.sample(EVENTS, len(EVENTS))), n):
        century, start = rng.choice(years)
        clean, corrupt = (
            f"The {event} lasted from the year {century}{year:02} to the year {century}"
            for year in (start, 1)
        )
        endings = [f"{year:02}" for year in range(100)]
        rows.append((clean, corrupt, endings[start + 1 :], endings[: start + 1], event))
    return lb.Pairs(*zip(*rows, strict=True))


def induction(lens: lb.Lens, n: int = 120, seed: int = 0) -> lb.Pairs:
    """Twelve random words, then three of them again. The corrupt prompt repeats another three."""
    rng, words = random.Random(seed), _of_one_length(lens, WORDS, at_least=12)
    rows = []
    for _ in range(n):
        listed = [f" {word}" for word in rng.sample(words, 12)]
        starts = rng.sample([rng.randrange(0, 3), rng.randrange(6, 9)], 2)
        clean, corrupt = ("".join(listed + listed[start : start + 3]) for start in starts)
        rows.append((clean, corrupt, *(listed[start + 3] for start in starts)))
    return lb.Pairs(*zip(*rows, strict=True))


TASKS: dict[str, Callable[[lb.Lens, int, int], lb.Pairs]] = {
    "ioi": ioi,
    "greater-than": greater_than,
    "induction": induction,
}


def _of_one_length(lens: lb.Lens, words: Sequence[str], at_least: int) -> list[str]:
    """The shortest words of which there are enough, so that swapping two moves no token."""
    by_length = defaultdict(list)
    for word, prompt in zip(words, lens.tokenise([f"and {w}" for w in words]), strict=True):
        by_length[len(prompt)].append(word)
    for length in sorted(by_length):
        if len(by_length[length]) >= at_least:
            return by_length[length]
    raise lb.LensError("This tokenizer splits the task's words unevenly. Give your own `data`.")


def _years_split_at_the_century(lens: lb.Lens) -> list[tuple[int, int]]:
    """GPT-2 has one token for 1750, so "17" followed by "50" is not how it would write that."""
    usable = []
    for century in range(11, 18):
        stem, *years = lens.tokenise(
            [f"year {century}", *(f"year {century}{year:02}" for year in range(1, 99))]
        )
        fits = [y.ids[: len(stem)] == stem.ids and len(y) == len(years[0]) for y in years]
        usable += [(century, year) for year in range(2, 99) if fits[0] and fits[year - 1]]
    if not usable:
        raise lb.LensError("This tokenizer splits no year at its century. Give your own `data`.")
    return usable
