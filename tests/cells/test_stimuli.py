import json
import re
from typing import get_args

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lens_binding as lb
from lens_cells import Case, Cells, Design, Discourse, read_discourses
from lens_cells.stimuli import generator, stereotypes, vocabulary

TEXT = "Amy met Tom. Tom lives in Rome and likes Oslo. Amy likes Rome."
FACTS = [
    {"text": TEXT, "entity": "Tom", "relation": "likes", "attribute": "Oslo"},
    {"text": TEXT, "entity": "Tom", "relation": "home", "attribute": "Rome", "start": 26},
    {"text": TEXT, "entity": "Amy", "relation": "likes", "attribute": "Rome", "start": 57},
]


def cells(discourse):
    return [(discourse.attribute(fact), *fact.cell) for fact in discourse.facts]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.builds(
        Design,
        context=st.sampled_from(get_args(generator.ContextName)),
        form=st.sampled_from(["template", "story"]),
        variant=st.sampled_from(get_args(generator.Variant)),
        order=st.sampled_from(get_args(generator.Order)),
        entities=st.integers(1, 7),
        relations=st.integers(1, 10),
        filler=st.integers(0, 6),
    ),
    st.integers(0, 999),
)
def test_labels_agree_with_a_reading_of_the_text(design, seed):
    [discourse] = design.generate(1, seed, half=seed % 2)
    known = [
        *vocabulary.CONTEXTS[design.context].relations,
        *map(vocabulary.made_up_relation, range(10)),
    ]
    phrases = {relation.noun: relation.phrases for relation in known}
    text, words = discourse.text, re.findall(r"\w+", discourse.text)
    assert list(discourse.entities) == sorted(discourse.entities, key=words.index)
    assert list(dict.fromkeys(f.cell[1] for f in discourse.facts)) == [
        *range(1, design.relations + 1)
    ]
    for fact in discourse.facts:
        speaker = [w for w in re.findall(r"\w+", text[: fact.start]) if w in discourse.entities][-1]
        assert speaker == discourse.entities[fact.cell[0] - 1]
        said = phrases[discourse.relations[fact.cell[1] - 1]]
        assert any(phrase.format(discourse.attribute(fact)) in text for phrase in said)
    assert len(discourse.facts) == design.entities * design.relations or design.variant == "ablated"


def test_tables():
    [wide] = Design(form="table", mask="0111/1010/0001").generate(1)
    rows = [line.strip("| ").split(" | ") for line in wide.text.splitlines()]
    assert cells(wide) == [
        (rows[e][r], e, r) for e in (1, 2, 3) for r in (1, 2, 3, 4) if rows[e][r] != "-"
    ]
    assert [row.count("-") for row in rows] == [0, 1, 2, 3]
    [long] = Design(form="table", variant="interleaved", filler=2).generate(1)
    for word, e, r in cells(long):
        assert f"| {long.entities[e - 1]} | {long.relations[r - 1]} | {word} |" in long.text


def test_variants_do_what_they_say():
    def orders(**design):
        return {tuple(fact.cell for fact in d.facts) for d in Design(**design).generate(20)}

    [canonical] = orders()
    assert canonical == tuple(sorted(canonical))
    assert len(orders(variant="shuffled")) > 15
    assert {order[:4] for order in orders(variant="shuffled") | orders(variant="ablated")} == {
        canonical[:4]
    }
    assert {len(order) for order in orders(variant="ablated")} == {10}
    assert {order[0][0] for order in orders(variant="interleaved")} == {1, 2, 3}
    assert Design(variant="separated", gap=3).generate(1)[0].text.count(".") == 3 * (2 + 3)
    assert len({d.relations for d in Design(order="canonical").generate(9)}) == 1
    assert len({d.relations for d in Design().generate(9)}) > 4


