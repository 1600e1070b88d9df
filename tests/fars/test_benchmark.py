import re

import pandas as pd
import pytest

import lens_binding as lb
from lens_fars import Fars, Texts, generate
from lens_fars.questions import Questions

NAMES = (
    "evaluat remainder modul proportion gcd divisor syllogism ponens contrapos morgan transitiv "
    "intersect difference compos chain confound interven direction contain rotat reste "
    "余数 比例 公约 交集 "
    "旋转"
).split()


@pytest.fixture(scope="module")
def rows():
    return pd.DataFrame(generate(40))


def test_the_design():
    table = pd.DataFrame(generate())
    assert len(table) == table.text.nunique() == 324
    assert table[["concept", "form", "instance", "domain"]].nunique().tolist() == [18, 6, 3, 5]
    assert generate() == generate() != generate(seed=1)
    assert set(table.text) < {row["text"] for row in generate(4)}


def test_instances_never_run_out():
    table = pd.DataFrame(generate(1000))
    assert table.text.is_unique
    assert (table.answer.str.len() == 1).all()


def test_the_python_form_runs_and_fails_with_the_foil(rows):
    for row in rows[rows.form == "python"].itertuples():
        exec(row.text, {})
        ending = row.text.removeprefix(row.question + row.answer)
        with pytest.raises(AssertionError):
            exec(row.question + row.foil + ending, {})


def test_every_form_states_the_same_problem(rows):
    for _, forms in rows.groupby(["concept", "instance"]):
        assert forms.answer.nunique() == 1
        questions = dict(zip(forms.form, forms.question, strict=True))
        slots = set(re.findall(r"\b(?:\d+|[B-HJ-Z])\b", questions["english"]))
        for question in questions.values():
            assert slots <= set(re.findall(r"\d+|[A-Z]", question)), question


def test_no_text_names_its_concept_or_strays_from_its_language(rows):
    assert not rows.text.str.contains("|".join(NAMES), case=False).any()
    assert not rows[rows.form == "chinese"].text.str.contains("[a-z]").any()
    assert not rows[rows.form == "french"].text.str.contains(r"\b(?:the|and|is|of)\b").any()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_question_ends_where_its_answer_begins(name, pretrained):
    lens, texts = pretrained(name), Texts.read(generate())
    questions = Questions.of(lens, texts)
    for row, prompt, answer in zip(
        texts.table.to_dict("records"), questions.prompts, questions.answers.tolist(), strict=True
    ):
        assert lens.decode([*prompt.ids, answer]).endswith(row["question"] + row["answer"])
        assert row["answer"] in lens.decode([answer])


def test_a_spreadsheets_file_reads_like_the_clean_one(tmp_path):
    table = pd.DataFrame(generate())
    messy = table.rename(columns=lambda name: f" {name.title()} ")
    messy.loc[7:, " Form "] = messy[" Form "][7:].str.upper() + " "
    messy[" Text "] += " "
    path = tmp_path / "texts.csv"
    path.write_text(
        "My texts\r\n" + messy.to_csv(sep=";", index=False, lineterminator="\r\n"),
        "utf-8-sig",
        newline="",
    )
    assert Texts.read(path).digest() == Texts.read(table[::-1]).digest()


def test_bad_tables_are_refused_before_the_model_runs():
    table = pd.DataFrame(generate())
    for message, (data, params) in {
        "3 or more concepts, not 2": (table[:36], {}),
        "3 or more forms, not 2": (table[table.form.isin(["math", "steps"])], {}),
        "instances of 'multi-step evaluation', not 2": (table[6:], {}),
        "span 17 directions": (table, {"rank": 18}),
        "row 0 and row 324 have the same concept": (pd.concat([table, table[:1]]), {}),
        "same text under two labels": (table.assign(text=table.instance), {}),
        "falls in one fold": (table.assign(instance=range(324)), {}),
        "no column 'instance'": (table.drop(columns="instance"), {}),
        "324 forms, past the limit": (table.assign(form=table.text), {}),
    }.items():
        with pytest.raises(lb.LensError, match=message):
            Fars(data=data, **params).check()
    assert Fars(data=table[:72]).chosen_rank == 3
