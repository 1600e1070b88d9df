import json

import pandas as pd
import pytest

import lens_binding as lb
from lens_binding.stimuli import table

CSV = 'clean,corrupt,answer,foil\n"Tom, then Amy",Sam then Amy,NA,007\n他说,她说,是,否\n'
ROWS = [
    {"clean": "Tom, then Amy", "corrupt": "Sam then Amy", "answer": "NA", "foil": "007"},
    {"clean": "他说", "corrupt": "她说", "answer": "是", "foil": "否"},
]
EXPECTED = lb.Pairs(
    ["Tom, then Amy", "他说"],
    ["Sam then Amy", "她说"],
    [" NA", "是"],
    [" 007", "否"],
    verbatim=True,
)
SAVED = {
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "titled.csv": "My pairs,,,\n\n" + CSV + ",,,\n\n",
    "shouting.csv": CSV.replace("clean,corrupt,answer,foil", " Clean,CORRUPT ,Answer,Foil"),
    "joined.csv": CSV.replace("他说", "clean,corrupt,answer,foil\n他说"),
    "semicolons.csv": pd.DataFrame(ROWS).to_csv(sep=";"),
    "tabs.tsv": pd.DataFrame(ROWS).to_csv(sep="\t", index=False),
    "list.json": json.dumps(ROWS, indent=2),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
}


def read(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return lb.Pairs.read(folder / name)


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]).digest() == EXPECTED.digest()


@pytest.mark.parametrize("source", [ROWS, pd.DataFrame(ROWS)], ids=["list", "frame"])
def test_tables_from_python(source):
    assert lb.Pairs.read(source).digest() == EXPECTED.digest()


def test_sets_of_answers_and_numbers(tmp_path):
    row = {"clean": "from 17", "corrupt": "from 18", "answer": [51, "52"], "foil": 1.50}
    pairs = read(tmp_path, "a.json", json.dumps(row).replace("1.5", "1.50"))
    assert (pairs.answer, pairs.foil) == ((("51", "52"),), (("1.50",),))


@pytest.mark.parametrize(
    ("prompt", "answer", "scored"),
    [
        ("gave it to", "Mary", ("gave it to", " Mary")),
        ("gave it to ", "Mary", ("gave it to", " Mary")),
        ("gave it to ", " Mary ", ("gave it to", " Mary")),
        ("the year 17", "32", ("the year 17", "32")),
        ("3+4=", "7", ("3+4=", "7")),
        ("He left", ".", ("He left", ".")),
    ],
)
def test_the_space_goes_on_the_answer(prompt, answer, scored):
    pairs = lb.Pairs([prompt], [prompt], [answer], ["?"])
    assert (pairs.clean[0], *pairs.answer[0]) == scored


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "clean,corrupt,answer\na,b,c", "no column 'foil'"),
        (
            "a.csv",
            "clean,corrupt,answer,foil\na,b,c,d\na,b,,d",
            "line 3 of a.csv has an empty 'answer'",
        ),
        ("a.csv", "clean,corrupt,answer,foil\na, or b,b,c,d", "line 2 of a.csv has more cells"),
        ("a.csv", 'clean,corrupt,answer,foil\n"a,b,c,d', "line 2 of a.csv cannot be read"),
        ("a.csv", "clean,corrupt,answer,foil,Foil\na,b,c,d,e", "two columns named 'foil'"),
        ("a.csv", "clean,corrupt,answer,foil\na,b,c,c", "line 2 of a.csv has ' c' as both"),
        ("a.csv", "clean,corrupt,answer,foil,group\na,b,c,d,1\na,b,c,d,", "line 3.*empty 'group'"),
        ("a.csv", "", "no rows"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", json.dumps(ROWS[0]) + '\n{"clean": }', "line 2 of a.jsonl is not valid JSON"),
        ("a.json", "[1]", "item 1 of a.json is"),
    ],
)
def test_bad_files_name_the_line(tmp_path, name, text, message):
    with pytest.raises(lb.LensError, match=message):
        read(tmp_path, name, text)


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(lb.LensError, match="Cannot read .*absent.csv"):
        lb.Pairs.read(tmp_path / "absent.csv")
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table.MAX_FILE_BYTES + 1)
    with pytest.raises(lb.LensError, match="over the limit of 200 MB"):
        lb.Pairs.read(tmp_path / "huge.csv")
