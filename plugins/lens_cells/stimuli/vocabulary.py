"""The generator's words and phrases. All of them are model-written."""

from typing import NamedTuple

WOMEN = """Mary Amy Anna Sarah Laura Emma Alice Kate Lucy Rose Jane Lisa Rachel Helen Julia Susan
Linda Karen Nancy Ruth Clara Diana Emily Maria Sophie Olivia Hannah Sara Martha Betty Carol Eva
Jennifer Jessica Rebecca Anne Margaret Barbara Catherine Lily""".split()
MEN = """John Tom James Dan Martin Paul David Mark Peter Jack Ben Adam Eric Scott Kevin Ryan Henry
George Frank Luke Simon Robert Brian Steve Tim Joe Bob Fred Harry Carl Andrew Edward Richard Mike
Jim Philip Roger Alan Oliver Arthur""".split()
NAMES = [name for pair in zip(WOMEN, MEN, strict=True) for name in pair]
CITIES = """Rome Paris London Berlin Madrid Tokyo Boston Chicago Dublin Vienna Moscow Cairo Sydney
Toronto Athens Denver Seattle Miami Dallas Houston Atlanta Beijing Delhi Munich Milan Venice Prague
Geneva Oxford Glasgow Detroit Montreal Vancouver Melbourne Amsterdam Brussels Barcelona Istanbul
Shanghai Mumbai Warsaw Stockholm Edinburgh Liverpool Manchester Baltimore Portland
Phoenix""".split()
COUNTRIES = """France Spain Italy Germany Japan China India Brazil Canada Mexico Egypt Kenya Peru
Chile Norway Sweden Finland Poland Greece Turkey Russia Ireland Austria Belgium Denmark Portugal
Cuba Iran Iraq Israel Nigeria Ghana Vietnam Thailand Korea Australia Argentina Colombia Hungary
Romania Ukraine Pakistan Nepal Morocco Iceland Ethiopia Indonesia Malaysia""".split()
OBJECTS = """lamp chair clock phone camera piano guitar bicycle mirror basket blanket bottle candle
carpet computer desk drum fan hammer hat helmet jacket kettle knife ladder map pen pillow radio
ring robot rope scarf shirt sofa spoon stove sword tent towel toy truck vase violin wallet whistle
boat bell""".split()
# Each begins with a consonant, so that two can change places after "a".
JOBS = """doctor teacher lawyer writer singer painter farmer chef baker dentist judge poet banker
dancer driver tailor waiter journalist scientist musician photographer designer manager coach
gardener historian translator pharmacist therapist professor reporter biologist chemist composer
director clerk curator detective diplomat novelist publisher sculptor tutor vet broker cashier
consultant programmer""".split()

FILLER = (
    "It had been a long week.",
    "Nobody was surprised.",
    "The weather stayed mild all through that spring.",
    "Time passed.",
    "All of this was written down at the time, and checked again later.",
    "There is more to tell.",
    "The afternoon was quiet, and a light rain fell.",
    "So it goes.",
    "Few of these details have ever been disputed.",
    "Outside, the wind picked up.",
)
STORY_OPENINGS = ("Here is how things stand.", "This is a short tale.", "It begins simply.", "")
STORY_LINKS = ("", "", "Meanwhile, ", "As it happens, ", "By all accounts, ", "Then again, ")
STORY_ENDINGS = ("And that is the whole story.", "Life goes on.", "Little has changed since.", "")


class Relation(NamedTuple):
    noun: str
    phrases: tuple[str, ...]
    """What follows the entity, with {} for the attribute. Templates use the first."""


class Context(NamedTuple):
    entities: list[str]
    attributes: list[str]
    relations: list[Relation]
    subject: str = "{}"


def _relations(lines: str) -> list[Relation]:
    rows = (line.strip().split(" | ") for line in lines.strip().splitlines())
    return [Relation(noun, tuple(phrases)) for noun, *phrases in rows]


_COUNTRY = """
    maker | is made in {} | comes from factories in {} | is manufactured in {}
    designer | was designed in {} | was first drawn up in {} | owes its design to {}
    market | is exported to {} | is shipped to buyers in {} | finds its customers in {}
    ban | is banned in {} | may not be sold in {} | has been outlawed in {}
    tester | is tested in {} | goes through trials in {}
    store | is stored in {} | waits in warehouses in {}
    repairer | is repaired in {} | gets mended in {}
    recycler | is recycled in {} | ends up as scrap in {}
"""
_CITY = """
    birthplace | was born in {} | came into the world in {} | is a native of {}
    home | lives in {} | has settled in {} | now resides in {}
    favourite city | likes {} | is fond of {} | has always loved {}
    least favourite city | dislikes {} | cannot stand {} | has no love for {}
    workplace | works in {} | commutes to {}
    place of study | studied in {} | went to college in {}
    wedding place | married in {} | had a wedding in {}
    holiday spot | holidays in {} | spends each summer in {}
"""
_OBJECT = """
    creation | made a {} | built a {} by hand | once crafted a {}
    purchase | bought a {} | paid good money for a {} | came home with a new {}
    sale | sold a {} | found a buyer for a {} | auctioned off a {}
    favourite thing | treasures a {} | is fondest of a {} | would never part with a {}
    loss | lost a {} | mislaid a {}
    find | found a {} | stumbled on a {}
    loan | borrowed a {} | was lent a {}
    repair | repaired a {} | mended a {}
"""
_JOB = """
    job | works as a {} | earns a living as a {} | is employed as a {}
    dream job | dreams of being a {} | hopes to become a {} | longs to be a {}
    previous job | used to be a {} | was once a {} | gave up being a {}
    most disliked job | would hate to be a {} | refuses to become a {} | could never be a {}
    training | trained as a {} | qualified as a {}
    weekend job | spends weekends as a {} | moonlights as a {}
    next job | will soon be a {} | is about to start as a {}
    stage role | once played a {} | appeared on stage as a {}
"""
_RELATION = """
    spouse | is married to {} | shares a life with {} | wed {} years ago
    child | has a child named {} | is raising {} | is the proud parent of {}
    teacher | was taught by {} | studied under {} | learned from {}
    boss | works under {} | reports to {} | takes orders from {}
    neighbour | lives next to {} | shares a fence with {}
    flatmate | shares a flat with {} | splits the rent with {}
    colleague | works alongside {} | shares an office with {}
    apprentice | trains {} | is a mentor to {}
"""
CONTEXTS = {
    "country": Context(OBJECTS, COUNTRIES, _relations(_COUNTRY), subject="the {}"),
    "city": Context(NAMES, CITIES, _relations(_CITY)),
    "object": Context(NAMES, OBJECTS, _relations(_OBJECT)),
    "job": Context(NAMES, JOBS, _relations(_JOB)),
    "relation": Context(NAMES, NAMES, _relations(_RELATION)),
}

# For grids that outgrow the lists above.
_SYLLABLES = [consonant + vowel for consonant in "bdfgjklmnprstvz" for vowel in "aeiou"]
MADE_UP = [f"{first}{last}x".title() for last in _SYLLABLES for first in _SYLLABLES]


def made_up_relation(number: int) -> Relation:
    tag = MADE_UP[number * 37 % len(MADE_UP)].lower() + "en"
    return Relation(f"{tag} tag", (f"has the {tag} tag {{}}",))