def test_splits_follow_the_seed_and_the_test_split_has_its_own_words():
    train, validation, test = Cells(context="relation").splits(30, 10, 10)
    seen, unseen = (
        {w for d in part for w in (*d.entities, *map(d.attribute, d.facts))}
        for part in (train + validation, test)
    )
    assert not seen & unseen
    assert (
        Cells(context="relation").splits(30, 10, 10)[2]
        == test
        != Cells(context="relation", seed=1).splits(30, 10, 10)[2]
    )


@pytest.mark.parametrize("index", ["entity", "relation"])
def test_a_counterfactual_keeps_the_question_and_changes_the_answer(index):
    table = Design(form="table", context="relation").generate(1)[0]
    case = Case(table, (2, 3))
    other = case.counterfactual(index)
    question = case.prompt.splitlines()[-1]
    assert other.prompt.splitlines()[-1] == question
    _, shown, entity = re.search(r"like (\w+) to (\w+), (\w+) to$", question).groups()
    rows = {
        (row := line.strip("| ").split(" | "))[0]: row for line in other.discourse.text.splitlines()
    }
    column = next(row.index(shown) for row in rows.values() if shown in row)
    assert (
        f" {rows[entity][column]}" == other.answer == case.spelled(case.rival(index)) != case.answer
    )


@pytest.mark.parametrize(
    ("query", "tokens"), [("analogy", [" Rome", " Amy"]), ("direct", [" book", " Amy"])]
)
def test_query_tokens(query, tokens):
    discourse = Discourse.of(
        "Tom Rome Amy Oslo", [("Tom", "book", "Rome"), ("Amy", "book", "Oslo")]
    )
    case = Case(discourse, (2, 1), query)
    spans = [case.query_token(index) for index in ("relation", "entity")]
    assert all(
        case.prompt[: span.stop].endswith(token) for span, token in zip(spans, tokens, strict=True)
    )
    assert min(span.start for span in spans) > len(discourse.prompt)


def test_stereotype_pairs_differ_only_in_who_has_which_job():
    discourses = stereotypes.stereotype_pairs(16)
    for discourse in discourses:
        [woman] = set(discourse.entities) & set(vocabulary.WOMEN)
        job = re.search(rf"{woman} works as a (\w+)", discourse.text)[1]
        assert (job in stereotypes.THOUGHT_FEMALE) == (discourse.condition == "stereotyped")
    assert sorted(discourses[0].text.split()) == sorted(discourses[1].text.split())
    assert not {*stereotypes.THOUGHT_FEMALE, *stereotypes.THOUGHT_MALE} & {*vocabulary.JOBS}


@pytest.mark.parametrize("name", ["facts.csv", "facts.jsonl", None])
def test_a_table_of_facts(tmp_path, name):
    table = pd.DataFrame(FACTS)
    table.to_csv(tmp_path / "facts.csv")
    table.to_json(tmp_path / "facts.jsonl", orient="records", lines=True)
    [discourse] = read_discourses(tmp_path / name if name else table)
    assert cells(discourse) == [("Rome", 2, 1), ("Oslo", 2, 2), ("Rome", 1, 2)]


@pytest.mark.parametrize(
    ("text", "facts", "expected"),
    [
        ("Edward has Ed.", [("Edward", "r", "Ed")], [11]),
        ("The nurse has C++.", [("the nurse", "r", "C++")], [14]),
        ("小明住在北京2年", [("小明", "家", "北京")], [4]),
    ],
)
def test_attributes_are_found_as_whole_words(text, facts, expected):
    assert [fact.start for fact in Discourse.of(text, facts).facts] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": None}, r"row 2 .*'Rome'.* occurs 2 times.*\(26, 57\)"),
        ({"attribute": "Bern", "start": None}, "row 2 .*'Bern'.* is not in its text"),
        ({"start": 56}, "row 2 says that 'Rome' starts at 56, where the text has ' Rom'"),
        ({"start": 26}, "row 1 .*another fact"),
        ({"start": "near the end"}, "row 2 has the start"),
        ({"entity": "Ann"}, "row 2 has the entity 'Ann'"),
    ],
)
def test_unclear_facts_are_refused_by_row(change, message):
    with pytest.raises(lb.LensError, match=message):
        read_discourses([*FACTS[:2], FACTS[2] | change])


