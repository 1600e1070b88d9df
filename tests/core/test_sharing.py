"""Workbooks coming in, and comparisons and exports going out."""

import csv
import datetime
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

import lens_binding as lb
from lens_binding.cli import main

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["B9"].number_format = "000"
    book.save(path)
    return path


def test_a_workbook_reads_as_it_was_typed(tmp_path):
    rows = [
        ["My pairs"],
        [],
        [" Input", "OUTPUT ", None, "note"],
        ["NA", "007"],
        [],
        ["北京", 12, None, datetime.date(2020, 1, 2)],
        [1.5, True],
        [" a", " b"],
        ["bond", 7],
    ]
    records = lb.read_table(
        workbook(tmp_path / "a.xlsx", notes=[["input"]], data=rows), ["input", "output"]
    )
    assert [tuple(r.cells.values()) for r in records] == [
        ("NA", "007"),
        ("北京", "12"),
        ("1.5", "TRUE"),
        (" a", " b"),
        ("bond", "007"),
    ]
    assert records[1].where == "row 6 of a.xlsx"


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"one": [["a", "b"]], "two": [["b", "a"]]}, r"\['one', 'two'\] all have"),
        ({"one": [["a", "c"]]}, "No sheet has the columns a, b"),
        ({"one": [["a", "b", "A"], [1, 2, 3]]}, "two columns named 'a'"),
        ({"one": [["a", "b"], [1, datetime.date(2020, 1, 2)]]}, "row 2 .* is a date"),
        ({"one": [["a", "b"], [1, "#NAME?"]]}, "is the error #NAME"),
        ({"one": [["a", "b"], [1, "=1+1"]]}, "never worked out"),
        ({"one": [["a", "b"], [1]]}, "row 2 .* has an empty 'b'"),
    ],
)
def test_an_unclear_workbook_is_refused(sheets, message, tmp_path):
    with pytest.raises(lb.LensError, match=message):
        lb.read_table(workbook(tmp_path / "a.xlsx", **sheets), ["a", "b"])


def test_a_false_workbook_is_refused(tmp_path):
    (tmp_path / "a.xlsx").write_text("a,b\n1,2")
    with pytest.raises(lb.LensError, match="as a workbook"):
        lb.read_table(tmp_path / "a.xlsx", ["a", "b"])


def test_a_run_of_format_1_opens_whole():
    run = lb.load(STORED)
    assert (run.study, run.metrics, run.params) == ("stored", {"gain": 5.5}, {"seed": 0, "n": 12})
    assert [(c.verdict, c.value, c.controls, c.published.value) for c in run.claims] == [
        ("supported", 5.5, {"nothing": 0}, 5.0)
    ]
    assert run.arrays["scores"].sel(layer=1, head="b") == 3
    assert run.tables["Words"].word.tolist() == ["NA", "007", "北京", "=1+1"]
    assert [figure.library for figure in run.figures] == ["plotly", "circuitsvis"]
    subspace, recipe, edit, circuit = run.objects.values()
    assert torch.equal(subspace.basis, torch.eye(4)[:, :2]) and subspace.site == lb.residual(1)
    assert recipe.edit.values.tolist() == [1, 1, 1, 1] and recipe.at == lb.Last()
    assert edit.change(("mlp_out", 0)).tolist() == [[2, 2], [2, 2]]
    assert circuit.heads == ["0.1"]


def test_runs_are_compared_by_what_differs(tmp_path, capsys):
    run = lb.load(STORED)
    claim = replace(run.claims[0], verdict="underpowered")
    replace(run, claims=[claim], params={"seed": 1, "n": 12}, metrics={"loss": 1}).save(
        tmp_path / "other"
    )
    assert (
        main(
            [
                "compare",
                str(STORED),
                str(tmp_path / "other/report.html"),
                "--out",
                str(tmp_path / "both"),
            ]
        )
        == 0
    )
    assert "2. seed=1  underpowered: 5.5" in capsys.readouterr().out
    tables = lb.load(tmp_path / "both").tables
    assert tables["Claims"].iloc[0].str.partition(":")[0].tolist() == ["supported", "underpowered"]
    np.testing.assert_equal(tables["Metrics"].values, [[5.5, np.nan], [np.nan, 1]])
    assert main(["compare", str(STORED)]) == 2


def test_claims_line_up_whatever_numbers_a_run_puts_in_them():
    run = lb.load(STORED)

    def saying(*statements):
        return replace(run, claims=[replace(run.claims[0], statement=own) for own in statements])

    one = saying("The top 3 heads help.", "So does 0.5 of it.")
    other = saying("The top 7 heads help.", "So does 0.5 of it. (This says little.)")
    table = lb.compare([one, other]).tables["Claims"]
    assert table.index.tolist() == ["The top # heads help.", "So does # of it."]
    assert table.map(lambda cell: cell.partition("# is ")[2]).values.tolist() == [
        ["3", "7"],
        ["0.5", "0.5 (This says little.)"],
    ]


def test_exported_text_is_no_formula(tmp_path):
    assert main(["export", str(STORED), str(tmp_path / "paper"), "--no-figures"]) == 0
    with (tmp_path / "paper/table-1-words.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [
            ["word", "change"],
            ["NA", "-1"],
            ["007", "0"],
            ["北京", "1"],
            ["'=1+1", "2"],
        ]
    words = openpyxl.load_workbook(tmp_path / "paper/tables.xlsx")["table-1-words"]["A"]
    assert [(c.value, c.data_type) for c in words[2::2]] == [("007", "s"), ("=1+1", "s")]
    claims = pd.read_csv(tmp_path / "paper/claims.csv")
    assert claims[["value", "controls: nothing", "published: value"]].values.tolist() == [
        [5.5, 0, 5]
    ]
    assert main(["export", str(STORED), str(tmp_path / "paper")]) == 2


@pytest.mark.browser
@pytest.mark.slow
def test_plots_are_exported_as_svg(browser, tmp_path):
    [svg] = (path for path in lb.load(STORED).export(tmp_path) if path.suffix == ".svg")
    assert {"layer", "head"} <= set(ElementTree.parse(svg).getroot().itertext())