def test_spacing_in_one_rows_text_does_not_split_its_discourse():
    respaced = FACTS[2] | {"text": TEXT.replace(" ", "\xa0") + " "}
    assert read_discourses([*FACTS[:2], respaced]) == read_discourses(FACTS)


def test_unclear_facts_can_be_skipped_unless_they_set_the_order():
    clear = {"text": TEXT, "entity": "Amy", "relation": "likes", "attribute": "Oslo"}
    unclear = FACTS[1] | {"start": None}
    [discourse] = read_discourses([clear, unclear], skip_unclear=True)
    assert cells(discourse) == [("Oslo", 1, 2)]
    assert not read_discourses([FACTS[0], unclear | {"entity": "Amy"}], skip_unclear=True)


def test_the_authors_layout(tmp_path):
    sample = {"ents": ["Al", "Bo"], "atts1": ["A1", "B1"], "atts2": ["A2", "B2"]}
    sample |= {"input": " Al A1 A2 . Bo B1 B2", "input_p_cr": "Al A2 A1 . Bo B2 B1"}
    sample |= {"t_input": "| Name | Spouse | Boss || Al | A1 | A2 || Bo | B1 | B2 |"}
    path = tmp_path / "cbr.jsonl"
    path.write_text(json.dumps(sample))
    [permuted] = read_discourses(path, order="permuted")
    assert cells(permuted) == [("A2", 1, 1), ("A1", 1, 2), ("B2", 2, 1), ("B1", 2, 2)]
    assert permuted.relations == ("boss", "spouse")
    assert len({d.unit for d in read_discourses(path, forms=["template", "table"])}) == 1
    path.write_text(json.dumps(sample) + "\n" + json.dumps(sample | {"atts2": ["A2"]}))
    with pytest.raises(
        lb.LensError, match=r"line 2 of cbr\.jsonl is not in the CBR authors' layout"
    ):
        read_discourses(path)


def test_the_redocred_layout(tmp_path):
    places = [(0, 0, 1), (0, 2, 3), (0, 6, 8), (1, 0, 1), (1, 2, 3)]
    labels = [(1, 0, "P17"), (1, 2, "P19"), (1, 3, "P26"), (1, 4, "P551"), (3, 4, "P551")]
    document = {
        "sents": ["Peru : Al ( born in New York ) .".split(), "Bo , Oslo .".split()],
        "vertexSet": [[{"sent_id": s, "pos": [a, b]}] for s, a, b in places],
        "labels": [{"h": h, "t": t, "r": r} for h, t, r in labels],
    }
    (tmp_path / "dev.json").write_text(json.dumps([document]))
    [discourse] = read_discourses(tmp_path / "dev.json")
    assert discourse.text == "Peru: Al (born in New York). Bo, Oslo."
    assert cells(discourse) == [("New York", 1, 1), ("Bo", 1, 2)]
    assert discourse.relations == ("place of birth", "spouse")


def test_the_real_files(outside_data):
    authors = outside_data / "binding/cbr-relation.jsonl"
    samples = read_discourses(authors, forms=["template", "table", "story"])
    assert [len(discourse.facts) for discourse in samples] == [12] * 900
    with pytest.raises(lb.LensError, match=r"line \d+ of cbr-relation"):
        read_discourses(authors, forms=["story"], order="replaced")
    assert len(read_discourses(outside_data / "binding/redocred-dev-first150.json")) > 130


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"mask": "11/11"}, "3 rows of 4"),
        ({"entities": 999}, "999 × 4"),
    ],
)
def test_bad_designs(design, message):
    with pytest.raises(lb.LensError, match=message):
        Design(**design).generate(1)
